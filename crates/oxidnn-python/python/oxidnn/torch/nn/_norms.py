"""Normalisation."""

from torch import nn

from .._strict import Layer

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
]


class BatchNorm1d(Layer, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`."""


class BatchNorm2d(Layer, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`."""


class BatchNorm3d(Layer, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`."""


class InstanceNorm1d(Layer, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`."""


class InstanceNorm2d(Layer, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`."""


class InstanceNorm3d(Layer, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`."""


class GroupNorm(Layer, nn.GroupNorm):
    """`torch.nn.GroupNorm`."""


class LayerNorm(Layer, nn.LayerNorm):
    """`torch.nn.LayerNorm`."""


class RMSNorm(Layer, nn.RMSNorm):
    """`torch.nn.RMSNorm`."""
