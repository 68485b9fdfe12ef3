"""Pooling."""

from typing import Any

from torch import Tensor, nn

from .. import functional
from .._strict import Layer

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
]


class MaxPool1d(Layer, nn.MaxPool1d):
    """`torch.nn.MaxPool1d`."""

    def forward(self, input: Tensor) -> Any:
        window = (self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)
        return functional.max_pool1d(input, *window, self.return_indices)


class MaxPool2d(Layer, nn.MaxPool2d):
    """`torch.nn.MaxPool2d`."""


class MaxPool3d(Layer, nn.MaxPool3d):
    """`torch.nn.MaxPool3d`."""


class AvgPool1d(Layer, nn.AvgPool1d):
    """`torch.nn.AvgPool1d`."""


class AvgPool2d(Layer, nn.AvgPool2d):
    """`torch.nn.AvgPool2d`."""


class AvgPool3d(Layer, nn.AvgPool3d):
    """`torch.nn.AvgPool3d`."""


class AdaptiveMaxPool1d(Layer, nn.AdaptiveMaxPool1d):
    """`torch.nn.AdaptiveMaxPool1d`."""


class AdaptiveMaxPool2d(Layer, nn.AdaptiveMaxPool2d):
    """`torch.nn.AdaptiveMaxPool2d`."""


class AdaptiveMaxPool3d(Layer, nn.AdaptiveMaxPool3d):
    """`torch.nn.AdaptiveMaxPool3d`."""


class AdaptiveAvgPool1d(Layer, nn.AdaptiveAvgPool1d):
    """`torch.nn.AdaptiveAvgPool1d`."""


class AdaptiveAvgPool2d(Layer, nn.AdaptiveAvgPool2d):
    """`torch.nn.AdaptiveAvgPool2d`."""


class AdaptiveAvgPool3d(Layer, nn.AdaptiveAvgPool3d):
    """`torch.nn.AdaptiveAvgPool3d`."""
