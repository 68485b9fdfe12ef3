"""Convolutions."""

from torch import nn

from .._strict import Layer

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class Conv1d(Layer, nn.Conv1d):
    """`torch.nn.Conv1d`."""


class Conv2d(Layer, nn.Conv2d):
    """`torch.nn.Conv2d`."""


class Conv3d(Layer, nn.Conv3d):
    """`torch.nn.Conv3d`."""


class ConvTranspose1d(Layer, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`."""


class ConvTranspose2d(Layer, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`."""


class ConvTranspose3d(Layer, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`."""
