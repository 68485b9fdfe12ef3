"""The ops that follow a product, as its post-ops.

`follow` collects every op that could be one. The library then says how many of them it takes. The walk passes views,
since a linear layer's product is a matrix and what follows it seldom is.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..._errors import ArgumentError
from .activations import Activation, activation_of, gradient_of
from .coefficients import ARITHMETIC, Channels, fold_numbers, is_by_channel, is_float_beside, padded, scaling
from .graph import (
    CAST,
    RESHAPES,
    Editor,
    Like,
    Request,
    arguments,
    is_backward,
    is_number,
    is_same,
    item,
    only_user,
    value,
)
from .inductor import aten


@dataclass(frozen=True)
class Position:
    """A node that holds the product's value so far, and the views that lead there from the product's own axes."""

    node: Node
    channel_axis: int
    views: tuple[Node, ...] = ()

    def after_view(self, view: Node) -> "Position | None":
        """Unless it splits the channels, or merges them with another axis."""
        axis = self.channel_axis
        if view.target is aten.clone.default:
            return replace(self, node=view)
        if view.target is aten.permute.default:
            order = [it % value(view).dim() for it in arguments(view)["dims"]]
            return Position(view, order.index(axis), (*self.views, view))
        old, new = value(self.node).shape, value(view).shape
        for kept in range(len(new)):
            if is_same(new[kept], old[axis]) and is_same(math.prod(new[kept:]), math.prod(old[axis:])):
                return Position(view, kept, (*self.views, view))
        return None

    @property
    def has_reshapes(self) -> bool:
        return any(view.target in RESHAPES for view in self.views)

    def viewed(self, editor: Editor, x: Node) -> Node:
        """From the product's axes to this node's."""
        for view in self.views:
            is_reshape = view.target in RESHAPES
            x = editor.reshaped(x, value(view).shape) if is_reshape else editor.add(view.target, x, view.args[1])
        return x

    def unviewed(self, editor: Editor, x: Node) -> Node:
        """The reverse. `x` may be broadcast if the views only permute."""
        x = editor.reshaped(x, padded(value(x).shape, value(self.node).dim()))
        for view in reversed(self.views):
            if view.target in RESHAPES:
                x = editor.reshaped(x, value(view.args[0]).shape)
            else:
                order = [it % value(view).dim() for it in arguments(view)["dims"]]
                x = editor.add(aten.permute.default, x, [order.index(axis) for axis in range(len(order))])
        return x


class Step(NamedTuple):
    """One op after a product."""

    # That of an op in `ARITHMETIC`, or activation, gradient, gate, save or cast. A factor of 1 counts as a cast.
    kind: str
    # Of its result.
    position: Position
    operand: Any = None
    # Of the operand: "channel" for a number or a vector, and else "full" or "broadcast".
    extent: str | None = None
    activation: Activation | None = None


class _PostOp(NamedTuple):
    name: str
    # Its tensor, and a function that adds it to the graph.
    like: Like | None = None
    make: Callable[[Editor], Node] | None = None
    is_full: bool = False
    is_frozen: bool = False
    # A first scale that is a number needs no tensor, since the library scales the sums anyway.
    alpha: float | None = None


def _extent(at: Position, operand: Any) -> str | None:
    full = value(at.node)
    if is_by_channel(operand, full, at.channel_axis):
        return "channel"
    if not is_float_beside(operand, full):
        return None
    if is_same(padded(value(operand).shape, full.dim()), full.shape):
        return "full"
    return None if at.has_reshapes else "broadcast"


def _gate(at: Position, split: Node) -> Step | None:
    """`a * activation(b)`, where a and b are the halves of a linear layer's result."""
    a, b = item(split, 0), item(split, 1)
    x = value(at.node)
    is_last = arguments(split)["dim"] % x.dim() == at.channel_axis == x.dim() - 1
    if a is None or b is None or len(value(split)) != 2 or not is_last or not is_same(value(a).shape, value(b).shape):
        return None
    activation, product = activation_of(only_user(b)), only_user(a)
    if not activation or not product or product.target is not aten.mul.Tensor or only_user(only_user(b)) is not product:
        return None
    is_reshaped = all(view.target in RESHAPES for view in at.views)
    return Step("gate", Position(product, at.channel_axis), activation=activation) if is_reshaped else None


def _step(at: Position, user: Node) -> Step | None:
    if user.target is aten.split.Tensor:
        return _gate(at, user)
    if not isinstance(value(user), Tensor) or not is_same(value(user).shape, value(at.node).shape):
        return None
    after = replace(at, node=user)
    if user.target is CAST:
        return Step("cast", after)
    if activation := activation_of(user):
        return Step("activation", after, activation=activation)
    gradient = gradient_of(user)
    kind = "gradient" if gradient else ARITHMETIC.get(user.target)
    if kind is None or arguments(user).get("alpha", 1) != 1:
        return None
    first, other = user.args[:2]
    if other is at.node and kind in ("add", "mul"):
        first, other = other, first
    if first is at.node and kind in ("mul", "div") and is_number(other) and other == 1:
        return Step("cast", after)
    extent = _extent(at, other) if first is at.node and other is not at.node else None
    allowed = {"gradient": ["full"], "sub": ["channel"], "div": ["channel"]}.get(kind, ["channel", "full", "broadcast"])
    return Step(kind, after, other, extent, gradient and gradient.for_gradient) if extent in allowed else None


def follow(editor: Editor, at: Position, dtype: torch.dtype) -> Iterator[Step]:
    """The steps after a product of this type, for as long as nothing else needs the values between them."""
    start = at.node
    while True:
        users = [it for it in at.node.users if is_backward(it) == is_backward(start)]
        if len(users) != 1 or not editor.may_join(start, users[0]):
            return
        (user,) = users
        if len(at.node.users) > 1:
            # The backward pass needs an activation's input.
            if is_backward(start) or not activation_of(user):
                return
            yield Step("save", at)
        if user.target in (*RESHAPES, aten.permute.default, aten.clone.default):
            if not (viewed := at.after_view(user)):
                return
            at = viewed
            continue
        step = _step(at, user)
        if step is None or value(step.position.node).dtype not in (dtype, torch.float32):
            return
        if not editor.may_join(start, step.position.node):
            return
        yield step
        if step.kind == "gate":
            return
        at = step.position


class Product(NamedTuple):
    """`request` has the sums as its only output. `start` holds them, plus the `bias` if there is one."""

    request: Request
    start: Position
    bias: Node | None = None
    # Whether the first axis of its weights is that of its channels.
    has_weights_by_channel: bool = False


class Fusion:
    """A product with as many of the following steps as the library takes."""

    def __init__(self, editor: Editor, product: Product) -> None:
        self._editor = editor
        self._product = product
        (self._sums,) = product.request.outputs.values()
        self._channels = self._sums.shape[product.start.channel_axis]
        bias = []
        if product.bias is not None:
            # A convolution's bias has no axes for the pixels.
            extent = "channel" if value(product.bias).dim() == 1 else _extent(product.start, product.bias)
            bias = [Step("add", product.start, product.bias, extent)]
        self.steps = [*bias, *follow(editor, product.start, self._sums.dtype)]
        while len(self.steps) > len(bias) and not self._is_taken():
            self.steps.pop()
        self._request(self._post_ops(self.steps), None).check()
        self.does_more = any(step.kind != "cast" for step in self.steps[len(bias) :])

    @property
    def _end(self) -> Position:
        return self.steps[-1].position if self.steps else self._product.start

    def _is_taken(self) -> bool:
        last = self.steps[-1]
        # Whatever reads a widened value can as well widen it itself.
        is_widened = last.kind == "cast" and value(last.position.node).dtype != self._sums.dtype
        if last.kind == "save" or (is_widened and any(it.op != "output" for it in last.position.node.users)):
            return False
        try:
            self._request(self._post_ops(self.steps), None).check()
        except ArgumentError:
            return False
        return True

    def _post_ops(self, steps: Sequence[Step]) -> list[_PostOp]:
        post_ops: list[_PostOp] = []
        computing = (step for step in steps if step.kind != "cast")
        for is_affine, run in itertools.groupby(computing, lambda step: step.extent == "channel"):
            if is_affine:
                post_ops += self._by_channel(list(run), is_first=not post_ops)
                continue
            for step in run:
                has_residual = any(it.name == "residual" for it in post_ops)
                post_ops.append(self._post_op(step, has_residual))
        return post_ops

    def _post_op(self, step: Step, has_residual: bool) -> _PostOp:
        mode = step.activation.mode if step.activation else None
        if step.kind == "save":
            return _PostOp("save", self._sums._replace(dtype=value(step.position.node).dtype))
        if step.operand is None:
            return _PostOp(f"{mode}_gate" if step.kind == "gate" else str(mode))
        is_full = step.extent == "full"
        addend = "residual" if is_full and not has_residual else "bias"
        name = {"add": addend, "mul": "scale", "gradient": f"{mode}_gradient"}[step.kind]
        like = self._sums._replace(dtype=value(step.operand).dtype)
        return _PostOp(name, like, partial(step.position.unviewed, x=step.operand), is_full)

    def _by_channel(self, steps: Sequence[Step], is_first: bool) -> list[_PostOp]:
        """Any run of them, such as an inference norm, is one scale and one bias."""
        channels = Channels(self._channels, value(self._product.start.node).device)
        found = channels.as_given(self._editor, steps) or channels.folded(self._editor, steps)
        post_ops = [_PostOp(it.name, it.like, it.make, is_frozen=it.is_frozen) for it in found]
        factors = scaling(steps)
        if factors and is_first and all(is_number(it.operand) for it in factors):
            post_ops[0] = _PostOp("scale", alpha=fold_numbers(1.0, factors))
        return post_ops

    def _request(self, post_ops: Sequence[_PostOp], editor: Editor | None) -> Request:
        """With an editor, it adds the post-ops' tensors to the graph."""
        request = self._product.request
        (name,) = request.outputs
        result = self._sums._replace(dtype=value(self._end.node).dtype)
        if self.steps and self.steps[-1].kind == "gate":
            result = result._replace(shape=[*result.shape[:-1], value(self._end.node).shape[-1]])
        inputs, outputs, aligned = dict(request.inputs), {name: result}, list(request.aligned)
        counts: Counter[str] = Counter()
        for post_op in post_ops:
            if post_op.like and not post_op.make:
                outputs["saved"] = post_op.like
            elif post_op.make:
                name = "activation_x" if post_op.name.endswith("_gradient") else post_op.name
                counts[name] += 1
                name += f".{counts[name]}" if counts[name] > 1 else ""
                inputs[name] = post_op.make(editor) if editor else post_op.like
                # Before a gate, a tensor is wider than the output but in the same order.
                aligned += [name] * post_op.is_full
        listed = tuple(it.name for it in post_ops if it.alpha is None)
        settings = {**request.settings, **({"post_ops": listed} if listed else {})}
        scalars = tuple(scalar for step in self.steps if step.activation for scalar in step.activation.scalars)
        scalars += tuple(("alpha", it.alpha) for it in post_ops if it.alpha is not None)
        return request._replace(inputs=inputs, outputs=outputs, settings=settings, scalars=scalars, aligned=aligned)

    def _scale_weights(self, post_ops: list[_PostOp]) -> None:
        """In float32 that rounds no worse than the epilogue would, and it spares a multiplication for each output."""
        request, editor = self._product.request, self._editor
        if not post_ops or not self._product.has_weights_by_channel or self._sums.dtype is not torch.float32:
            return
        first, weights = post_ops[0], request.inputs["w"]
        if first.name == "scale" and first.make and first.is_frozen and weights in editor.frozen:
            scale = editor.reshaped(first.make(editor), [self._channels, *[1] * (value(weights).dim() - 1)])
            inputs = {**request.inputs, "w": editor.add(aten.mul.Tensor, weights, scale)}
            self._product = self._product._replace(request=request._replace(inputs=inputs))
            del post_ops[0]

    def apply(self, anchor: Node, absorbed: Sequence[str] = ()) -> None:
        """Puts it in the place of `anchor` and the steps. `absorbed` names what else the product has taken in."""
        editor, end = self._editor, self._end
        post_ops = self._post_ops(self.steps)
        fused = [*absorbed, *(it.name for it in post_ops)]
        saved = next((step.position for step in self.steps if step.kind == "save"), None)
        with editor.before(end.node, anchor):
            self._scale_weights(post_ops)
            y, *others = editor.run(self._request(post_ops, editor)).values()
            results = [(end.node, end.viewed(editor, y))]
            if saved:
                results.append((saved.node, saved.viewed(editor, others[0])))
            editor.note(self._product.request.label, [anchor, *(step.position.node for step in self.steps)], fused)
            for old, new in results:
                editor.replace(old, new)
        editor.erase(*(old for old, _ in results))
