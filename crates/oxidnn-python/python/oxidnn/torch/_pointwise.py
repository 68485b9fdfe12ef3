"""Softmax, gated linear units and dropout."""

from typing import Any

import torch
from torch import Tensor

from ._launch import Job
from ._op import op
from ._tensors import empty, empty_like, is_channels_last


@op("(Tensor x, int axis, bool log) -> Tensor")
def softmax(x: Tensor, axis: int, log: bool) -> Job:
    y = empty(x, x.shape)
    return Job(y, "softmax.forward", {"x": x, "y": y}, {"axis": axis, "log": log})


@op("(Tensor dy, Tensor y, int axis, bool log) -> Tensor", differentiable=False)
def softmax_backward(dy: Tensor, y: Tensor, axis: int, log: bool) -> Job:
    dx = empty(y, y.shape)
    return Job(
        dx, "softmax.backward", {"dy": dy.contiguous(), "y": y.contiguous(), "dx": dx}, {"axis": axis, "log": log}
    )


@op("(Tensor x, int axis) -> Tensor")
def glu(x: Tensor, axis: int) -> Job:
    y = empty(x, (*x.shape[:axis], x.shape[axis] // 2, *x.shape[axis + 1 :]), is_channels_last(x))
    return Job(y, "glu.forward", {"x": x, "y": y}, {"axis": axis, "activation": "sigmoid"})


@op("(Tensor dy, Tensor x, int axis) -> Tensor", differentiable=False)
def _glu_backward(dy: Tensor, x: Tensor, axis: int) -> Job:
    dx = empty_like(x)
    return Job(dx, "glu.backward", {"dy": dy, "x": x, "dx": dx}, {"axis": axis, "activation": "sigmoid"})


@op("(Tensor x, Tensor counter, float rate) -> Tensor")
def dropout(x: Tensor, counter: Tensor, rate: float) -> Job:
    """The mask depends only on the two int64 of `counter`, so the gradient draws it again."""
    y = torch.empty_like(x)
    return Job(y, "dropout.forward", {"x": x, "counter": counter.view(torch.uint64), "y": y}, {"rate": rate})


def _save_output(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.settings = inputs[1:]


def _save_last_tensor(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[-2])
    ctx.settings = inputs[-1:]


softmax.differentiate(_save_output, lambda ctx, dy: (softmax_backward(dy, *ctx.saved_tensors, *ctx.settings),))
glu.differentiate(_save_last_tensor, lambda ctx, dy: (_glu_backward(dy, *ctx.saved_tensors, *ctx.settings),))
dropout.differentiate(_save_last_tensor, lambda ctx, dy: (dropout(dy, *ctx.saved_tensors, *ctx.settings),))
