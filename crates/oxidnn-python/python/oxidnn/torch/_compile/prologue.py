"""A norm in inference and an activation before a convolution, as its prologue.

A product's epilogue takes them first where it can. What is left follows a `cat`, or a value that something else
reads too.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .activations import Activation, activation_of
from .coefficients import ARITHMETIC, Channels, is_by_channel
from .graph import CAST, Editor, Request, arguments, is_same, only_user, value
from .inductor import aten
from .requests import pass_us, rewrite_runs, takes_less

# Another pass over x would cost a whole one, so this tells that from a loader's extra work.
_MOST_PASSES = 0.75


class _Term(NamedTuple):
    kind: str
    operand: Any


class _Chain(NamedTuple):
    """The ops between `source` and the convolution."""

    source: Node
    nodes: list[Node]
    terms: list[_Term]
    activation: Activation | None


def _chain(editor: Editor, run: Node, x: Node) -> _Chain | None:
    """The longest one that starts from a tensor of x's own type."""
    full = value(x)
    chain, found = _Chain(x, [], [], None), None
    while only_user(chain.source) and chain.source.op == "call_function" and editor.may_join(chain.source, run):
        node = chain.source
        kind = ARITHMETIC.get(node.target)
        if not chain.terms and not chain.activation and (activation := activation_of(node)):
            chain = chain._replace(activation=activation)
        elif kind and arguments(node).get("alpha", 1) == 1 and is_by_channel(node.args[1], full, 1):
            chain = chain._replace(terms=[_Term(kind, node.args[1]), *chain.terms])
        elif node.target is not CAST:
            break
        source: Any = node.args[0]
        if not isinstance(source, Node) or not torch.is_tensor(value(source)):
            break
        if not is_same(value(source).shape, full.shape) or value(source).dtype not in (full.dtype, torch.float32):
            break
        chain = chain._replace(source=source, nodes=[node, *chain.nodes])
        if value(source).dtype == full.dtype and (chain.terms or chain.activation):
            found = chain
    return found


def _is_stored_anyway(x: Node) -> bool:
    """Otherwise Inductor can add the chain to the kernel that computes it."""
    return len(x.users) > 1 or x.target is aten.cat.default or x.op == "placeholder"


def _absorb(editor: Editor, run: Node, request: Request) -> None:
    x = request.inputs["x"]
    assert isinstance(x, Node)
    chain = _chain(editor, run, x)
    if not chain or not _is_stored_anyway(chain.source) or list(request.inputs.values()).count(x) > 1:
        return
    coefficients = Channels(value(x).shape[1], value(x).device).folded(editor, chain.terms)
    activation = chain.activation or Activation("identity")
    fused = request._replace(
        inputs={**request.inputs, "x": chain.source, **{f"input_{it.name}": it.like for it in coefficients}},
        settings={**request.settings, "input_activation": activation.mode},
        scalars=(*request.scalars, *((f"input_{name}", it) for name, it in activation.scalars)),
    )
    if not takes_less([fused], [request], lambda: _MOST_PASSES * pass_us(x)):
        return
    with editor.before(run):
        vectors = {f"input_{it.name}": it.make(editor) for it in coefficients}
    names = [*vectors, *([f"input_{activation.mode}"] if chain.activation else [])]
    editor.amend(run, fused._replace(inputs={**fused.inputs, **vectors}), names, chain.nodes)


def rewrite(editor: Editor) -> None:
    rewrite_runs(editor, ["conv.forward"], _absorb)
