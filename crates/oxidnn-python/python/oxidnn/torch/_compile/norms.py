"""Batch norm in training, group norm and layer norm. Each is taken together with its gradient, or not at all.

In inference a batch norm is a scale and a bias, which a product's epilogue or Inductor's own kernels take in.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from .._operand import Order, row_major
from .._script import FLOATS, LeftToPyTorch
from .activations import Activation, activation_of, gradient_of
from .call import RUN
from .graph import (
    CAST,
    Editor,
    Estimate,
    Like,
    Request,
    arguments,
    is_backward,
    is_number,
    is_same,
    is_view,
    item,
    only_user,
    value,
)
from .inductor import aten, hint

_BATCH = aten._native_batch_norm_legit_functional.default
_GROUP = aten.native_group_norm.default
_LAYER = aten.native_layer_norm.default
_GRADIENTS = {
    _BATCH: aten.native_batch_norm_backward.default,
    _GROUP: aten.native_group_norm_backward.default,
    _LAYER: aten.native_layer_norm_backward.default,
}
OPS = (*_GRADIENTS, *_GRADIENTS.values())


def _source(x: Node) -> Node:
    """Before a copy, and before autocast has widened it."""
    while x.target is aten.clone.default or (x.target is CAST and value(x).dtype is torch.float32):
        (earlier,) = x.all_input_nodes
        if value(earlier).dtype not in FLOATS:
            break
        x = earlier
    return x


def _narrowed(editor: Editor, node: Node) -> Node:
    """The cast that alone reads a float32 result, or else that result."""
    cast = only_user(node)
    is_cast = cast and cast.target is CAST and value(node).dtype is torch.float32 and value(cast).dtype in FLOATS
    return cast if cast and is_cast and editor.may_join(node, cast) else node


class _Tail(NamedTuple):
    """What the two passes take in besides the norm itself."""

    # The forward nodes, from the norm's own y to the result.
    nodes: list[Node]
    residual: Node | None = None
    activation: Activation | None = None
    # The activation's gradient, if the norm's takes it in.
    gradient: Node | None = None


def _activation_gradient(editor: Editor, y: Node, backward: Node | None) -> Node | None:
    """The gradient of an activation of y, if only the norm's own reads it. The kernel works y out again."""
    if backward is None:
        return None
    gradient: Any = backward.args[0]
    if gradient.target is aten.clone.default and len(gradient.users) == 1:
        gradient = gradient.args[0]
    activation = gradient_of(gradient)
    if not activation or len(gradient.users) != 1:
        return None
    argument: Any = gradient.args[1]
    is_output = activation.mode == "relu" and activation_of(argument) == activation and argument.args[0] is y
    return gradient if (argument is y or is_output) and editor.may_join(gradient, backward) else None


def _tail(editor: Editor, node: Node, y: Node, backward: Node | None, takes_residual: bool) -> _Tail:
    # What reads the statistics must still come after the kernel.
    readers = [reader for result in node.users if result is not y for reader in result.users]

    def next_after(last: Node, ignored: Node | None = None) -> Node | None:
        users = [it for it in last.users if it is not ignored]
        is_free = len(users) == 1 and editor.may_join(node, users[0]) and all(users[0] < it for it in readers)
        return users[0] if is_free else None

    tail = _Tail([y], gradient=_activation_gradient(editor, y, backward))
    add = next_after(y)
    if takes_residual and add and add.target is aten.add.Tensor and arguments(add)["alpha"] == 1:
        others = [it for it in add.args if it is not y and _is_like(value(it), value(y))]
        if others:
            tail = _Tail([y, add], others[0])  # type: ignore[arg-type]
    user = next_after(tail.nodes[-1], tail.gradient)
    if user and (activation := activation_of(user)):
        tail = tail._replace(nodes=[*tail.nodes, user], activation=activation)
    return tail


def _is_like(x: Any, y: Tensor) -> bool:
    return isinstance(x, Tensor) and is_same(x.shape, y.shape) and (x.dtype, x.device) == (y.dtype, y.device)


class _Norm:
    """The parts of a rewrite that all three kinds share."""

    def __init__(self, editor: Editor, node: Node, label: str, order: Order | None, takes_residual: bool) -> None:
        self.editor, self.node, self.label, self.order = editor, node, label, order
        self.given = arguments(node)
        y, mean = item(node, 0), item(node, 1)
        gradients = [it for it in (mean.users if mean else ()) if it.target is _GRADIENTS[node.target]]
        if y is None or len(gradients) > 1:
            raise LeftToPyTorch("its result is unused, or it has several gradients")
        if not all(is_number(self.given.get(name, 0)) for name in ("eps", "momentum")):
            raise LeftToPyTorch("its settings are symbolic")
        self.backward = gradients[0] if gradients else None
        self.tail = _tail(editor, node, y, self.backward, takes_residual)
        self.x: Node = self.given["input"]
        # A batch norm's tensors must agree in type.
        self.absorbs_casts = node.target is not _BATCH
        self.result = self.tail.nodes[-1]
        if self.absorbs_casts:
            self.x = _source(self.x)
            has_readers = any(not is_backward(it) for result in node.users if result is not y for it in result.users)
            self.result = self.result if has_readers else _narrowed(editor, self.result)
        self.estimate = Estimate([value(self.x)])

    def image(self, node: Node) -> Like:
        return Like(value(self.x).shape, value(node).dtype, self.order)

    def forward(self, op: str, inputs: dict[str, Any], statistics: dict[str, Like], **settings: Any) -> Request:
        activation = self.tail.activation or Activation("identity")
        inputs = {"x": self.x, **inputs, "residual": self.tail.residual}
        outputs = {"y": self.image(self.result), **statistics}
        settings["activation"] = activation.mode
        return Request(self.label, op, inputs, outputs, settings, activation.scalars, ("x", "residual"))

    def gradient(self, op: str, inputs: dict[str, Any], parameters: dict[str, Like], **settings: Any) -> Request | None:
        if self.backward is None:
            return None
        activation = (gradient_of(self.tail.gradient) or Activation("identity")).for_gradient
        dy: Any = (self.tail.gradient or self.backward).args[0]
        inputs = {"x": self.x, "dy": _source(dy) if self.absorbs_casts else dy, **inputs}
        outputs = {"dx": self.image(self._dx() or self.x), **parameters}
        settings["activation"] = activation.mode
        return Request(f"{self.label}_backward", op, inputs, outputs, settings, activation.scalars, ("x", "dy"))

    def _dx(self) -> Node | None:
        dx = item(self.backward, 0) if self.backward else None
        return _narrowed(self.editor, dx) if dx and self.absorbs_casts else dx

    def apply(self, forward: Request, backward: Request | None, parameters: Sequence[str]) -> dict[str, Node]:
        """`parameters` name the outputs of `backward` that ATen's op has after dx. It returns those of `forward`."""
        editor, tail = self.editor, self.tail
        forward.check()
        if backward:
            backward.check()
        old = [self.result, *(item(self.node, number) for number in range(1, len(forward.outputs)))]
        fused = [*["residual"] * bool(tail.residual), *([tail.activation.mode] if tail.activation else [])]
        # Without a tail, the statistics' readers may come before y's.
        with editor.before(self.node if self.result is tail.nodes[0] else self.result, self.node):
            results = written = editor.run(forward)
            editor.note(self.label, [self.node, *tail.nodes], fused)
            for node, new in zip(old, results.values(), strict=True):
                editor.replace(node, new)
        if backward and self.backward:
            saved = {name: results[name] for name, it in backward.inputs.items() if isinstance(it, Like)}
            backward = backward._replace(inputs={**backward.inputs, **saved})
            gradients = {"dx": self._dx(), **{it: item(self.backward, 1 + n) for n, it in enumerate(parameters)}}
            activation = gradient_of(tail.gradient)
            with editor.before(self.backward):
                results = editor.run(backward)
                nodes = [self.backward, *([tail.gradient] if tail.gradient else [])]
                editor.note(backward.label, nodes, [f"{activation.mode}_gradient"] if activation else [])
                for name, node in gradients.items():
                    if node:
                        editor.replace(node, results[name])
            old += gradients.values()
        editor.erase(*old)
        return written


def _call_on(target: Any, others: Sequence[Any], named: Mapping[str, Any], editor: Editor, x: Node) -> Node:
    return editor.add(target, x, *others, **named)


def _work_out_again(editor: Editor, written: dict[str, Node], activate: Callable[[Editor, Node], Node] | None) -> None:
    """A batch norm's x is saved anyway. If only pointwise ops read y going backward, y need not be saved too."""
    y = written["y"]
    readers = sorted(filter(is_backward, y.users))
    if not readers or not all(it.target in (aten.mul.Tensor, CAST) for it in readers):
        return
    inputs: Any = Request.of(y.all_input_nodes[0]).inputs
    terms = (written["saved_mean"], written["saved_inv_std"], inputs["scale"], inputs["bias"])
    with editor.before(readers[0]):
        again = editor.cast(inputs["x"], torch.float32)
        for op, vector in zip((aten.sub, aten.mul, aten.mul, aten.add), terms, strict=True):
            again = editor.add(
                op.Tensor, again, editor.reshaped(vector, [value(vector).numel(), *[1] * (value(y).dim() - 2)])
            )
        again = editor.cast(activate(editor, again) if activate else again, value(y).dtype)
    for reader in readers:
        reader.replace_input_with(y, again)


def _batch_norm(editor: Editor, node: Node) -> None:
    norm = _Norm(editor, node, "batch_norm", None, takes_residual=True)
    given, x = norm.given, value(norm.x)
    if not given["training"] or given["weight"] is None or given["bias"] is None:
        raise LeftToPyTorch("it is not in training, or lacks a weight or a bias")
    is_unaligned = hint(x.shape[1]) * x.dtype.itemsize % 16 != 0
    norm.estimate.leave_if(x.is_cuda and is_unaligned, "its channels are not a multiple of 16 bytes")

    def vector(dtype: torch.dtype) -> Like:
        return Like(x.shape[1:2], dtype, (0,))

    parameters = {"scale": given["weight"], "bias": given["bias"]}
    running = {"running_mean": given["running_mean"], "running_variance": given["running_var"]}
    saved = {name: vector(torch.float32) for name in ("saved_mean", "saved_inv_std")}
    updated = {f"next_{name}": vector(value(it).dtype) for name, it in running.items()}
    forward = norm.forward("batch_norm.training", parameters | running, saved | updated)
    scalars = (("epsilon", float(given["eps"])), ("momentum", float(given["momentum"])))
    gradients = {name: vector(value(given["weight"]).dtype) for name in ("dscale", "dbias")}
    if not norm.tail.gradient:
        del parameters["bias"]
    backward = norm.gradient("batch_norm.backward", parameters | saved, gradients)
    activation = norm.tail.nodes[-1]
    # Applying the rewrite erases the node.
    activate = (
        partial(_call_on, activation.target, activation.args[1:], activation.kwargs) if norm.tail.activation else None
    )
    written = norm.apply(forward._replace(scalars=(*forward.scalars, *scalars)), backward, list(gradients))
    if backward and not norm.tail.residual:
        _work_out_again(editor, written, activate)


def _line_norm(norm: _Norm, statistics_shape: Sequence[Any], **settings: Any) -> None:
    """Group and layer norm are one op of the library."""
    parameters = {name: norm.given[name] for name in ("weight", "bias")}
    statistic = Like(statistics_shape, torch.float32, row_major(len(statistics_shape)))
    saves = item(norm.node, 1) or item(norm.node, 2)
    saved = {"mean": statistic, "rstd": statistic} if saves else {}
    forward = norm.forward("layer_norm.training" if saves else "layer_norm.forward", parameters, saved, **settings)
    gradients = {
        f"d{name}": Like(value(it).shape, value(it).dtype, row_major(value(it).dim()))
        for name, it in parameters.items()
        if it is not None
    }
    if not norm.tail.gradient:
        del parameters["bias"]
    backward = norm.gradient("layer_norm.backward", parameters | saved, gradients, **settings)
    scalars = (*forward.scalars, ("eps", float(norm.given["eps"])))
    norm.apply(forward._replace(scalars=scalars), backward, ["dweight", "dbias"])


def _group_norm(editor: Editor, node: Node) -> None:
    norm = _Norm(editor, node, "group_norm", None, takes_residual=False)
    groups = norm.given["group"]
    _line_norm(norm, [value(norm.x).shape[0], groups], kind="group", extent=groups)


def _is_ours(x: Node) -> bool:
    while is_view(x) or x.target is operator.getitem:
        x = x.all_input_nodes[0]
    return x.target is RUN


def _feeds_pointwise_ops(y: Node) -> bool:
    """As an adaptive norm's result does."""
    readers = [it for it in y.users if not is_backward(it)]
    return all(
        _feeds_pointwise_ops(it) if is_view(it) else torch.Tag.pointwise in getattr(it.target, "tags", ())
        for it in readers
    )


def _layer_norm(editor: Editor, node: Node) -> None:
    x = value(node.args[0])
    norm = _Norm(editor, node, "layer_norm", row_major(x.dim()), takes_residual=False)
    norm.estimate.leave_if(not _is_ours(norm.x), "Inductor can fuse it with what computes its input")
    norm.estimate.leave_if(_feeds_pointwise_ops(norm.result), "Inductor can fuse it with what reads its result")
    first = x.dim() - len(norm.given["normalized_shape"])
    _line_norm(norm, x.shape[:first], kind="layer", extent=first)


def rewrite_of_images(editor: Editor) -> None:
    """These go before the products, whose epilogues would otherwise take the activations' gradients."""
    editor.rewrite_each("batch_norm", [_BATCH], _batch_norm)
    editor.rewrite_each("group_norm", [_GROUP], _group_norm)


def rewrite_of_tokens(editor: Editor) -> None:
    """This goes after the products, since it pays only where one of them writes its input."""
    editor.rewrite_each("layer_norm", [_LAYER], _layer_norm)
