"""Pooling over one, two and three axes."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._errors import ArgumentError
from .._op import PerAxis, check_tensors, is_batched, per_axis
from .._pool import Window, pool

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
]

OutputSize = int | Sequence[int | None] | None


class _Pool:
    _name: str

    def __init__(self, axes: int) -> None:
        self._axes, self.__name__ = axes, f"{self._name}{axes}d"

    def _sliding(
        self, mode: str, size: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis, ceil_mode: bool
    ) -> Window:
        axes = self._axes
        sizes, paddings = per_axis("kernel_size", size, axes, 1), per_axis("padding", padding, axes, 0)
        strides = sizes if stride is None or stride in ((), []) else per_axis("stride", stride, axes, 1)
        if any(2 * zeros > taps for zeros, taps in zip(paddings, sizes, strict=True)):
            raise ArgumentError(f"padding must be at most half of kernel_size, got {padding} and {size}")
        return Window(mode, False, sizes, strides, paddings, per_axis("dilation", dilation, axes, 1), ceil_mode)

    def _adaptive(self, mode: str, input: Tensor, size: OutputSize) -> Window:
        is_batched(input, self._axes)
        wanted: Any = size if isinstance(size, (tuple, list)) else (size,) * self._axes
        if len(wanted) != self._axes or any(length is not None and length < 0 for length in wanted):
            raise ArgumentError(f"output_size must be one length, or one for each of {self._axes} axes, got {size}")
        pairs = zip(wanted, input.shape[-self._axes :], strict=True)
        return Window(mode, True, tuple(kept if length is None else length for length, kept in pairs))


class MaxPool(_Pool):
    """`torch.nn.functional.max_pool1d`, `max_pool2d` or `max_pool3d`."""

    _name = "max_pool"

    def __call__(
        self,
        input: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        check_tensors((input,))
        return pool(input, self._sliding("max", kernel_size, stride, padding, dilation, ceil_mode), return_indices)


class AvgPool(_Pool):
    """`torch.nn.functional.avg_pool1d`, `avg_pool2d` or `avg_pool3d`."""

    _name = "avg_pool"

    def __call__(
        self,
        input: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        check_tensors((input,))
        if divisor_override == 0:
            raise ArgumentError("divisor_override must not be zero")
        if divisor_override and ceil_mode:
            raise NotImplementedError("oxidnn cannot pool with both divisor_override and ceil_mode")
        mode = "avg_in" if count_include_pad or divisor_override else "avg"
        window = self._sliding(mode, kernel_size, stride, padding, 1, ceil_mode)
        y: Tensor = pool(input, window)
        return y * (math.prod(window.size) / divisor_override) if divisor_override else y


class AdaptiveMaxPool(_Pool):
    """`torch.nn.functional.adaptive_max_pool1d`, `adaptive_max_pool2d` or `adaptive_max_pool3d`."""

    _name = "adaptive_max_pool"

    def __call__(self, input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
        check_tensors((input,))
        return pool(input, self._adaptive("max", input, output_size), return_indices)


class AdaptiveAvgPool(_Pool):
    """`torch.nn.functional.adaptive_avg_pool1d`, `adaptive_avg_pool2d` or `adaptive_avg_pool3d`."""

    _name = "adaptive_avg_pool"

    def __call__(self, input: Tensor, output_size: OutputSize) -> Tensor:
        check_tensors((input,))
        y: Tensor = pool(input, self._adaptive("avg", input, output_size))
        return y


max_pool1d, max_pool2d, max_pool3d = map(MaxPool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(AvgPool, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(AdaptiveMaxPool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(AdaptiveAvgPool, (1, 2, 3))
