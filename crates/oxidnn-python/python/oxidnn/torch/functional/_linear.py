"""Linear layers, and those with an epilogue that runs in the same kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as theirs

from .. import _private
from .._gradient import Passes, Tensors
from .._kernels import standalone
from .._operand import Operand
from .._ops.products import allows_tf32
from .._script import FEW_ELEMENTS, Results, Script, refuse
from .._strict import call_strictly

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]

_VECTOR_BYTES = 16
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": theirs.gelu,
    "gelu_tanh": partial(theirs.gelu, approximate="tanh"),
    "silu": theirs.silu,
}


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    return call_strictly(theirs.linear, input, weight, bias)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """`torch.matmul`. A product with a vector is PyTorch's own."""
    return call_strictly(torch.matmul, input, other)


def int_mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The exact product of two int8 matrices, in int32."""
    return call_strictly(_private.int_mm, input, mat2)


def scaled_matmul(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None, *, out_dtype: torch.dtype
) -> Tensor:
    """`scale_a * (a @ b) * scale_b + bias` for fp8 matrices. The scales are by tensor, or by row and by column."""
    return call_strictly(_private.scaled_mm, a, b, scale_a, scale_b, bias, out_dtype=out_dtype)


def _forward(
    script: Script,
    x: Operand,
    w: Operand,
    bias: Operand | None,
    residual: Operand | None,
    activation: str | None,
    is_gated: bool,
    saves: bool,
) -> Results:
    if w.rank != 2:
        refuse(f"the weight must be 2D, got the size {list(w.shape)}")
    sums = (*x.shape[:-1], w.shape[0])
    if (bias and bias.shape != sums[-1:]) or (residual and residual.shape != sums):
        refuse(f"the bias must have the size [{sums[-1]}], and the residual {list(sums)}")
    y = script.result((*sums[:-1], sums[-1] // 2) if is_gated else sums, x.dtype)
    saved = script.result(sums, x.dtype) if saves and activation else None
    steps = {"bias": bias, "residual": residual, "save": saved, f"{activation}{'_gate' * is_gated}": activation}
    post_ops = tuple(name for name, is_present in steps.items() if is_present)
    tensors = {"x": x, "w": w, "bias": bias, "residual": residual, "saved": saved, "y": y}
    script.run("linear.forward", tensors, (), allow_tf32=allows_tf32(script, x), post_ops=post_ops)
    return y, saved


def _with_aligned_rows(script: Script, x: Operand) -> Operand:
    """A GPU's products copy a matrix whose rows are not whole vectors. This one copy serves them all."""
    padding = -x.shape[-1] % (_VECTOR_BYTES // x.dtype.itemsize)
    if padding == 0 or x.numel <= FEW_ELEMENTS:
        return x
    padded = script.temporary((*x.shape[:-1], x.shape[-1] + padding), x.dtype)
    return script.copy(x, replace(padded, shape=x.shape))


def _backward(
    script: Script,
    dy: Operand,
    x: Operand,
    w: Operand,
    saved: Operand | None,
    activation: str | None,
    is_gated: bool,
    wanted: Sequence[bool],
) -> Results:
    """The gradients of x, w and the bias, and that of the sums if it is not dy."""
    dsums = None
    if saved:
        dsums = script.result_if(wanted[3], saved.shape, dy.dtype)
        if is_gated:
            script.run("glu.backward", {"dy": dy, "x": saved, "dx": dsums}, axis=dy.rank - 1, gate=activation)
        else:
            script.run("activation.backward", {"dy": dy, "x": saved, "dx": dsums}, mode=activation)
    dy = dsums or script.packed(dy)
    if script.is_on_gpu and wanted[0] and wanted[1]:
        dy = _with_aligned_rows(script, dy)
    dx, dw, db = (
        script.result(shape, dy.dtype) if it else None
        for shape, it in zip((x.shape, w.shape, w.shape[:1]), wanted, strict=False)
    )
    uses_tf32 = allows_tf32(script, x)
    # The bias's gradient comes first, while dy may still be in the cache.
    if db:
        script.run("bias_gradient", {"dy": dy, "db": db}, is_linear=True)
    if dx:
        script.run("linear.backward_data", {"dy": dy, "w": w, "dx": dx}, allow_tf32=uses_tf32)
    if dw:
        script.run("linear.backward_weights", {"dy": dy, "x": x, "dw": dw}, allow_tf32=uses_tf32)
    return dx, dw, db, dsums


_run_forward = standalone("fused_linear", _forward)
_run_backward = standalone("fused_linear_backward", _backward)


def fused_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    activation: Activation | None = None,
    gated: bool = False,
) -> Tensor:
    """`activation(linear(input, weight, bias) + residual)`, with no pass over the result besides the product's own.

    If `gated`, the sums are halved into a and b along their last axis, and the result is `a * activation(b)`.
    """
    if activation not in _ACTIVATIONS and (gated or activation is not None):
        refuse(f"the activation must be one of {', '.join(_ACTIVATIONS)}, got {activation}")

    def reference(inputs: Tensors) -> Tensors:
        sums = theirs.linear(*inputs[:3])
        sums = sums if inputs[3] is None else sums + inputs[3]
        if gated:
            values, gates = sums.chunk(2, -1)
            return [values * _ACTIVATIONS[str(activation)](gates)]
        return [_ACTIVATIONS[activation](sums) if activation else sums]

    def forward(saves: bool, inputs: Tensors) -> tuple[Tensors, Tensors]:
        y, saved = _run_forward(*inputs, activation, gated, saves)
        return [y], [saved]

    def backward(inputs: Tensors, saved: Tensors, gradients: Tensors, wanted: Sequence[bool]) -> Tensors:
        *own, dsums = _run_backward(*gradients, *inputs[:2], *saved, activation, gated, wanted)
        return *own, dsums if activation or not wanted[3] else gradients[0]

    inputs: list[Any] = [input, weight, bias, residual]
    given = [it for it in inputs if it is not None]
    if _private.is_transformed(given) or input.is_meta or any(it.numel() == 0 for it in given):
        y: Tensor = reference(inputs)[0]
        return y
    if torch.is_autocast_enabled(input.device.type):
        dtype = torch.get_autocast_dtype(input.device.type)
        inputs = [None if it is None else it.to(dtype) for it in inputs]
    fused: Tensor = Passes(forward, backward, reference).apply(*inputs)[0]
    return fused
