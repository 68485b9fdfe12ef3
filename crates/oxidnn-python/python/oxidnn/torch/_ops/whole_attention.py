"""`scaled_dot_product_attention` as one op, for `oxidnn.torch.functional` and for GPUs.

Beneath it PyTorch has a fused op for each of its routes, and by then it has turned a mask of padding into a bias.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._gradient import Passes, Tensors, needs_gradient
from .._kernels import Call, composite, standalone
from .._operand import Operand, Shape
from .._script import LeftToPyTorch, Policy, Results, Script, refuse
from .attention import scale_scalars

# Dropout's rate, whether it is causal, and the scale.
Options = tuple[float, bool, float | None]

# With fewer, the GPU would wait for the host.
_FEWEST_SCORES = 1 << 24
# Longer sums, and the gradients of larger heads, do not run on wgmma. These mirror sm90/mod.rs.
_LONGEST_SUMS = {torch.float16: 1 << 14, torch.bfloat16: 1 << 16}
_LARGEST_TRAINED_HEAD = 128
# A bias or a mask is read one score at a time, which is known to win only on windows of up to this many tokens.
_LARGEST_WINDOW = 64
_INPUTS = ("q", "k", "v", "bias", "mask", "counter")


def _run(script: Script, op: str, tensors: dict[str, Any], options: tuple[Any, ...], **settings: bool) -> None:
    rate, causal, scale = options
    scalars = scale_scalars(scale) + ((("rate", rate),) if rate else ())
    script.run(op, tensors, scalars, right=0 if causal else None, dropout=rate != 0, **settings)


def _like(script: Script, x: Operand, shape: tuple[int, ...]) -> Operand:
    """With contiguous heads, and its other axes in the order of those of `x`."""
    order = (*sorted(range(3), key=lambda axis: -x.strides[axis]), 3)
    return script.result(shape, x.dtype, order if all(x.strides) else None)


def _forward(script: Script, *arguments: Any) -> Results:
    *inputs, options, trains = arguments
    q, _, v = inputs[:3]
    y = _like(script, q, (*q.shape[:3], v.shape[3]))
    lse = script.result(q.shape[:3], torch.float32) if trains else None
    tensors = dict(zip(_INPUTS, inputs, strict=True)) | {"y": y, "lse": lse}
    _run(script, "attention.forward", tensors, options, log_sum_exp=trains)
    return y, lse


def _backward(script: Script, *arguments: Any) -> Results:
    *inputs, y, lse, dy, options, wants_bias = arguments
    dq, dk, dv = (_like(script, it, it.shape) for it in inputs[:3])
    dbias = script.result(inputs[3].shape, inputs[3].dtype) if wants_bias else None
    # The kernels for matrix cores need contiguous heads, which the gradient of a sum lacks.
    dy = dy if dy.strides[3] == 1 else script.packed(dy)
    others = {"y": y, "lse": lse, "dy": dy, "dq": dq, "dk": dk, "dv": dv, "dbias": dbias}
    tensors = dict(zip(_INPUTS, inputs, strict=True)) | others
    _run(script, "attention.backward", tensors, options, bias_gradient=wants_bias)
    return dq, dk, dv, dbias


_run_forward = standalone("attention", _forward)
_run_backward = standalone("attention_backward", _backward)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    terms: Tensor | None,
    counter: Tensor | None,
    options: Options,
    reference: Callable[[Tensors], Tensors],
) -> Tensor:
    """For tensors of four axes. `terms` is a boolean mask or a bias, and `reference` takes the `_INPUTS`."""
    is_boolean = terms is not None and terms.dtype is torch.bool
    bias, mask = (None, terms.view(torch.uint8)) if terms is not None and is_boolean else (terms, None)

    def forward(trains: bool, inputs: Tensors) -> tuple[Tensors, Tensors]:
        y, lse = _run_forward(*inputs, options, trains)
        return [y], [y, lse]

    def backward(inputs: Tensors, saved: Tensors, gradients: Tensors, wanted: Any) -> Tensors:
        return [*_run_backward(*inputs, *saved, *gradients, options, wanted[3]), None, None]

    y: Tensor = Passes(forward, backward, reference).apply(q, k, v, bias, mask, counter)[0]
    return y


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


def _has_vectors(x: Tensor) -> bool:
    *others, element = x.stride()
    return (
        element == 1 and all(others) and (others[0] | others[1] | others[2] | x.shape[3]) % 8 == x.data_ptr() % 16 == 0
    )


def why_slower(device: torch.device, dtype: torch.dtype, shapes: Sequence[Shape], biased: bool, trains: bool) -> str:
    """Why PyTorch's kernels beat ours on q, k and v of these shapes, or nothing. A mask of padding is not a bias."""
    (_, heads, queries, size), (_, key_heads, keys, _), (*_, value_size) = shapes
    if dtype not in _LONGEST_SUMS or not _is_hopper(device):
        return "oxidnn is faster only in 16 bits on a Hopper GPU"
    if biased and max(queries, keys) > _LARGEST_WINDOW:
        return "beyond small windows, oxidnn is slower with a bias or a mask"
    longest = max(keys, queries * heads // key_heads if trains else 0)
    if longest > _LONGEST_SUMS[dtype] or (trains and max(size, value_size) > _LARGEST_TRAINED_HEAD):
        return "the sequences are too long, or the heads too large, for oxidnn's fastest kernels"
    return ""


def _leave_if_slower(q: Tensor, k: Tensor, v: Tensor, terms: Tensor | None) -> None:
    if q.shape[:3].numel() * k.shape[2] < _FEWEST_SCORES:
        raise LeftToPyTorch("the call is too small to gain")
    routes: Any = torch.backends.cuda
    if not (routes.cudnn_sdp_enabled() and routes.flash_sdp_enabled()):
        raise LeftToPyTorch("the program has chosen among PyTorch's routes")
    if needs_gradient(terms):
        raise LeftToPyTorch("PyTorch's gradient of a bias is faster")
    if not (_has_vectors(q) and _has_vectors(k) and _has_vectors(v)):
        raise LeftToPyTorch("a tensor is broadcast, or its heads are not whole vectors")
    is_padding = terms is None or (terms.dtype is torch.bool and terms.shape[-3:-1].numel() == 1)
    if reason := why_slower(q.device, q.dtype, (q.shape, k.shape, v.shape), not is_padding, needs_gradient(q, k, v)):
        raise LeftToPyTorch(reason)


@composite("scaled_dot_product_attention", devices=["cuda"])
def _scaled_dot_product_attention(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    terms: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout != 0:
        raise LeftToPyTorch("oxidnn would draw another mask")
    if not q.dim() == k.dim() == v.dim() == 4 or k.numel() == 0 or not (enable_gqa or q.shape[1] == k.shape[1]):
        refuse("query, key and value must have 4 axes, and without enable_gqa the same heads")
    if terms is not None and (causal or terms.dim() < 2):
        refuse("attn_mask must have at least 2 axes, and must not be given with is_causal=True")
    if call.policy is Policy.DECLINE:
        _leave_if_slower(q, k, v, terms)

    def reference(inputs: Tensors) -> Tensors:
        own_terms = terms if inputs[3] is None else inputs[3]
        return [call.original(*inputs[:3], own_terms, 0.0, causal, scale=scale, enable_gqa=enable_gqa)]

    return attend(q, k, v, terms, None, (0.0, causal, scale), reference)
