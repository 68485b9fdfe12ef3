"""Attention with every option on every device, which is more than any one of ATen's fused ops takes."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from .. import _private
from .._gradient import Tensors
from .._ops.whole_attention import attend
from .._script import refuse
from ._dropout import draw_counter, drop


def _by_pytorch(inputs: Tensors, rate: float, causal: bool, scale: float | None) -> Tensors:
    q, k, v, bias, mask, counter = inputs
    k, v = (it.repeat_interleave(q.shape[1] // it.shape[1], 1) for it in (k, v))
    scores = q.float() @ k.float().mT * (q.shape[3] ** -0.5 if scale is None else scale) + (0 if bias is None else bias)
    if causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.uint8, device=q.device).tril()
    weights = torch.ops.aten._safe_softmax(scores if mask is None else scores.masked_fill(mask == 0, -math.inf), -1)
    if rate:
        # Each query's draws start at a multiple of four.
        keys = k.shape[2]
        weights = drop(functional.pad(weights, (0, -keys % 4)).contiguous(), counter, rate)[..., :keys]
    return [(weights @ v.float()).to(q.dtype)]


def _with_one_batch_axis(x: Tensor, batch: tuple[int, ...], may_broadcast: bool = False) -> Tensor:
    """`x` as `[batch, heads, tokens, size]`."""
    x = x.reshape((1,) * (3 - x.dim()) + x.shape)
    if may_broadcast and math.prod(x.shape[:-3]) == 1:
        batch = (1,) * len(batch)
    return x.expand(*batch, *x.shape[-3:]).reshape(math.prod(batch), *x.shape[-3:])


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`. Dropout's mask is oxidnn's own."""
    given = [it for it in (query, key, value, attn_mask) if it is not None]
    if _private.is_transformed(given) or query.is_meta or any(it.numel() == 0 for it in given):
        arguments = (query, key, value, attn_mask, dropout_p, is_causal)
        return functional.scaled_dot_product_attention(*arguments, scale=scale, enable_gqa=enable_gqa)
    if min(it.dim() for it in given[:3]) < 2:
        refuse(f"query, key and value must have at least 2 axes, got {[it.dim() for it in given[:3]]}")
    if not 0 <= dropout_p <= 1:
        refuse(f"dropout probability has to be between 0 and 1, but got {dropout_p}")
    if is_causal and attn_mask is not None:
        refuse("attn_mask must not be given with is_causal=True")
    if torch.is_autocast_enabled(query.device.type):
        lower = torch.get_autocast_dtype(query.device.type)
        given = [it.to(lower) if it.is_floating_point() and it.dtype != torch.float64 else it for it in given]

    try:
        batch = tuple(torch.broadcast_shapes(*(it.shape[:-3] for it in given[:3])))  # type: ignore[no-untyped-call]
        q, k, v = (_with_one_batch_axis(it, batch) for it in given[:3])
        terms = None if attn_mask is None else _with_one_batch_axis(given[3], batch, may_broadcast=True)
        # One head of any tensor serves all of the others'.
        key_heads = max(k.shape[1], v.shape[1])
        q = q.expand(-1, key_heads, -1, -1) if q.shape[1] == 1 else q
        k, v = (it.expand(-1, key_heads, -1, -1) for it in (k, v))
    except RuntimeError as error:
        refuse(f"the sizes {[list(it.shape) for it in given]} do not broadcast: {error}")
    if not enable_gqa and key_heads not in (1, q.shape[1]):
        refuse(f"without enable_gqa, key must have the heads of query, {q.shape[1]}, got {key_heads}")

    options = (float(dropout_p), bool(is_causal), None if scale is None else float(scale))
    counter = draw_counter(q.device) if dropout_p else None
    y = attend(q, k, v, terms, counter, options, lambda inputs: _by_pytorch(inputs, *options))
    rank = max(it.dim() for it in given[:3])
    return y if rank == 4 else y.reshape((*batch, *y.shape[1:])[-rank:])
