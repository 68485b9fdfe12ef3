"""For the passes that improve calls already in the graph: finding those, and asking the library what they cost."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch.fx import Node

from ..._errors import ArgumentError
from .._script import FEW_ELEMENTS, LeftToPyTorch
from .call import RUN, Call
from .graph import Editor, Like, Request, order_of, value


def _op(run: Node) -> str:
    return Call.parse(str(run.args[2])).op


def producer_of(x: Any, ops: Collection[str]) -> Node | None:
    """The call of one of these ops whose first output is `x`, if there is one."""
    if not isinstance(x, Node) or x.target is not operator.getitem or x.args[1] != 0:
        return None
    (run,) = x.all_input_nodes
    return run if run.target is RUN and _op(run) in ops else None


def rewrite_runs(editor: Editor, ops: Collection[str], rewrite: Callable[[Editor, Node, Request], None]) -> None:
    """A call stays as it is if `rewrite` raises `LeftToPyTorch`."""
    for run in editor.graph.find_nodes(op="call_function", target=RUN):
        if run.users and _op(run) in ops:
            try:
                rewrite(editor, run, Request.of(run))
            except LeftToPyTorch:
                continue


def pass_us(x: Any) -> float:
    """The library's estimate for reading a tensor once, and writing another like it."""
    copy = Like(value(x).shape, value(x).dtype, order_of(value(x)))
    return Request("copy", "tensor_op", {"x": x}, {"y": copy}, {"kind": "transform"}, (), ["x"]).estimate_us()


def takes_less(new: Sequence[Request], old: Sequence[Request], saved_us: Callable[[], float] = float) -> bool:
    """Whether the library takes the new calls, and expects them to beat the old ones and what else they replace.

    On tiny tensors a launch costs more than any kernel does, so there the answer is always yes.
    """
    try:
        for request in new:
            request.check()
        if all(it.numel <= FEW_ELEMENTS for request in new for it in request.operands.values()):
            return True
        return sum(it.estimate_us() for it in new) < sum(it.estimate_us() for it in old) + saved_us()
    except ArgumentError:
        return False
