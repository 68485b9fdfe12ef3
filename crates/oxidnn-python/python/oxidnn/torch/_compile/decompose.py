"""Taking apart the ops that were kept whole for our patterns and then left, as Inductor would have done at once."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from . import inductor
from .graph import Editor, item, value


def _signature(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype, argument.device
    return argument


def _trace(node: Node) -> fx.Graph:
    sources = node.all_input_nodes

    def call(*values: Any) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), dict(zip(sources, values, strict=True)).__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    with torch.no_grad():
        traced: fx.GraphModule = inductor.trace_decomposed(call, list(map(value, sources)), run_functional_passes=False)
    traced.graph.eliminate_dead_code()
    return traced.graph


def _inline(editor: Editor, node: Node, pieces: fx.Graph) -> Any:
    copies = dict(zip(pieces.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    for piece in pieces.nodes:
        if piece.op == "call_function":
            args, kwargs = fx.node.map_arg((piece.args, piece.kwargs), copies.__getitem__)
            copies[piece] = editor.add(piece.target, *args, **kwargs)
    return fx.node.map_arg(pieces.output_node().args[0], copies.__getitem__)


def decompose(editor: Editor, ops: Collection[Any]) -> None:
    # A model repeats few shapes, and tracing is slow.
    traced: dict[str, fx.Graph] = {}
    for node in [it for it in editor.graph.nodes if it.target in ops and it.users]:
        sources = node.all_input_nodes
        described = {it: (number, _signature(value(it))) for number, it in enumerate(sources)}
        key = repr((node.target, fx.node.map_arg((node.args, node.kwargs), described.__getitem__)))
        if key not in traced:
            traced[key] = _trace(node)
        with editor.before(node):
            results = _inline(editor, node, traced[key])
            if isinstance(results, Node):
                editor.replace(node, results)
            else:
                for number, result in enumerate(results):
                    editor.replace(item(node, number), result)
