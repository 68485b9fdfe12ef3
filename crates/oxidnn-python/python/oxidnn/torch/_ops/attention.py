"""PyTorch's fused attention on the CPU.

`scaled_dot_product_attention` chooses among several ops. It takes this one only without dropout, so no mask changes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _native
from ..._request import Scalars
from .._kernels import OVERRIDES, Describe, Function, leaf
from .._operand import Operand
from .._script import LeftToPyTorch, Results, Script

# The heads inside the tokens, as PyTorch lays out its gradients and its log-sum-exp.
_TOKENS_FIRST = (0, 2, 1, 3)
# The CPU kernel has a query in each lane of a vector.
_FEWEST_ROWS = 16
# With no more elements in q and in k, the cost of a call hides that of the kernel.
_FEW_ELEMENTS = 1 << 13
# Those that PyTorch uses and oxidnn does not.
_CPU_FEATURES = {torch.bfloat16: ("amx_bf16", "bf16"), torch.float16: ("avx512_fp16", "amx_fp16")}


def scale_scalars(scale: float | None) -> Scalars:
    return () if scale is None else (("scale", scale),)


def leave_if_slower(script: Script, q: Operand, k: Operand, dropout: float) -> None:
    if dropout != 0 or q.rank != 4 or k.rank != 4 or k.numel == 0:
        raise LeftToPyTorch("the input is empty, or PyTorch refuses it")
    if k.numel <= _FEW_ELEMENTS and q.numel <= _FEW_ELEMENTS:
        return
    capabilities = torch.cpu.get_capabilities()
    has_instructions = any(capabilities.get(name) for name in _CPU_FEATURES.get(q.dtype, ()))
    script.leave_if(has_instructions, f"oxidnn does not use this CPU's instructions for {q.dtype}")
    script.leave_if(q.shape[1] * q.shape[2] < _FEWEST_ROWS * k.shape[1], "each key has too few queries")


def _forward(
    script: Script,
    q: Operand,
    k: Operand,
    v: Operand,
    dropout: float,
    causal: bool,
    bias: Operand | None,
    scale: float | None,
) -> Results:
    leave_if_slower(script, q, k, dropout)
    y = script.result(q.shape, q.dtype, q.order)
    lse = script.result(q.shape[:3], torch.float32, _TOKENS_FIRST[:3])
    own_lse = lse if bias is None else script.temporary(lse.shape, lse.dtype, lse.order)
    tensors = {"q": q, "k": k, "v": v, "bias": bias, "y": y, "lse": own_lse}
    script.run("attention.forward", tensors, scale_scalars(scale), right=0 if causal else None, log_sum_exp=True)
    if bias is not None:
        # PyTorch's backward pass may follow, and needs a finite value for a query that sees no key.
        lowest = script.filled((1, 1, 1), torch.float32, torch.finfo(torch.float32).min)
        script.run("tensor_op", {"a": own_lse, "b": lowest, "c": lse}, kind="max")
    return y, lse


def _backward(script: Script, dy: Operand, q: Operand, k: Operand, v: Operand, *arguments: Any) -> Results:
    y, lse, dropout, causal, bias, scale = arguments
    leave_if_slower(script, q, k, dropout)
    dq, dk, dv = (script.result(it.shape, it.dtype, _TOKENS_FIRST) for it in (q, k, v))
    tensors = {"q": q, "k": k, "v": v, "bias": bias, "y": y, "lse": lse, "dy": dy, "dq": dq, "dk": dk, "dv": dv}
    script.run("attention.backward", tensors, scale_scalars(scale), right=0 if causal else None)
    return dq, dk, dv


def _with_keywords(make_kernel: Callable[[Function], Function], count: int, original: Function) -> Function:
    """Both ops have `count` positional arguments and then two keywords, and our kernels take every one by position."""

    def original_by_position(*arguments: Any) -> Any:
        return original(*arguments[:count], attn_mask=arguments[count], scale=arguments[count + 1])

    ours = make_kernel(original_by_position)

    def kernel(*arguments: Any, attn_mask: Tensor | None = None, scale: float | None = None) -> Any:
        # The dispatcher leaves out `dropout_p` and `is_causal` where they have their defaults.
        return ours(*arguments, *(0.0, False)[2 - count + len(arguments) :], attn_mask, scale)

    return _native.Untraced(kernel)


def _register(suffix: str, describe: Describe, count: int) -> None:
    leaf(f"_scaled_dot_product_flash_attention_for_cpu{suffix}", name=f"attention{suffix}", devices=["cpu"])(describe)
    override = OVERRIDES.pop()
    OVERRIDES.append(override._replace(make_kernel=functools.partial(_with_keywords, override.make_kernel, count)))


_register("", _forward, 5)
_register("_backward", _backward, 8)
