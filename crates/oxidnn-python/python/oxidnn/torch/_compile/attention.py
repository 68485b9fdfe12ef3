"""Attention: ATen's fused ops with their gradients, and in inference two products around a softmax."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .._operand import Order
from .._ops import attention, whole_attention
from .._script import FLOATS, LeftToPyTorch
from .graph import (
    CAST,
    RESHAPES,
    Editor,
    Estimate,
    Like,
    Request,
    arguments,
    is_number,
    is_same,
    item,
    only_user,
    operand,
    order_of,
    value,
)
from .inductor import aten

_KINDS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
_GRADIENTS = {
    getattr(aten, f"_scaled_dot_product_{kind}").default: getattr(aten, f"_scaled_dot_product_{kind}_backward").default
    for kind in _KINDS
}
OPS = (aten._softmax.default,)
_HEADS = ("query", "key", "value")
_TOKENS_FIRST = (0, 2, 1, 3)


def _leave_if_slower(q: Tensor, k: Tensor, v: Tensor, biased: bool, trains: bool) -> None:
    estimate = Estimate([q, k])
    if not estimate.is_on_gpu:
        attention.leave_if_slower(estimate, operand(q), operand(k), 0)
        return
    operands = [operand(it) for it in (q, k, v)]
    has_vectors = all(it.strides[3] == 1 and it.shape[3] % 8 == 0 for it in operands)
    estimate.leave_if(not has_vectors, "its heads are not whole vectors")
    reason = whole_attention.why_slower(q.device, q.dtype, [it.shape for it in operands], biased, trains)
    estimate.leave_if(bool(reason), reason)


def _like(x: Tensor, order: Order | None = None) -> Like:
    return Like(x.shape, x.dtype, order or order_of(x))


def _uncopied(x: Node) -> Node:
    """Models often make their heads contiguous first, which the kernels do not need."""
    source: Any = x.args[0] if x.target is aten.clone.default else x
    strides = operand(value(source)).strides
    return source if strides[-1] == 1 and all(it % 8 == 0 for it in strides[:-1]) else x


def _fused(editor: Editor, node: Node) -> None:
    given = arguments(node)
    q, k, v = (_uncopied(given[name]) if editor.may_join(given[name], node) else given[name] for name in _HEADS)
    bias = given.get("attn_mask") or given.get("attn_bias")
    y, lse = item(node, 0), item(node, 1)
    gradients = {reader for result in node.users if result is not y for reader in result.users}
    backward = next(iter(gradients), None)
    if y is None or len(gradients) > 1 or (backward and backward.target is not _GRADIENTS[node.target]):
        raise LeftToPyTorch("more than its gradient reads its statistics")
    if given["dropout_p"] != 0:
        raise LeftToPyTorch("oxidnn's dropout would draw other masks")
    if not (given["scale"] is None or is_number(given["scale"])):
        raise LeftToPyTorch("its scale is symbolic")
    if backward and (lse is None or item(backward, 3)):
        raise LeftToPyTorch("its bias has a gradient")
    is_square = is_same(value(q).shape[2], value(k).shape[2])
    if given["is_causal"] and node.target is aten._scaled_dot_product_flash_attention.default and not is_square:
        raise LeftToPyTorch("its causal mask may be aligned with the last key")
    _leave_if_slower(value(q), value(k), value(v), biased=bias is not None, trains=backward is not None)

    inputs = {"q": q, "k": k, "v": v, "bias": bias}
    settings = {"right": 0 if given["is_causal"] else None}
    scalars = () if given["scale"] is None else (("scale", float(given["scale"])),)
    saved = {"lse": Like(value(q).shape[:3], torch.float32, (0, 1, 2))} if backward else {}
    outputs = {"y": _like(value(y)), **saved}
    forward = Request(
        "attention", "attention.forward", inputs, outputs, settings | {"log_sum_exp": bool(saved)}, scalars
    )
    forward.check()
    if backward:
        results = {name: _like(value(it), _TOKENS_FIRST) for name, it in {"dq": q, "dk": k, "dv": v}.items()}
        inputs = {**inputs, **outputs, "dy": backward.args[0]}
        gradient = Request("attention_backward", "attention.backward", inputs, results, settings, scalars, ("dy",))
        gradient.check()

    with editor.before(node):
        found = editor.run(forward)
        editor.note("attention", [node])
        editor.replace(y, found["y"])
    if backward:
        with editor.before(backward):
            gradient = gradient._replace(inputs={**gradient.inputs, **found})
            editor.note("attention_backward", [backward])
            for number, result in enumerate(editor.run(gradient).values()):
                editor.replace(item(backward, number), result)


def rewrite(editor: Editor) -> None:
    editor.rewrite_each("attention", list(_GRADIENTS), _fused)


def _is_same_matrices(node: Node) -> bool:
    """Whether it only copies or casts a batch of matrices, or reshapes the batch."""
    if node.target not in (*RESHAPES, CAST, aten.expand.default, aten.clone.default):
        return False
    old, new = value(node.args[0]), value(node)
    return {old.dtype, new.dtype} <= set(FLOATS) and is_same(
        (*old.shape[-2:], old.numel()), (*new.shape[-2:], new.numel())
    )


def _batch_of(editor: Editor, node: Node, batch: list[Any]) -> Node:
    """A factor of `bmm` with two batch axes, from before `matmul` copied it into one."""
    shape = [*batch, *value(node).shape[1:]]
    source = node
    while _is_same_matrices(source) and source.target is not CAST:
        source = source.all_input_nodes[0]
        if is_same(value(source).shape, shape):
            node = source
    return editor.reshaped(node, shape)


def _by_hand(editor: Editor, softmax: Node) -> None:
    """`softmax(scale q k' + bias) v`. With a backward pass, the weights have other users and nothing matches."""
    weights = value(softmax)
    if weights.dim() not in (3, 4) or arguments(softmax)["dim"] % weights.dim() != weights.dim() - 1:
        return
    last = softmax
    while (user := only_user(last)) and _is_same_matrices(user):
        last = user
    if not user or user.target is not aten.bmm.default or user.args[0] is not last or user.args[1] is last:
        return

    first: Any = softmax.args[0]
    scale, bias = 1.0, None
    while first.target is not aten.bmm.default and len(first.users) == 1 and len(first.args) > 0:
        other = first.args[-1]
        if first.target in (aten.mul.Tensor, aten.div.Tensor) and is_number(other) and other > 0:
            scale *= other if first.target is aten.mul.Tensor else 1 / other
        elif first.target is aten.add.Tensor and bias is None and scale == 1 and not first.kwargs:
            is_in_place = is_same(value(first.args[0]).shape, weights.shape) and is_same(
                value(first).shape, weights.shape
            )
            if not is_in_place or not isinstance(value(other), Tensor) or value(other).device != weights.device:
                return
            bias = other
        elif not _is_same_matrices(first):
            return
        first = first.args[0]
    if first.target is not aten.bmm.default or len(first.users) != 1 or not editor.may_join(first, user):
        return
    if not math.isfinite(scale) or scale == 0:
        return

    batch = [1, *weights.shape[:-2]][-2:]
    with editor.before(user, softmax):
        q, keys, v = (_batch_of(editor, it, batch) for it in (*first.args, user.all_input_nodes[1]))
        k = editor.add(aten.permute.default, keys, [0, 1, 3, 2])
        if bias is not None:
            bias = editor.reshaped(bias, [1, 1, 1, 1, *value(bias).shape][-4:])
        y = Like([*batch, *value(user).shape[1:]], value(user).dtype, _TOKENS_FIRST)
        inputs = {"q": q, "k": k, "v": v, "bias": bias}
        request = Request("attention", "attention.forward", inputs, {"y": y}, {}, (("scale", scale),))
        try:
            # Reading a bias costs less than storing the scores would.
            _leave_if_slower(value(q), value(k), value(v), biased=False, trains=False)
            request.check()
            result = editor.run(request)["y"]
        finally:
            editor.erase(q, k, v)
        editor.note("attention", [softmax], ["bmm", *["bias"] * bool(bias), "softmax", "bmm"])
        # The product's result is usually given its two batch axes back, and then it need not be copied.
        view = only_user(user)
        replaced = view if view and view.target in RESHAPES and is_same(value(view).shape, y.shape) else user
        editor.replace(replaced, result)
    editor.erase(replaced)


def rewrite_by_hand(editor: Editor) -> None:
    editor.rewrite_each("attention", OPS, _by_hand)
