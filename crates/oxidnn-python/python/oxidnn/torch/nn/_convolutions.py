"""Convolutions."""

from typing import Any

from torch import Tensor, nn

from .._conv import Geometry, convolve, geometry
from .._layer import Layer
from .._op import check_tensors

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class Convolution(Layer, nn.modules.conv._ConvNd):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._convolve(input, weight, bias, self.output_padding)

    def _convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None, output_padding: Any) -> Tensor:
        check_tensors((input,))
        input, settings = self._padded(input, weight, output_padding)
        return convolve(input, weight, bias, settings)

    def _padded(self, input: Tensor, weight: Tensor, output_padding: Any) -> tuple[Tensor, Geometry]:
        """The input with any padding other than zeros, and the settings that go with it."""
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            if self.transposed:
                raise ValueError(f"Only `zeros` padding mode is supported for {type(self).__name__}")
            input, padding = nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        axes, extra = len(self.kernel_size), output_padding if self.transposed else None
        return input, geometry(axes, weight.shape, self.stride, padding, self.dilation, self.groups, extra)


class _Transposed(Convolution, nn.modules.conv._ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        settings: Any = (self.stride, self.padding, self.kernel_size, len(self.kernel_size), self.dilation)
        return self._convolve(input, self.weight, self.bias, self._output_padding(input, output_size, *settings))


class Conv1d(Convolution, nn.Conv1d):
    """`torch.nn.Conv1d`."""


class Conv2d(Convolution, nn.Conv2d):
    """`torch.nn.Conv2d`."""


class Conv3d(Convolution, nn.Conv3d):
    """`torch.nn.Conv3d`."""


class ConvTranspose1d(_Transposed, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`."""


class ConvTranspose2d(_Transposed, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`."""


class ConvTranspose3d(_Transposed, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`."""
