"""Neighbouring chains that train as one, such as those of a residual block."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..._errors import ArgumentError
from .._launch import switches
from .._op import PLAIN, autocast_type, cast, is_observed, needs_gradient
from .._tensors import FLOATS, is_packed
from .chain import Chain, Folds, vectors_of
from .patterns import callee
from .trace import Trace
from .training import LAYER_TENSORS, Link, Settings, Training, train

# A block frees its memory and hands over its gradients all at once, so it should be a small part of a model.
_MOST_CHAINS = 8
_MOST_TRAININGS = 256
_TRAITS = operator.attrgetter("shape", "dtype", "device", "requires_grad")
_CONV_SETTINGS = operator.attrgetter("stride", "padding", "dilation", "groups", "output_padding", "padding_mode")


class Block:
    """Chains of a convolution and a norm, of which only the last one's result is seen outside."""

    def __init__(self, chains: list[Chain], links: list[Link]) -> None:
        self.chains, self.links = chains, links
        self.layers: list[tuple[Any, Any]] = [(chain.conv, chain.norm) for chain in chains]
        # Autocast converts what a convolution reads, but not a residual.
        self.may_cast = all(link.residual != 0 for link in links)
        self.trainings: dict[Hashable, Training | None] = {}

    def __call__(self, folds: Folds, *inputs: Any) -> Tensor:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling() and (y := self._train(*inputs)) is not None:
            return y
        values = list(inputs)
        for chain, (source, residual) in zip(self.chains, self.links, strict=True):
            values.append(chain(values[source], folds, None if residual is None else values[residual]))
        last: Tensor = values[-1]
        return last

    def _train(self, *inputs: Any) -> Tensor | None:
        """The usual training step by a short way, or `None` if anything is unusual."""
        tensors, counters = list(inputs), []
        settings: list[Hashable] = []
        for conv, norm in self.layers:
            if not norm.training or not norm.track_running_stats or norm.momentum is None:
                return None
            # A parametrised tensor is not among the parameters.
            if conv._parameters.get("bias", ...) is not None:
                return None
            tensors += (conv._parameters.get("weight"), *vectors_of(norm))
            settings += (_CONV_SETTINGS(conv), norm.momentum, norm.eps)
            counters.append(norm._buffers.get("num_batches_tracked"))
        if not PLAIN.issuperset(map(type, tensors + counters)) or is_observed(()) or not needs_gradient(*tensors):
            return None
        dtype = autocast_type(tensors[0])
        if dtype and tensors[0].dtype is not dtype and self.may_cast:
            tensors[:1] = cast(dtype, tensors[0])

        addresses = list(map(Tensor.data_ptr, tensors))
        if functools.reduce(operator.or_, addresses) & 15 or any(map(Tensor.is_neg, tensors)):
            return None
        key = (*map(_TRAITS, tensors), *map(Tensor.stride, tensors), *settings, dtype, switches(tensors[0]))
        try:
            training = self.trainings[key]
        except KeyError:
            training = self._learn(key, tensors, dtype)
        except TypeError:  # A setting is a list.
            return None
        if training is None:
            return None
        y: Tensor = train(training, addresses, *tensors)
        torch._foreach_add_(counters, 1)
        return y

    def _learn(self, key: Hashable, tensors: list[Tensor], autocast: torch.dtype | None) -> Training | None:
        inputs, training = len(tensors) - LAYER_TENSORS * len(self.chains), None
        x, weights = tensors[0], tensors[inputs::LAYER_TENSORS]
        statistics = tensors[inputs + 3 :: LAYER_TENSORS] + tensors[inputs + 4 :: LAYER_TENSORS]
        if (
            all(is_packed(tensor) and tensor.dtype in FLOATS and not tensor.is_meta for tensor in tensors)
            and all(tensor.dtype is torch.float32 and not tensor.requires_grad for tensor in statistics)
            and all(tensor.dtype is (autocast or weight.dtype) for tensor in tensors[:inputs] for weight in weights)
            and all(tensor.dim() == weight.dim() for tensor in tensors[:inputs] for weight in weights)
            and all(conv.padding_mode == "zeros" for conv, _ in self.layers)
        ):
            # If an argument is bad, the single ops will say so.
            with contextlib.suppress(ArgumentError):
                settings = [_settings(chain, x, weight) for chain, weight in zip(self.chains, weights, strict=True)]
                training = Training(self.links, settings, tensors)
        if len(self.trainings) >= _MOST_TRAININGS:
            self.trainings.clear()
        self.trainings[key] = training
        return training


def _settings(chain: Any, x: Tensor, weight: Tensor) -> Settings:
    """Of `x`, only the rank matters."""
    conv, norm = chain.conv, chain.norm
    norm._check_input_dim(x)
    return Settings(conv._padded(x, weight, conv.output_padding)[1], norm.momentum, (norm.eps, *chain.epilogue()))


def form_blocks(trace: Trace, folds: fx.Node) -> None:
    """Makes every chain that has a convolution and a norm a part of a block."""

    def is_member(node: fx.Node) -> bool:
        chain = callee(trace, node)
        return isinstance(chain, Chain) and chain.conv is not None and chain.norm is not None

    for run in [list(nodes) for members, nodes in itertools.groupby(trace.graph.nodes, is_member) if members]:
        while run:
            lengths = range(1, min(len(run), _MOST_CHAINS) + 1)
            length = next((length for length in lengths if _is_block(trace, run[:length], run[length:])), 1)
            _replace(trace, run[:length], folds)
            run = run[length:]


def _operands(node: fx.Node) -> list[Any]:
    """A chain's input, and its residual if it has one."""
    source, _, *residual = node.args
    return [source, *residual]


def _is_block(trace: Trace, nodes: list[fx.Node], later: list[fx.Node]) -> bool:
    """Whether these chains share nothing with the later ones but their last result, and can sum their own gradients."""
    read = {value for node in nodes for value in _operands(node)}
    if any(value in read for node in later for value in _operands(node)):
        return False
    if not all(node.users and set(nodes).issuperset(node.users) for node in nodes[:-1]):
        return False
    # Only a plain convolution's data gradient can add to another, so a residual's must be the first to arrive.
    for place, node in enumerate(nodes):
        source, *residual = _operands(node)
        afterwards = [value for other in nodes[place + 1 :] for value in _operands(other)]
        if any(value in afterwards for value in residual):
            return False
        if source in afterwards + residual and callee(trace, node).conv.transposed:
            return False
    return len({callee(trace, node).norm for node in nodes}) == len(nodes)


def _replace(trace: Trace, nodes: Sequence[fx.Node], folds: fx.Node) -> None:
    operands = [_operands(node) for node in nodes]
    if len(nodes) == 1:
        # Autograd sums the gradients if the residual is the input itself.
        inputs, links = operands[0], [Link(0, 1 if operands[0][1:] else None)]
    else:
        inputs = list(dict.fromkeys(value for values in operands for value in values if value not in nodes))
        number = [*inputs, *nodes].index
        links = [Link(number(source), number(*residual) if residual else None) for source, *residual in operands]
    with trace.graph.inserting_after(nodes[-1]):
        name = trace.name(Block([callee(trace, node) for node in nodes], links))
        block = trace.graph.create_node("call_module", name, (folds, *inputs))
    nodes[-1].replace_all_uses_with(block)
    for node in reversed(nodes):
        trace.graph.erase_node(node)
