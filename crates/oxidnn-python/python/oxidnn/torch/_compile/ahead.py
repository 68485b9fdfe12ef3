"""Planning a graph's calls on several threads while Inductor compiles the rest.

A GPU's plan compiles its kernels. Left to the first run, they would be compiled one after another.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from .. import _settings
from .._operand import Operand
from .call import RUN, RUN_INTO, Call
from .graph import Estimate, Like, operand, order_of, value

_MOST_THREADS = 16


def _outputs(node: fx.Node) -> list[torch.Tensor]:
    if node.target is RUN:
        return list(value(node))
    place: Any = node.args[3:]
    axis, start, end = place
    return [value(node).narrow(axis, start, end - start)]


def _operands(node: fx.Node, call: Call) -> tuple[Operand, ...]:
    """As they are likely to be. If Inductor lays one out otherwise, the first run plans for that."""
    outputs = _outputs(node)
    inputs = fx.node.map_arg(node.args[0], value)
    assert isinstance(inputs, list | tuple)
    given = (
        Like(x.shape, x.dtype, order_of(outputs[0])).operand if name in call.aligned else operand(x)
        for name, x in zip(call.inputs, inputs, strict=True)
    )
    return (*given, *map(operand, outputs))


@contextmanager
def planning(graph: fx.Graph) -> Iterator[None]:
    """It waits for the plans at the end of its block. A failure is left for the run to meet and report."""
    seen = set()
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        # Tuning needs a quiet device.
        for node in () if _settings.is_benchmarking() else graph.nodes:
            if node.target not in (RUN, RUN_INTO) or not _gains(_outputs(node)[0].device):
                continue
            text = str(node.args[2])
            call = Call.parse(text)
            operands = _operands(node, call)
            if (text, operands) not in seen:
                seen.add((text, operands))
                pool.submit(call.describe, Estimate(_outputs(node)), *operands)
        yield


def _gains(device: torch.device) -> bool:
    return device.type == "cuda"
