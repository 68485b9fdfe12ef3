"""Keeping a channels-first model's activations channels-last wherever only oxidnn's layers see them.

The kernels are much faster that way. Whatever the model's own code gets has the memory format that PyTorch would give.
"""

import operator
from dataclasses import dataclass, field

from torch import Tensor, fx

from .._tensors import is_channels_last, memory_format
from ..nn._convolutions import Convolution
from .chain import Chain
from .patterns import callee, is_ours
from .trace import Trace

# Fewer do not repay the copies on the way in and out.
_FEWEST_CONVOLUTIONS = 3


@dataclass
class _Region:
    """Layers that take `source`, or what only such layers see."""

    source: fx.Node
    nodes: list[fx.Node] = field(default_factory=list)
    # Those that run before anything could change the source, and so may share one copy of it.
    takers: list[fx.Node] = field(default_factory=list)


class _Entrance:
    def __init__(self, convolutions: list[Convolution]) -> None:
        self.convolutions, self.rank = convolutions, len(convolutions[0].kernel_size) + 2

    def __call__(self, x: Tensor) -> tuple[Tensor, bool]:
        """Also returns whether it changed the format."""
        if not isinstance(x, Tensor) or x.dim() != self.rank or is_channels_last(x):
            return x, False
        for convolution in self.convolutions:
            weight = convolution._parameters.get("weight")
            if weight is not None and is_channels_last(weight):
                return x, False
        return x.to(memory_format=memory_format(self.rank, True)), True


def _leave(y: Tensor, changed: bool) -> Tensor:
    return y.to(memory_format=memory_format(y.dim(), False)) if changed else y


def keep_channels_last(trace: Trace) -> None:
    graph = trace.graph
    for region in _regions(trace):
        layers = [callee(trace, node) for node in region.nodes]
        heads = [layer.conv if isinstance(layer, Chain) else layer for layer in layers]
        convolutions = [head for head in heads if isinstance(head, Convolution)]
        if len(convolutions) < _FEWEST_CONVOLUTIONS or len(convolutions[0].kernel_size) == 1:
            continue
        source = _input(region.nodes[0])
        with graph.inserting_before(region.nodes[0]):
            entered = graph.create_node("call_module", trace.name(_Entrance(convolutions)), (source,))
            copy, changed = (graph.call_function(operator.getitem, (entered, index)) for index in range(2))
        for node in region.takers:
            node.replace_input_with(source, copy)
        for node in region.nodes:
            if not _is_private(trace, node):
                with graph.inserting_after(node):
                    left = graph.create_node("call_module", trace.name(_leave))
                node.replace_all_uses_with(left)
                left.args = (node, changed)


def _regions(trace: Trace) -> list[_Region]:
    regions: list[_Region] = []
    region_of: dict[fx.Node, _Region] = {}
    unchanged: dict[fx.Node, _Region] = {}
    for node in trace.graph.nodes:
        if not is_ours(trace, node):
            unchanged.clear()
            continue
        source = _input(node)
        if _is_private(trace, source):
            region = region_of[source]
        elif source in unchanged:
            region = unchanged[source]
        else:
            regions.append(region := unchanged.setdefault(source, _Region(source)))
        region_of[node] = region
        region.nodes.append(node)
        if unchanged.get(region.source) is region:
            region.takers.append(node)
    return regions


def _input(node: fx.Node) -> fx.Node:
    source = node.args[0]
    assert isinstance(source, fx.Node)
    return source


def _is_private(trace: Trace, node: fx.Node) -> bool:
    return is_ours(trace, node) and all(is_ours(trace, user) for user in node.users)
