"""Softmax and gated linear units: for each, the op, the function and the module."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ArgumentError, checked_axis
from ._launch import Job
from ._layer import Layer
from ._op import check_tensors, full_precision_on, op
from ._tensors import empty, empty_like, is_channels_last

__all__ = ["GLU", "LogSoftmax", "Softmax", "glu", "log_softmax", "softmax"]


@op("(Tensor x, int axis, bool log) -> Tensor")
def _softmax(x: Tensor, axis: int, log: bool) -> Job:
    y = empty(x, x.shape)
    return Job(y, "softmax.forward", {"x": x, "y": y}, {"axes": (axis, axis + 1), "log": log})


@op("(Tensor dy, Tensor y, int axis, bool log) -> Tensor", differentiable=False)
def softmax_backward(dy: Tensor, y: Tensor, axis: int, log: bool) -> Job:
    dx = empty(y, y.shape)
    tensors: dict[str, Tensor | None] = {"dy": dy.contiguous(), "y": y.contiguous(), "dx": dx}
    return Job(dx, "softmax.backward", tensors, {"axes": (axis, axis + 1), "log": log})


def _save_output(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.settings = inputs[1:]


_softmax.differentiate(_save_output, lambda ctx, dy: (softmax_backward(dy, *ctx.saved_tensors, *ctx.settings),))


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.nn.functional.softmax`."""
    return _along_axis(input, dim, _stacklevel, dtype, False)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.log_softmax`."""
    return _along_axis(input, dim, _stacklevel, dtype, True)


def _along_axis(input: Tensor, dim: int | None, stacklevel: int, dtype: torch.dtype | None, log: bool) -> Tensor:
    check_tensors((input,))
    if dim is None:
        warnings.warn("Implicit dimension choice for softmax has been deprecated: pass dim", stacklevel=stacklevel)
        dim = 0 if input.dim() in (0, 1, 3) else 1
    x = full_precision_on("cuda", input)[0] if dtype is None else input.to(dtype)
    y: Tensor = _softmax(x if x.dim() else x.unsqueeze(0), checked_axis(dim, max(x.dim(), 1)), log)
    return y if x.dim() else y.squeeze(0)


class Softmax(Layer, nn.Softmax):
    """`torch.nn.Softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim, _stacklevel=5)


class LogSoftmax(Layer, nn.LogSoftmax):
    """`torch.nn.LogSoftmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim, _stacklevel=5)


@op("(Tensor x, int axis) -> Tensor")
def _glu(x: Tensor, axis: int) -> Job:
    y = empty(x, (*x.shape[:axis], x.shape[axis] // 2, *x.shape[axis + 1 :]), is_channels_last(x))
    return Job(y, "glu.forward", {"x": x, "y": y}, {"axis": axis, "gate": "sigmoid"})


@_glu.gradient("(Tensor dy, Tensor x, int axis) -> Tensor")
def _glu_backward(dy: Tensor, x: Tensor, axis: int) -> Job:
    dx = empty_like(x)
    return Job(dx, "glu.backward", {"dy": dy, "x": x, "dx": dx}, {"axis": axis, "gate": "sigmoid"})


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """`torch.nn.functional.glu`."""
    check_tensors((input,))
    if input.dim() == 0:
        raise ArgumentError("glu does not support scalars because halving size must be even")
    y: Tensor = _glu(input, checked_axis(dim, input.dim()))
    return y


class GLU(Layer, nn.GLU):
    """`torch.nn.GLU`."""

    def forward(self, input: Tensor) -> Tensor:
        return glu(input, self.dim)
