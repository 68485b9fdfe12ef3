"""Finding the chains in a traced graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from ..nn._convolutions import Convolution
from ..nn._norms import BatchNorm
from ..nn._pools import Pool
from .chain import Activation, Chain
from .guards import is_unwatched
from .trace import Trace

_ADDITIONS = (operator.add, torch.add, Tensor.add)
_ADDITIONS_IN_PLACE = (operator.iadd, Tensor.add_)


def _fixed(name: str) -> Callable[..., tuple[str, float]]:
    return lambda inplace=False: (name, 0.0)


# From a call's settings to the kernels' name and parameter.
_ACTIVATIONS: dict[Any, Callable[..., tuple[str, float] | None]] = {
    **dict.fromkeys((functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_), _fixed("relu")),
    **dict.fromkeys((functional.sigmoid, torch.sigmoid, Tensor.sigmoid), _fixed("sigmoid")),
    **dict.fromkeys((functional.tanh, torch.tanh, Tensor.tanh), _fixed("tanh")),
    **{getattr(functional, name): _fixed(name) for name in ("relu6", "silu", "mish", "hardswish")},
    functional.leaky_relu: lambda negative_slope=0.01, inplace=False: ("leaky_relu", negative_slope),
    functional.elu: lambda alpha=1.0, inplace=False: ("elu", alpha),
    functional.gelu: lambda approximate="none": {"none": ("gelu", 0.0), "tanh": ("gelu_tanh", 0.0)}.get(approximate),
    functional.hardtanh: lambda min_val=-1, max_val=1, inplace=False: {(0, 6): ("relu6", 0.0)}.get((min_val, max_val)),
}


def fuse(trace: Trace, folds: fx.Node) -> list[Chain]:
    """Replaces each chain's nodes by one, which takes the input, `folds` and any residual."""
    chains: list[Chain] = []
    for head in list(trace.graph.nodes):
        if head._erased or _layer(trace, head, Convolution, BatchNorm) is None:
            continue
        chain = Chain(len(chains))
        nodes, residual = _follow(trace, head, chain)
        if len(nodes) > 1:
            with trace.graph.inserting_after(nodes[-1]):
                fused = trace.graph.create_node("call_module", trace.name(chain), (head.args[0], folds, *residual))
            nodes[-1].replace_all_uses_with(fused)
            for node in reversed(nodes):
                trace.graph.erase_node(node)
            chains.append(chain)
    return chains


def _follow(trace: Trace, head: fx.Node, chain: Chain) -> tuple[list[fx.Node], list[Any]]:
    """Fills in the longest chain that starts at `head`. Returns its nodes, and the residual if it has one."""
    nodes, residual = [head], []
    chain.conv, chain.norm = _layer(trace, head, Convolution), _layer(trace, head, BatchNorm)
    node = _next(trace, nodes)
    if node and chain.norm is None and (norm := _layer(trace, node, BatchNorm)) is not None:
        chain.norm = norm
        node = _next(trace, nodes := [*nodes, node])
    if node and (addition := _addition(callee(trace, node), node, nodes[-1])):
        chain.add, residual = addition[0], [addition[1]]
        node = _next(trace, nodes := [*nodes, node])
    if node and (activation := _activation(callee(trace, node), node, nodes[-1])):
        chain.activation = activation
        nodes.append(node)
    return nodes, residual


def _next(trace: Trace, nodes: list[fx.Node]) -> fx.Node | None:
    """The only user of the chain's result, if the chain can wait until then: nothing may change its input meanwhile."""
    if len(nodes[-1].users) != 1:
        return None
    (user,), source = nodes[-1].users, nodes[0].args[0]
    if isinstance(source, fx.Node) and len(source.users) == 1 and is_ours(trace, source):
        return user
    between = nodes[-1].next
    while between is not user and is_ours(trace, between):
        between = between.next
    return user if between is user else None


def is_ours(trace: Trace, node: fx.Node) -> bool:
    """Whether it is a chain, or a layer that likewise changes none of its inputs and gives one new tensor."""
    return isinstance(callee(trace, node), Chain) or _layer(trace, node, Convolution, BatchNorm, Pool) is not None


def callee(trace: Trace, node: fx.Node) -> Any:
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return trace.parts[str(node.target)] if node.op == "call_module" else node.target


def _layer(trace: Trace, node: fx.Node, *kinds: type[nn.Module]) -> Any:
    """The module that the node calls, if it is one of these, and only our own code would run."""
    module = callee(trace, node)
    if not isinstance(module, kinds) or not is_unwatched(module) or getattr(module, "return_indices", False):
        return None
    if len(node.args) != 1 or node.kwargs or not isinstance(node.args[0], fx.Node):
        return None
    ours = next(kind for kind in type(module).__mro__ if kind.__module__.startswith("oxidnn.torch.nn."))
    same = all(getattr(type(module), name, None) is getattr(ours, name, None) for name in ("forward", "_conv_forward"))
    return module if same else None


def _addition(function: Any, node: fx.Node, source: fx.Node) -> tuple[Callable[[Tensor, Any], Tensor], fx.Node] | None:
    """How the node adds another value to `source`, and that value."""
    if len(node.args) != 2 or node.kwargs or node.all_input_nodes != list(node.args):
        return None
    first, second = node.all_input_nodes
    if first is source and function in _ADDITIONS + _ADDITIONS_IN_PLACE:
        return function, second
    return (operator.add, first) if function in _ADDITIONS else None


def _activation(function: Any, node: fx.Node, source: fx.Node) -> Activation | None:
    describe = None if isinstance(function, (nn.Module, Chain)) else _ACTIVATIONS.get(function)
    if describe is None or node.args[:1] != (source,) or node.all_input_nodes != [source] or "out" in node.kwargs:
        return None
    found = describe(*node.args[1:], **node.kwargs)
    call = (function, tuple(node.args[1:]), dict(node.kwargs))
    return found and Activation(found[0], float(found[1]), *call, node.meta.get("module"))
