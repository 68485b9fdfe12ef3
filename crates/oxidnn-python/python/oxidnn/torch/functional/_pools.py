"""Pooling over one, two and three axes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._strict import call_strictly
from ._convolutions import Function, PerAxis

OutputSize = int | Sequence[int | None] | None


class MaxPool(Function):
    """`torch.nn.functional.max_pool1d`, `max_pool2d` or `max_pool3d`."""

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
        # Without indices, PyTorch's pooling over one axis has a kernel that bypasses the dispatcher.
        results = call_strictly(self._theirs, input, kernel_size, stride, padding, dilation, ceil_mode, True)
        return results if return_indices else results[0]


class AvgPool(Function):
    """`torch.nn.functional.avg_pool1d`, `avg_pool2d` or `avg_pool3d`."""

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
        stride = kernel_size if stride is None else stride
        settings = (ceil_mode, count_include_pad)
        if divisor_override is None:
            return call_strictly(self._theirs, input, kernel_size, stride, padding, *settings)
        if self is not avg_pool1d:
            return call_strictly(self._theirs, input, kernel_size, stride, padding, *settings, divisor_override)
        # PyTorch takes no divisor over one axis.
        window = (_in_one_row(kernel_size, 1), _in_one_row(stride, 1), _in_one_row(padding, 0))
        return avg_pool2d(input.unsqueeze(-2), *window, *settings, divisor_override).squeeze(-2)


def _in_one_row(setting: PerAxis, across: int) -> list[int]:
    return [across, setting] if isinstance(setting, int) else [across, *setting]


class AdaptiveMaxPool(Function):
    """`torch.nn.functional.adaptive_max_pool1d`, `adaptive_max_pool2d` or `adaptive_max_pool3d`."""

    def __call__(self, input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
        return call_strictly(self._theirs, input, output_size, return_indices)


class AdaptiveAvgPool(Function):
    """`torch.nn.functional.adaptive_avg_pool1d`, `adaptive_avg_pool2d` or `adaptive_avg_pool3d`."""

    def __call__(self, input: Tensor, output_size: OutputSize) -> Tensor:
        return call_strictly(self._theirs, input, output_size)


_AXES = (1, 2, 3)
max_pool1d, max_pool2d, max_pool3d = (MaxPool(f"max_pool{axes}d") for axes in _AXES)
avg_pool1d, avg_pool2d, avg_pool3d = (AvgPool(f"avg_pool{axes}d") for axes in _AXES)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = (
    AdaptiveMaxPool(f"adaptive_max_pool{axes}d") for axes in _AXES
)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = (
    AdaptiveAvgPool(f"adaptive_avg_pool{axes}d") for axes in _AXES
)
