"""Ops that depend only on the channel, such as a norm in inference, as one scale and one bias."""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.fx import Node

from .._script import FLOATS
from .graph import Editor, Like, is_number, is_same, value
from .inductor import aten

# Zeros, infinities and numbers near them would not survive being folded with others.
_SMALLEST_NUMBER = 1e-10
ARITHMETIC = {
    getattr(getattr(aten, name), overload): name
    for name in ("add", "sub", "mul", "div")
    for overload in ("Tensor", "Scalar")
}

# Each as an op that commutes, and what must first be done to its second operand.
_COMMUTING = {
    "add": ("add", None),
    "sub": ("add", aten.neg.default),
    "mul": ("mul", None),
    "div": ("mul", aten.reciprocal.default),
}


class Term(Protocol):
    """One op of `ARITHMETIC` by its name, and its second operand: a number or a node."""

    @property
    def kind(self) -> str: ...
    @property
    def operand(self) -> Any: ...


class Coefficient(NamedTuple):
    # "scale" or "bias".
    name: str
    like: Like
    # It adds the vector to the graph.
    make: Callable[[Editor], Node]
    is_frozen: bool


def padded(shape: Sequence[Any], rank: int) -> list[Any]:
    return [*[1] * (rank - len(shape)), *shape]


def is_float_beside(operand: Any, full: Tensor) -> bool:
    x = value(operand)
    return isinstance(x, Tensor) and x.dtype in FLOATS and x.device == full.device


def is_by_channel(operand: Any, full: Tensor, channel_axis: int) -> bool:
    """Whether it is a number that can be folded, or a vector along that axis of `full`."""
    if is_number(operand):
        return bool(_SMALLEST_NUMBER < abs(operand) < 1 / _SMALLEST_NUMBER)
    if not is_float_beside(operand, full):
        return False
    shape = padded(value(operand).shape, full.dim())
    return all(axis == channel_axis or is_same(length, 1) for axis, length in enumerate(shape))


def fold_numbers(start: float, terms: Sequence[Term]) -> float:
    for term in terms:
        start = getattr(operator, "truediv" if term.kind == "div" else term.kind)(start, term.operand)
    return start


def scaling(terms: Sequence[Term]) -> list[Term]:
    return [it for it in terms if it.kind in ("mul", "div")]


class Channels(NamedTuple):
    length: Any
    device: torch.device

    def as_given(self, editor: Editor, terms: Sequence[Term]) -> list[Coefficient] | None:
        """The terms' own vectors, if they are so few that no kernel need prepare them."""
        are_vectors = all(it.kind in ("add", "mul") and isinstance(it.operand, Node) for it in terms)
        if not are_vectors or len(terms) > (1 if _are_frozen(editor, terms) else 2):
            return None
        return [
            Coefficient(
                "bias" if it.kind == "add" else "scale",
                Like([self.length], value(it.operand).dtype),
                partial(self._vector, operand=it.operand),
                _are_frozen(editor, [it]),
            )
            for it in terms
        ]

    def folded(self, editor: Editor, terms: Sequence[Term]) -> list[Coefficient]:
        """A scale and then a bias, each if it is needed. Freezing works them out once."""
        like = Like([self.length], torch.float32)
        shifting = list(itertools.dropwhile(lambda it: it.kind in ("mul", "div"), terms))
        return [
            Coefficient(name, like, partial(self._applied, start=start, terms=its), _are_frozen(editor, its))
            for name, start, its in (("scale", 1.0, scaling(terms)), ("bias", 0.0, shifting))
            if its
        ]

    def _vector(self, editor: Editor, operand: Node) -> Node:
        vector = editor.reshaped(operand, [value(operand).numel()])
        if is_same(value(vector).shape, [self.length]):
            return vector
        return editor.add(aten.expand.default, vector, [editor.size(self.length)])

    def _applied(self, editor: Editor, start: float, terms: Sequence[Term]) -> Node:
        """What the terms make of a constant."""
        numbers = list(itertools.takewhile(lambda it: is_number(it.operand), terms))
        result: Any = fold_numbers(start, numbers)
        if len(numbers) == len(terms):
            shape = [editor.size(self.length)]
            return editor.add(aten.full.default, shape, result, dtype=torch.float32, device=self.device)
        for term in terms[len(numbers) :]:
            kind, operand = term.kind, term.operand
            if isinstance(operand, Node):
                operand = editor.cast(self._vector(editor, operand), torch.float32)
            if is_number(result):
                # A number cannot come first, and freezing would not fold a tensor that is filled with it.
                kind, inverse = _COMMUTING[kind]
                result, operand = editor.add(inverse, operand) if inverse else operand, result
            result = editor.add(getattr(aten, kind).Tensor, result, operand)
        applied: Node = result
        return applied


def _are_frozen(editor: Editor, terms: Sequence[Term]) -> bool:
    return all(is_number(it.operand) or it.operand in editor.frozen for it in terms)
