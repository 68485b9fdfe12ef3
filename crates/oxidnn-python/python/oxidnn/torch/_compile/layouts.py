"""Carrying our ops' layouts through the graph.

Our convolutions write channels last whatever the model's layout, and what follows them keeps that. A value gets
PyTorch's own layout back only if it leaves the graph, or reaches an op that might tell the difference.
"""

import operator

import torch
from torch import Tensor
from torch.fx import Node

from .call import IN_ORDER, PUT, ROOM, RUN, RUN_INTO
from .graph import CAST, RESHAPES, Editor, is_view, lies_alike, order_of, value
from .inductor import OpOverload, aten, prims, unbacked_symbols

# Besides pointwise ops, these mean the same in every layout.
_VIEWS = ("alias", "permute", "expand", "squeeze", "unsqueeze", "slice", "select", "split", "split_with_sizes")
_COPIES = ("clone", "cat", "constant_pad_nd", "flip", "slice_scatter", "select_scatter")
_INDEXING = ("index", "_unsafe_index", "index_put", "_unsafe_index_put", "sym_size", "sym_numel")
_REDUCTIONS = ("sum", "mean", "amax", "amin", "var_mean")
_POOLS = ("avg_pool2d", "avg_pool2d_backward", "_adaptive_avg_pool2d", "max_pool2d_with_indices_backward")
_PRODUCTS = ("convolution", "convolution_backward", "mm", "addmm", "bmm")
_INDIFFERENT = {
    *(getattr(aten, name) for name in (*_VIEWS, *_COPIES, *_INDEXING, *_REDUCTIONS, *_POOLS, *_PRODUCTS)),
    prims._low_memory_max_pool_with_offsets,
    prims._low_memory_max_pool_offsets_to_indices,
    prims.fma,
}


def _is_indifferent(node: Node) -> bool:
    target = node.target
    if isinstance(value(node), Tensor) and unbacked_symbols(value(node)):
        # Working it out again would invent new symbols for the sizes that depend on data.
        return False
    if target in (operator.getitem, RUN, RUN_INTO, ROOM, PUT, IN_ORDER, CAST, *RESHAPES):
        return True
    if not isinstance(target, OpOverload) or target._schema.is_mutable or target.namespace not in ("aten", "prims"):
        return False
    return target.overloadpacket in _INDIFFERENT or torch.Tag.pointwise in target.tags


def _strict_readers(editor: Editor) -> set[Node]:
    """The nodes that need PyTorch's layout of their inputs. A view does if any of its users does."""
    strict: set[Node] = set()
    for node in reversed(editor.graph.nodes):
        is_passed_on = is_view(node) and node not in editor.replaced and not strict.isdisjoint(node.users)
        if is_passed_on or not _is_indifferent(node):
            strict.add(node)
    return strict


def propagate(editor: Editor) -> None:
    strict = _strict_readers(editor)
    changed: set[Node] = set()
    for node in list(editor.graph.nodes):
        earlier = value(node)
        if node.op == "call_function" and not changed.isdisjoint(node.all_input_nodes):
            if node.target in RESHAPES:
                node.target = aten.reshape.default
            editor.evaluate(node)
            is_laid_otherwise = isinstance(earlier, Tensor) and not lies_alike(earlier, value(node))
            if is_laid_otherwise or isinstance(earlier, list | tuple):
                changed.add(node)
        original = editor.replaced.get(node, earlier)
        if not isinstance(original, Tensor) or original is value(node) or lies_alike(original, value(node)):
            continue
        changed.add(node)
        if readers := [it for it in node.users if it in strict]:
            with editor.before(node.next, node):
                restored = editor.add(IN_ORDER, node, list(order_of(original)))
            for reader in readers:
                reader.replace_input_with(node, restored)
