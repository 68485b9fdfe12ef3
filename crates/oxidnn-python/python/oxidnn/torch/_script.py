"""Several jobs, planned once and then run on bare addresses.

What only they see lies in arenas and never becomes a tensor, since making one costs the host as much as a launch.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._native import Plan
from .._request import Scalars
from ._launch import Job, raw_stream

# Whole lines of a GPU's cache.
_ALIGNMENT = 256


class _Step(NamedTuple):
    plan: Plan
    tensors: list[Tensor]
    scalars: Scalars


class Rehearsal:
    """Plans jobs without running them. Their tensors only stand for those of later runs."""

    def __init__(self) -> None:
        self.steps: list[_Step] = []

    def __call__(self, function: Callable[..., Job], *arguments: Any) -> Any:
        job = function(*arguments)
        plan, tensors = job.plan()
        if without(tensors, [*arguments, *([job.results] if isinstance(job.results, Tensor) else job.results)]):
            raise ArgumentError(f"{job.op} would have to copy an argument")
        self.steps.append(_Step(plan, tensors, job.scalars))
        return job.results

    def tensors(self) -> list[Tensor]:
        return [tensor for step in self.steps for tensor in step.tensors]


def without(tensors: Iterable[Tensor], others: Iterable[object]) -> list[Tensor]:
    """Each of the tensors that is not among the others, once."""
    known = set(map(id, others))
    return list({id(tensor): tensor for tensor in tensors if id(tensor) not in known}.values())


def _arena(sizes: Iterable[int]) -> tuple[list[int], int]:
    """Each part's offset, and the size of the whole."""
    offsets, end = [], 0
    for size in sizes:
        offsets.append(end)
        end += -(-size // _ALIGNMENT) * _ALIGNMENT
    return offsets, end


class Script:
    """A rehearsal's jobs.

    Each run is told where the `given` tensors and an arena of the `kept` ones lie, and returns new `results`.
    """

    def __init__(self, rehearsal: Rehearsal, given: list[Tensor], kept: list[Tensor], results: list[Tensor]) -> None:
        passing = without(rehearsal.tensors(), [*given, *kept, *results])
        workspace = max((step.plan.workspace for step in rehearsal.steps), default=0)
        self.device = given[0].device
        self.results = [(result.shape, result.stride(), result.dtype) for result in results]
        self.kept_offsets, self.kept_bytes = _arena(tensor.nbytes for tensor in kept)
        (_, *self.passing_offsets), self.scratch_bytes = _arena([workspace, *(tensor.nbytes for tensor in passing)])
        places = {id(tensor): place for place, tensor in enumerate([*given, *kept, *passing, *results])}
        self.steps = [
            (plan.run, operator.itemgetter(*[places[id(tensor)] for tensor in tensors]), scalars)
            for plan, tensors, scalars in rehearsal.steps
        ]

    def allocate(self, size: int) -> Tensor:
        return torch.empty_strided((size,), (1,), dtype=torch.uint8, device=self.device)

    def run(self, given: Sequence[int], kept: Tensor) -> list[Tensor]:
        device, scratch = self.device, self.allocate(self.scratch_bytes)
        results = [torch.empty_strided(shape, at, dtype=dtype, device=device) for shape, at, dtype in self.results]
        workspace, stream = scratch.data_ptr(), raw_stream(device)
        addresses = [
            *given,
            *map(kept.data_ptr().__add__, self.kept_offsets),
            *map(workspace.__add__, self.passing_offsets),
            *map(Tensor.data_ptr, results),
        ]
        for run, pick, scalars in self.steps:
            run(pick(addresses), stream, workspace, scalars)
        return results
