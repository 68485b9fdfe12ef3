"""Compiling a GPU's kernels on other threads, while PyTorch runs the calls that need them.

An eager model meets its layers one at a time. With an empty cache, waiting for each would add up to half a minute.
"""

import functools
import itertools
import os
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from .. import _native
from . import _settings

# A process waits for this many plans, so that a single layer is oxidnn's from its first call.
_PLANS_WAITED_FOR = 2
_MOST_THREADS = 16

_is_allowed = True
_cold_plans = itertools.count()


def compile_in_background(allow: bool = True) -> None:
    """Lets PyTorch run a large call for as long as oxidnn's kernel for it is being compiled. It is on at first.

    Otherwise the call waits, as it always does under `torch.use_deterministic_algorithms` or `cudnn.deterministic`.
    """
    global _is_allowed
    _is_allowed = bool(allow)


def is_allowed(device: torch.device) -> bool:
    """A graph would keep PyTorch's kernel for good, and tuning needs the kernels at once."""
    must_wait = _settings.is_deterministic() or _settings.is_benchmarking() or _settings.is_capturing(device)
    return _is_allowed and not must_wait


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(min(os.cpu_count() or 1, _MOST_THREADS) - 1, 1), "oxidnn")


def start(kernels: _native.MissingKernels) -> Future[None] | None:
    """It returns `None` if the caller should rather wait."""
    return None if next(_cold_plans) < _PLANS_WAITED_FOR else _threads().submit(kernels.compile)


def is_at_work(device: torch.device, jobs: list[Future[None]]) -> bool:
    return not all(it.done() for it in jobs) and is_allowed(device)
