"""Convolutions over one, two and three axes."""

from torch import Tensor

from .._conv import convolve, geometry
from .._op import PerAxis, check_tensors

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]


class Convolution:
    """`torch.nn.functional.conv1d`, `conv2d` or `conv3d`."""

    def __init__(self, axes: int) -> None:
        self._axes, self.__name__ = axes, f"conv{axes}d"

    def __call__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Tensor:
        check_tensors((input, weight), (bias,))
        return convolve(input, weight, bias, geometry(self._axes, weight.shape, stride, padding, dilation, groups))


class TransposedConvolution:
    """`torch.nn.functional.conv_transpose1d`, `conv_transpose2d` or `conv_transpose3d`."""

    def __init__(self, axes: int) -> None:
        self._axes, self.__name__ = axes, f"conv_transpose{axes}d"

    def __call__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        dilation: PerAxis = 1,
    ) -> Tensor:
        check_tensors((input, weight), (bias,))
        settings = geometry(self._axes, weight.shape, stride, padding, dilation, groups, output_padding)
        return convolve(input, weight, bias, settings)


conv1d, conv2d, conv3d = map(Convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(TransposedConvolution, (1, 2, 3))
