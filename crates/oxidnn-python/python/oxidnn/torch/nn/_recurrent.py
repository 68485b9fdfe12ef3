"""Recurrent layers."""

from torch import nn

from .._strict import Layer

__all__ = ["GRU", "LSTM", "RNN"]


class RNN(Layer, nn.RNN):
    """`torch.nn.RNN`."""


class LSTM(Layer, nn.LSTM):
    """`torch.nn.LSTM`."""


class GRU(Layer, nn.GRU):
    """`torch.nn.GRU`."""
