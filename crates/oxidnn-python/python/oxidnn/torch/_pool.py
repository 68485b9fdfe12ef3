"""Pooling."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError
from ._launch import Job
from ._op import full_precision_on, is_batched, needs_gradient, op
from ._tensors import empty, is_channels_last


class Window(NamedTuple):
    """If it is adaptive, `size` is the output's."""

    mode: str
    adaptive: bool
    size: tuple[int, ...]
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    ceil_mode: bool = False


_WINDOW = "str mode, bool adaptive, SymInt[] size, int[] stride, int[] padding, int[] dilation, bool ceil_mode"


def _output_lengths(lengths: Sequence[int], window: Window) -> Sequence[int]:
    if window.adaptive:
        return window.size
    outputs = []
    for length, size, stride, padding, dilation in zip(lengths, *window[2:6], strict=True):
        room = length + 2 * padding - dilation * (size - 1) - 1
        count = (room + (stride - 1 if window.ceil_mode else 0)) // stride + 1
        if window.ceil_mode and (count - 1) * stride >= length + padding:
            count -= 1
        if count < 1:
            raise ArgumentError(f"the output is too small: a window of {list(window.size)} over {list(lengths)}")
        outputs.append(count)
    return outputs


@op(f"(Tensor x, str? index_mode, {_WINDOW}) -> (Tensor, Tensor?)")
def _pool(x: Tensor, index_mode: str | None, *settings: Any) -> Job:
    window = Window(*settings)
    y = empty(x, (*x.shape[:2], *_output_lengths(x.shape[2:], window)), is_channels_last(x))
    indices = torch.empty_like(y, dtype=torch.uint8 if index_mode == "window" else torch.int64) if index_mode else None
    tensors = {"x": x, "y": y, "indices": indices}
    return Job((y, indices), "pool.forward", tensors, window._asdict() | {"index_mode": index_mode})


@op(f"(Tensor dy, Tensor? indices, SymInt[] shape, bool channels_last, str? index_mode, {_WINDOW}) -> Tensor")
def _pool_backward(
    dy: Tensor, indices: Tensor | None, shape: Sequence[int], channels_last: bool, index_mode: str | None, *window: Any
) -> Job:
    dx = empty(dy, shape, channels_last)
    settings = Window(*window)._asdict() | {"index_mode": index_mode}
    return Job(dx, "pool.backward", {"dy": dy, "indices": indices, "dx": dx}, settings)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
    ctx.save_for_backward(output[1])
    ctx.set_materialize_grads(False)
    ctx.settings = (inputs[0].shape, is_channels_last(inputs[0]), *inputs[1:])


def _gradients(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor, ...]:
    return () if dy is None else (_pool_backward(dy, *ctx.saved_tensors, *ctx.settings),)


def _save_window(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.window = Window(*inputs[5:])


def _second_gradients(ctx: Any, ddx: Tensor) -> tuple[Tensor]:
    if ctx.window.mode == "max":
        raise NotImplementedError("oxidnn's max pooling has no double backward")
    return (_pool(ddx, None, *ctx.window)[0],)


_pool.differentiate(_save, _gradients)
_pool_backward.differentiate(_save_window, _second_gradients)


def pool(input: Tensor, window: Window, return_indices: bool = False) -> Any:
    batched = is_batched(input, len(window.size))
    if len(window.size) == 3:
        (input,) = full_precision_on("cpu", input)
    index_mode = "image" if return_indices else None
    if window.mode == "max" and not return_indices and needs_gradient(input):
        index_mode = "window" if not window.adaptive and math.prod(window.size) < 256 else "image"
    y, indices = _pool(input if batched else input.unsqueeze(0), index_mode, *window)
    if return_indices:
        return (y, indices) if batched else (y.squeeze(0), indices.squeeze(0))
    return y if batched else y.squeeze(0)
