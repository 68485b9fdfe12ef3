"""What became of each op of the graphs that have been compiled."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn


class Note(NamedTuple):
    op: str
    is_backward: bool
    # Dynamo's names of the modules that the op, and then what was fused into it, came from.
    layers: list[str]
    fused: list[str]
    # Why Inductor has it, if it does.
    reason: str | None


class CompiledGraph(NamedTuple):
    notes: list[Note]
    # Dynamo's name for each module that has a part in it.
    names: WeakKeyDictionary[nn.Module, str]


GRAPHS: list[CompiledGraph] = []
