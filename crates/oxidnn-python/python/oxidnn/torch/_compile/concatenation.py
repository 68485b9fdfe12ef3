"""`cat` along the channels without a copy: our ops write their outputs straight into their places in the result.

A chain of cats, each of which extends the one before, shares the last one's memory, and the earlier ones are slices
of that. In a DenseNet, each layer thus adds its own channels and copies none. Training is left alone, since each saved
slice would be copied.
"""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from .._operand import Order
from .._script import FEW_ELEMENTS, LeftToPyTorch
from .call import PUT, ROOM, RUN, RUN_INTO, Call
from .graph import CAST, Editor, arguments, is_backward, is_view, order_of, value
from .inductor import aten, hint, unbacked_symbols
from .requests import producer_of

_PRODUCTS = ("conv.forward", "linear.forward")
_VECTOR_BYTES = 16


@dataclass
class _Chain:
    axis: int
    parts: list[Node]
    # Each with the number of parts in it.
    cats: dict[Node, int] = field(default_factory=dict)

    @property
    def last(self) -> Node:
        return next(reversed(self.cats))

    def start(self, number: int) -> int:
        return sum(value(part).shape[self.axis] for part in self.parts[:number])

    def writer(self, part: Node) -> Node | None:
        """The call that can write the part in its place, since nothing else reads it."""
        run = producer_of(part, _PRODUCTS)
        is_free = self.cats.keys() >= part.users.keys() and self.parts.count(part) == 1
        if not run or not is_free or len(value(run)) > 1:
            return None
        # A call's output must not be interleaved with one of its inputs.
        return run if self.cats.keys().isdisjoint(map(_viewed, run.all_input_nodes)) else None


def _viewed(x: Node) -> Node:
    return _viewed(x.all_input_nodes[0]) if is_view(x) else x


def _only_reads(node: Node) -> bool:
    """Whether it neither passes its input's memory on, nor lets Inductor write there."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and node.target is not aten.clone.default
    return is_pointwise or node.target in (CAST, RUN, RUN_INTO, aten.cat.default)


def _suits(cat: Node, axis: int, parts: list[Node]) -> bool:
    """Whether the parts are of one type, and each starts at a whole vector."""
    whole = value(cat)
    if unbacked_symbols(whole) or any(value(it).dtype != whole.dtype or value(it).dim() != whole.dim() for it in parts):
        return False
    lengths = [value(it).shape[axis] for it in parts]
    unit = 1 if hint(whole.numel()) <= FEW_ELEMENTS else max(_VECTOR_BYTES // whole.dtype.itemsize, 1)
    return len(parts) > 1 and all(isinstance(it, int) and it > 0 and it % unit == 0 for it in lengths)


def _chains(editor: Editor) -> list[_Chain]:
    chains: list[_Chain] = []
    for cat in editor.graph.find_nodes(op="call_function", target=aten.cat.default):
        parts, axis = list(arguments(cat)["tensors"]), arguments(cat)["dim"] % value(cat).dim()
        if not _suits(cat, axis, parts):
            continue
        for chain in chains:
            whole = [*chain.parts, *parts[1:]] if parts[0] is chain.last else parts
            is_extension = axis == chain.axis and whole[: len(chain.parts)] == chain.parts
            may_share = all(map(_only_reads, (*chain.last.users, *cat.users))) and editor.may_join(chain.last, cat)
            if is_extension and may_share:
                chain.parts = whole
                break
        else:
            chain = _Chain(axis, parts)
            chains.append(chain)
        chain.cats[cat] = len(chain.parts)
    return chains


def _room(editor: Editor, chain: _Chain, order: Order, beside: Node) -> Node:
    whole = value(chain.last)
    sizes = [editor.size(length) for length in whole.shape]
    return editor.add(ROOM, beside, sizes, list(order), whole.dtype, chain.last.name)


def _write_in_place(editor: Editor, chain: _Chain) -> None:
    writers = {run: number for number, part in enumerate(chain.parts) if (run := chain.writer(part))}
    orders = {tuple(order_of(value(run)[0])) for run in writers}
    if (
        len(orders) != 1
        or next(iter(orders))[-1] != chain.axis
        or not all(editor.may_join(it, chain.last) for it in writers)
    ):
        return
    (order,) = orders
    # This raises, if anything does, before the graph changes.
    first = min([*writers, *chain.cats])
    with editor.before(first):
        whole = _room(editor, chain, order, first.all_input_nodes[0])

    written = set(writers.values())
    slices = {}
    for node in sorted([*writers, *chain.cats]):
        with editor.before(node):
            if node in writers:
                inputs, _, text = node.args
                start, end = chain.start(writers[node]), chain.start(writers[node] + 1)
                whole = editor.add(RUN_INTO, inputs, whole, text, chain.axis, start, end)
                editor.note_more(node, ["cat"], [chain.last])
                continue
            for number in sorted(set(range(chain.cats[node])) - written):
                whole = editor.add(PUT, whole, chain.parts[number], chain.axis, chain.start(number))
                written.add(number)
            end = chain.start(chain.cats[node])
            slices[node] = whole if node is chain.last else editor.add(aten.slice.Tensor, whole, chain.axis, 0, end)
    for cat, result in slices.items():
        with editor.before(cat):
            editor.replace(cat, result)
        for reader in [it for it in result.users if it.target in (RUN, RUN_INTO) and cat is not chain.last]:
            _read_as_it_lies(reader, result)
    editor.erase(*slices)


def _read_as_it_lies(run: Node, x: Node) -> None:
    """A product takes a slice of channels as fast as a packed tensor."""
    inputs: Any = run.args[0]
    call = Call.parse(str(run.args[2]))
    if call.op in _PRODUCTS:
        sources = dict(zip(call.inputs, inputs, strict=True))
        run.update_arg(2, str(call._replace(aligned=tuple(it for it in call.aligned if sources[it] is not x))))


def rewrite(editor: Editor) -> None:
    if any(map(is_backward, editor.graph.nodes)):
        return
    # Taking one chain changes the parts of those that follow it.
    done: set[Node] = set()
    while chain := next((it for it in _chains(editor) if it.last not in done), None):
        done.add(chain.last)
        with contextlib.suppress(LeftToPyTorch):
            _write_in_place(editor, chain)
