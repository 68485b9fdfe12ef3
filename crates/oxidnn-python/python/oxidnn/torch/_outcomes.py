"""What became of calls. The native module counts outcomes by their numbers."""

import inspect
import threading
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from . import _private


class Outcome(NamedTuple):
    op: str
    # Why PyTorch ran it, if it did.
    reason: str | None


_LOCK = threading.Lock()
_NUMBERS: dict[Outcome, int] = {}
OUTCOMES: list[Outcome] = []
# The outcomes of the calls that each module has made itself.
OF_LAYERS: WeakKeyDictionary[nn.Module, set[int]] = WeakKeyDictionary()


def outcome_number(op: str, reason: str | None = None) -> int:
    outcome = Outcome(op, reason)
    with _LOCK:
        if outcome not in _NUMBERS:
            _NUMBERS[outcome] = len(OUTCOMES)
            OUTCOMES.append(outcome)
        return _NUMBERS[outcome]


def attribute_to_layer(number: int) -> None:
    """Notes an outcome for the innermost module that is being called. That spares every layer a pair of hooks."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _private.MODULE_CALL:
        frame = frame.f_back
    if frame is not None:
        OF_LAYERS.setdefault(frame.f_locals["self"], set()).add(number)
