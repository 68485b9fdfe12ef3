"""Convolutions over one, two and three axes. PyTorch's own are built in, and so have no signatures to borrow."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn import functional

from .._strict import call_strictly

PerAxis = int | Sequence[int]


class Function:
    """Stands for one of PyTorch's functions."""

    def __init__(self, name: str) -> None:
        self.__name__ = name
        self._theirs: Callable[..., Tensor] = getattr(functional, name)


class Convolution(Function):
    """`torch.nn.functional.conv1d`, `conv2d` or `conv3d`."""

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
        return call_strictly(self._theirs, input, weight, bias, stride, padding, dilation, groups)


class TransposedConvolution(Function):
    """`torch.nn.functional.conv_transpose1d`, `conv_transpose2d` or `conv_transpose3d`."""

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
        return call_strictly(self._theirs, input, weight, bias, stride, padding, output_padding, groups, dilation)


conv1d, conv2d, conv3d = (Convolution(f"conv{axes}d") for axes in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (
    TransposedConvolution(f"conv_transpose{axes}d") for axes in (1, 2, 3)
)
