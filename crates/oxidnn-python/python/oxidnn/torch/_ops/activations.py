"""Softmax and gated linear units."""

import functools
import math

import torch

from ..._errors import checked_axis
from .._kernels import leaf
from .._operand import Operand
from .._script import Results, Script, refuse

_LONGEST_SHORT_ROW = 128


def _rows(script: Script, x: Operand, dim: int) -> Operand:
    """`x` packed, with the axis `dim` between all earlier ones and all later ones."""
    axis = checked_axis(dim, max(x.rank, 1))
    return script.packed(x).viewed(
        [math.prod(part) for part in (x.shape[:axis], x.shape[axis : axis + 1], x.shape[axis + 1 :])]
    )


def _leave_if_unaligned(script: Script, rows: Operand, longest_taken: int) -> None:
    _, length, inner = rows.shape
    is_unaligned = inner == 1 and length > longest_taken and length % 2 == 1
    script.leave_if(script.is_on_gpu and is_unaligned, "rows of an odd length have no wide loads")


def _softmax(log: bool, script: Script, x: Operand, dim: int, half_to_float: bool) -> Results:
    if half_to_float and not (script.is_on_gpu and x.dtype is torch.float16):
        refuse("only float16 on a GPU may give a float32 result")
    rows = _rows(script, x, dim)
    _leave_if_unaligned(script, rows, _LONGEST_SHORT_ROW)
    y = script.result(x.shape, torch.float32 if half_to_float else x.dtype)
    script.run("softmax.forward", {"x": rows, "y": _rows(script, y, dim)}, axes=(1, 2), log=log)
    return y


def _softmax_backward(log: bool, script: Script, dy: Operand, y: Operand, dim: int, input_type: torch.dtype) -> Results:
    if dy.shape != y.shape or dy.dtype != y.dtype:
        refuse(f"the gradient must be {y.dtype} of size {list(y.shape)}, got {dy.dtype} of size {list(dy.shape)}")
    was_widened = script.is_on_gpu and (input_type, dy.dtype) == (torch.float16, torch.float32)
    dx = script.result(y.shape, input_type if was_widened else dy.dtype)
    tensors = {name: _rows(script, it, dim) for name, it in {"dy": dy, "y": y, "dx": dx}.items()}
    # PyTorch takes two passes for the gradient of a plain softmax, which costs more than narrow loads do.
    if log:
        _leave_if_unaligned(script, tensors["dx"], 1)
    script.run("softmax.backward", {**tensors}, axes=(1, 2), log=log)
    return dx


leaf("_softmax", name="softmax")(functools.partial(_softmax, False))
leaf("_log_softmax", name="log_softmax")(functools.partial(_softmax, True))
leaf("_softmax_backward_data", name="softmax_backward")(functools.partial(_softmax_backward, False))
leaf("_log_softmax_backward_data", name="log_softmax_backward")(functools.partial(_softmax_backward, True))


def _halved_axis(x: Operand, dim: int) -> int:
    if x.rank == 0:
        refuse("glu does not take a scalar, which has no halves")
    return checked_axis(dim, x.rank)


@leaf("glu")
def glu(script: Script, x: Operand, dim: int = -1) -> Results:
    axis = _halved_axis(x, dim)
    script.leave_if(not script.is_on_gpu and x.strides[-1] != 1, "the input's last axis is not contiguous")
    y = script.result((*x.shape[:axis], x.shape[axis] // 2, *x.shape[axis + 1 :]), x.dtype, x.order)
    script.run("glu.forward", {"x": x, "y": y}, axis=axis, gate="sigmoid")
    return y


@leaf("glu_backward")
def glu_backward(script: Script, dy: Operand, x: Operand, dim: int) -> Results:
    dx = script.result(x.shape, x.dtype)
    script.run("glu.backward", {"dy": dy, "x": x, "dx": dx}, axis=_halved_axis(x, dim), gate="sigmoid")
    return dx
