"""Pooling over two and three axes. PyTorch builds pooling over one axis on the first."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._kernels import leaf
from .._operand import Operand, Order, row_major
from .._script import LeftToPyTorch, Results, Script, refuse

# The limits of the GPU's kernel for small windows.
_WIDEST_FAST_WINDOW = 5
_LONGEST_FAST_STRIDE = 3
_FEW_WINDOWS = 16
_MOST_FAST_OVERLAP = 100
_LONGEST_CPU_MAXIMUM = 1024


class _Pooling(NamedTuple):
    """What both passes share."""

    axes: int
    output_shape: tuple[int, ...]
    # The layout of y and dx.
    order: Order
    settings: dict[str, Any]
    # What a mean must be multiplied by to have another divisor.
    factor: float = 1.0

    def forward(self, script: Script, x: Operand) -> Results:
        self._leave_if_slower(script, x, is_backward=False)
        y = script.result(self.output_shape, x.dtype, self.order)
        indices = script.result(y.shape, torch.int64, self.order) if self.settings["mode"] == "max" else None
        self._run(script, "pool.forward", y, x=script.packed(x, self.order), y=y, indices=indices)
        return (y, indices) if indices else y

    def backward(self, script: Script, dy: Operand, x: Operand, indices: Operand | None = None) -> Results:
        if dy.shape != self.output_shape or dy.dtype != x.dtype:
            expected = f"{x.dtype} of size {list(self.output_shape)}"
            refuse(f"the gradient must be {expected}, got {dy.dtype} of size {list(dy.shape)}")
        self._leave_if_slower(script, x, is_backward=True)
        dx = script.result(x.shape, x.dtype, self.order)
        self._run(script, "pool.backward", dx, dy=script.packed(dy, self.order), dx=dx, indices=indices)
        return dx

    @property
    def _windows_over_element(self) -> int:
        return math.prod(self.settings["size"]) // math.prod(self.settings["stride"])

    def _leave_if_slower(self, script: Script, x: Operand, is_backward: bool) -> None:
        is_channels_last = self.order != row_major(x.rank)
        is_max = self.settings["mode"] == "max"
        windows = math.prod(self.output_shape[-self.axes :])
        if not script.is_on_gpu:
            is_long = math.prod(x.shape[-self.axes :]) > windows * _LONGEST_CPU_MAXIMUM
            has_planes = self.axes == 2 and x.shape[-2] > 1 and not is_channels_last and x.dtype is torch.float32
            is_slower = is_max and is_long and not is_backward and not has_planes
            script.leave_if(is_slower, "maxima over large windows gain only in float32 planes")
            return
        # Some releases of PyTorch give a wrong gradient for a padded, channels-last mean on a GPU.
        if is_backward and is_channels_last and not is_max:
            return
        is_overlapping = not self.settings.get("adaptive") and self._windows_over_element > _MOST_FAST_OVERLAP
        script.leave_if(
            is_backward and is_max and is_overlapping, "so many windows overlap that a gradient gains nothing"
        )
        if is_channels_last and x.shape[1] * x.dtype.itemsize % 16 == 0:
            return
        if self.settings.get("adaptive"):
            is_slower = is_max if is_backward else not is_max and not is_channels_last and windows > _FEW_WINDOWS
        else:
            is_wide = max(self.settings["size"]) > _WIDEST_FAST_WINDOW
            is_slower = windows > 1 and (is_wide or max(self.settings["stride"]) > _LONGEST_FAST_STRIDE)
        script.leave_if(is_slower, "such windows are fast only in channels-last tensors with multiples of 16 bytes")

    def _run(self, script: Script, op: str, result: Operand, **tensors: Operand | None) -> None:
        if result.rank == self.axes + 1:
            tensors = {name: it and it.unsqueezed() for name, it in tensors.items()}
        script.run(op, tensors, (), index_mode="image" if tensors["indices"] else None, **self.settings)
        if self.factor != 1:
            script.run("tensor_op", {"c": result}, (("value", self.factor),), kind="scale")


def _image_shape(axes: int, x: Operand) -> tuple[int, ...]:
    if x.rank not in (axes + 1, axes + 2):
        refuse(f"the input must be {axes + 1}D (unbatched) or {axes + 2}D (batched), got the size {list(x.shape)}")
    return x.shape[-axes:]


def _order(axes: int, x: Operand, keeps_layout: bool) -> Order:
    return x.suggested_order if keeps_layout and x.rank == axes + 2 else row_major(x.rank)


def _per_axis(name: str, values: Sequence[int], axes: int, least: int) -> tuple[int, ...]:
    if len(values) not in (1, axes):
        refuse(f"{name} must be one number, or one for each of the {axes} spatial axes, got {list(values)}")
    if min(values) < least:
        refuse(f"{name} must be at least {least}, got {list(values)}")
    return tuple(values) * (axes // len(values))


def _sliding(
    axes: int,
    x: Operand,
    mode: str,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> _Pooling:
    window = {
        "size": _per_axis("kernel_size", size, axes, 1),
        "stride": _per_axis("stride", stride or size, axes, 1),
        "padding": _per_axis("padding", padding, axes, 0),
        "dilation": _per_axis("dilation", dilation, axes, 1),
    }
    lengths = []
    for length, taps, step, zeros, gap in zip(_image_shape(axes, x), *window.values(), strict=True):
        if 2 * zeros > taps:
            refuse(f"padding must be at most half of kernel_size, got {zeros} and {taps}")
        room = length + 2 * zeros - gap * (taps - 1) - 1
        count = (room + (step - 1 if ceil_mode else 0)) // step + 1
        # A last window must not start in the padding.
        lengths.append(count - 1 if ceil_mode and (count - 1) * step >= length + zeros else count)
    if min(lengths) < 1:
        refuse(f"the output is too small: a window of {list(size)} over {list(x.shape[-axes:])}")
    order = _order(axes, x, keeps_layout=axes == 2 or mode == "max")
    return _Pooling(axes, (*x.shape[:-axes], *lengths), order, {"mode": mode, "ceil_mode": ceil_mode, **window})


def maximum(
    axes: int,
    x: Operand,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> _Pooling:
    return _sliding(axes, x, "max", size, stride, padding, dilation, ceil_mode)


def _average(
    axes: int,
    x: Operand,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> _Pooling:
    if divisor == 0:
        refuse("divisor_override must not be zero")
    pooling = _sliding(
        axes, x, "avg_in" if counts_padding or divisor else "avg", size, stride, padding, (1,), ceil_mode
    )
    if divisor is None:
        return pooling
    # Given its output's size, the op pads the far end so that every mean divides by the whole window.
    settings = pooling.settings | {"ceil_mode": False, "output_size": pooling.output_shape[-axes:]}
    return pooling._replace(settings=settings, factor=math.prod(_per_axis("kernel_size", size, axes, 1)) / divisor)


def _adaptive(mode: str, axes: int, x: Operand, size: Sequence[int]) -> _Pooling:
    if len(size) != len(_image_shape(axes, x)) or min(size) < 0:
        refuse(f"output_size must have a length for each of {axes} axes, got {list(size)}")
    if min(size) == 0:
        raise LeftToPyTorch("the output is empty")
    settings = {"mode": mode, "adaptive": True, "size": tuple(size), "stride": (), "padding": (), "dilation": ()}
    return _Pooling(axes, (*x.shape[:-axes], *size), _order(axes, x, keeps_layout=axes == 2), {**settings})


def _register(op: str, name: str, axes: int, pooling: Callable[..., _Pooling]) -> None:
    """`pooling` takes the number of axes and then the forward pass's arguments."""

    @leaf(op.format(axes), name=name)
    def forward(script: Script, x: Operand, *settings: Any) -> Results:
        return pooling(axes, x, *settings).forward(script, x)

    @leaf(f"{op.format(axes)}_backward", name=f"{name}_backward")
    def backward(script: Script, dy: Operand, x: Operand, *rest: Any) -> Results:
        indices = [it for it in rest if isinstance(it, Operand)]
        # An adaptive pooling's gradient has no settings, since dy tells the output's size.
        settings = rest[: len(rest) - len(indices)] or [dy.shape[-axes:]]
        return pooling(axes, x, *settings).backward(script, dy, x, *indices)


for _axes in (2, 3):
    _register("max_pool{}d_with_indices", "max_pool", _axes, maximum)
    _register("avg_pool{}d", "avg_pool", _axes, _average)
    _register("adaptive_max_pool{}d", "adaptive_max_pool", _axes, functools.partial(_adaptive, "max"))
    _register("_adaptive_avg_pool{}d", "adaptive_avg_pool", _axes, functools.partial(_adaptive, "avg"))
