"""Running a native op on PyTorch's memory and stream."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._native import Plan
from .._plans import CACHE, plan_for
from .._request import Scalars
from ._tensors import FLOATS, check_devices, device_obstacle, is_misaligned, warn_if_untuned

_TYPES = FLOATS | {torch.int32: "int32", torch.int64: "int64", torch.uint8: "uint8", torch.uint64: "uint64"}
_TUNED_OPS = ("conv.", "bias_gradient", "batch_norm.")
_CONV_BACKEND: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
_uses_cuda: Callable[[], bool] = torch.cuda.is_initialized
_winograd_allowed = False


class Job(NamedTuple):
    """A registered op on its inputs and outputs, of which the first decides the device, and what to return after."""

    results: Any
    op: str
    tensors: dict[str, Tensor | None]
    settings: dict[str, Any]
    scalars: Scalars = ()

    def run(self) -> tuple[Plan, list[Tensor]]:
        """Queues it, and returns what `plan` does."""
        plan, taken = self.plan()
        _queue(plan, taken[0].device, [tensor.data_ptr() for tensor in taken], self.scalars)
        return plan, taken

    def plan(self) -> tuple[Plan, list[Tensor]]:
        """Its plan, and the tensors that this takes. An output must be aligned for its type."""
        present = {name: tensor for name, tensor in self.tensors.items() if tensor is not None}
        first, described = next(iter(present.values())), []
        check_devices(present.values())
        for name, tensor in present.items():
            if tensor.dtype not in _TYPES:
                raise ArgumentError(f"oxidnn computes in float32, float16 and bfloat16, but {name} is {tensor.dtype}")
            tensor = present[name] = tensor.clone() if is_misaligned(tensor) else tensor
            described.append((name, _TYPES[tensor.dtype], tensor.shape, tensor.stride(), tensor.data_ptr() & 15))

        benchmark, threads, tf32, winograd = switches(first)
        tune = _ready_to_tune if benchmark and self.op.startswith(_TUNED_OPS) else None
        numerics = {"allow_tf32": tf32, "allow_winograd": winograd} if self.op.startswith("conv.") else {}
        settings = self.settings | numerics
        plan = plan_for(self.op, _name(first.device), threads, tune, tuple(described), **settings)
        return plan, list(present.values())


class _Recipe(NamedTuple):
    plan: Plan
    scalars: Scalars
    device: torch.device
    # The shape, the strides and the type of each result.
    results: list[tuple[torch.Size, tuple[int, ...], torch.dtype] | None]
    is_single: bool
    # Where each of the plan's tensors is, among the tensor arguments and then the results.
    places: list[int]


class Kernel:
    """Runs a function that allocates its results and returns a `Job`, or that does all its work itself.

    If the job takes only the function's arguments and results, later calls like it skip the function.
    """

    def __init__(self, function: Callable[..., Any], tensors: int) -> None:
        self.function, self.tensors = function, tensors

    def __call__(self, *arguments: Any) -> Any:
        traits: list[Hashable] = [self, arguments[self.tensors :], switches(arguments[0])]
        addresses = []
        for tensor in arguments[: self.tensors]:
            address = 0 if tensor is None else tensor.data_ptr()
            addresses.append(address)
            traits.append(
                None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address & 15)
            )
        key = tuple(traits)
        recipe: _Recipe | None = CACHE.get(key)
        if recipe is None:
            return self._run_and_learn(key, arguments)

        plan, scalars, device, wanted, is_single, places = recipe
        results = [like and torch.empty_strided(like[0], like[1], dtype=like[2], device=device) for like in wanted]
        addresses += [0 if result is None else result.data_ptr() for result in results]
        _queue(plan, device, [addresses[place] for place in places], scalars)
        return results[0] if is_single else tuple(results)

    def _run_and_learn(self, key: Hashable, arguments: tuple[Any, ...]) -> Any:
        job = self.function(*arguments)
        if not isinstance(job, Job):
            return job
        plan, taken = job.run()
        is_single = isinstance(job.results, Tensor)
        results = [job.results] if is_single else job.results
        known = [id(tensor) for tensor in (*arguments[: self.tensors], *results)]
        if all(known.count(id(tensor)) == 1 for tensor in taken):
            wanted = [None if result is None else (result.shape, result.stride(), result.dtype) for result in results]
            places = [known.index(id(tensor)) for tensor in taken]
            CACHE.insert(key, _Recipe(plan, job.scalars, taken[0].device, wanted, is_single, places), plan.host_bytes)
        return job.results


def allow_winograd(allow: bool = True) -> None:
    """Lets 3x3 convolutions on the CPU use Winograd's method, in the whole process. It is off at first.

    The method is two to three times as fast, but zeros do not come out exact and a NaN spreads to the outputs around
    it.
    """
    global _winograd_allowed
    _winograd_allowed = bool(allow)


def switches(first: Tensor) -> tuple[bool, int | None, bool, bool]:
    """The global settings that choose a plan: benchmark mode, the CPU's threads, TF32, and Winograd's method."""
    if first.is_cuda:
        tf32 = first.dtype is torch.float32 and _CONV_BACKEND.fp32_precision == "tf32"
        return torch._C._get_cudnn_benchmark(), None, tf32, False
    return torch._C._get_cudnn_benchmark(), torch.get_num_threads(), False, _winograd_allowed


def _queue(plan: Plan, device: torch.device, addresses: list[int], scalars: Scalars) -> None:
    size = plan.workspace
    scratch = torch.empty_strided((size,), (1,), dtype=torch.uint8, device=device) if size else None
    plan.run(addresses, raw_stream(device), 0 if scratch is None else scratch.data_ptr(), scalars)


def raw_stream(device: torch.device) -> int:
    ordinal = device.index
    return 0 if ordinal is None else torch._C._cuda_getCurrentRawStream(ordinal)


def is_capturing() -> bool:
    return _uses_cuda() and torch.cuda.is_current_stream_capturing()


def _ready_to_tune() -> bool:
    """Timing needs an idle GPU, and cannot be part of a graph."""
    if is_capturing():
        return False
    if _uses_cuda():
        torch.cuda.synchronize()
    return True


@functools.cache
def _name(device: torch.device) -> str:
    if obstacle := device_obstacle(device):
        raise ArgumentError(obstacle)
    warn_if_untuned(device)
    return str(device)
