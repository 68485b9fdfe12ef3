"""Writing the recipe that the native module replays for every call with the same shapes, types and settings."""

import enum
import functools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from .. import _native
from .._errors import ArgumentError
from .._plans import missing_kernels, plan_for
from .._request import Scalars
from . import _background, _private, _settings
from ._operand import Operand, Order, packed_strides, row_major

T = TypeVar("T")
Results = Operand | tuple[Operand | None, ...]

FLOATS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
FP8 = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_TYPES = (
    FLOATS
    | FP8
    | {torch.int8: "int8", torch.int32: "int32", torch.int64: "int64", torch.uint8: "uint8", torch.uint64: "uint64"}
)
_TUNED_OPS = ("conv.", "linear.", "gemm", "bias_gradient", "batch_norm.")
# A call on smaller tensors takes less time than handing it back would add.
FEW_ELEMENTS = 1 << 15
# Recurrent kernels whose blocks must all run at once leave this many multiprocessors to NCCL's.
_COLLECTIVE_SMS = 32
# Whole lines of a GPU's cache.
_SCRATCH_ALIGNMENT = 256


class Policy(enum.IntEnum):
    """What becomes of a call that oxidnn cannot run, or would run slower. This mirrors `scope.rs`."""

    DECLINE = 0
    INSIST = 1
    RAISE = 2


class LeftToPyTorch(Exception):  # noqa: N818 (it is no error)
    """oxidnn could take the call, but has nothing to gain."""


def refuse(reason: str) -> NoReturn:
    raise ArgumentError(reason)


class Script:
    """Collects the allocations and the steps of one call. It plans them, but neither allocates nor runs anything."""

    def __init__(self, policy: Policy, arguments: Sequence[Any]) -> None:
        self.device: torch.device = arguments[0].device
        self.is_on_gpu = self.device.type == "cuda"
        # The GPU would wait for the host, so allocating a workspace and launching more kernels would not pay.
        self.is_host_bound = False
        # PyTorch has a kernel to run meanwhile.
        self.may_compile_in_background = False
        self._policy = policy
        self._arguments = arguments
        # The scratch memory has the first slot after the arguments, and the results follow it.
        self._scratch_slot = len(arguments)
        self._scratch_bytes = 0
        self._results: list[Operand] = []
        self._steps: list[tuple[_native.Plan, list[Operand], Scalars]] = []
        self._compiling: list[Future[None]] = []
        self.guards: list[tuple[Callable[[], object], object]] = []

    def operands(self, types: Collection[torch.dtype]) -> list[Any]:
        """The arguments, with an operand for each tensor. The first must have one of these types."""
        first = self._arguments[0].dtype
        if first not in types:
            *others, last = (str(it).removeprefix("torch.") for it in types)
            refuse(f"oxidnn computes in {' and '.join(filter(None, [', '.join(others), last]))}, got {first}")
        return [self._operand(*it) if isinstance(it[1], Tensor) else it[1] for it in enumerate(self._arguments)]

    def _operand(self, slot: int, tensor: Tensor) -> Operand:
        if tensor.device != self.device:
            refuse(f"all tensors must be on the same device, got {self.device} and {tensor.device}")
        if tensor.layout is not torch.strided:
            refuse(f"oxidnn takes dense tensors, got {tensor.layout}")
        if tensor.dtype not in _TYPES:
            refuse(f"oxidnn takes no tensor of {tensor.dtype}")
        if slot == 0 and tensor.numel() == 0:
            raise LeftToPyTorch("the input is empty")
        return Operand(slot, tuple(tensor.shape), tensor.stride(), tensor.dtype, 0, tensor.data_ptr() % 16, tensor)

    def setting(self, read: Callable[[], T]) -> T:
        """A global setting. The recipe is written anew when it has changed."""
        value = read()
        if (read, value) not in self.guards:
            self.guards.append((read, value))
        return value

    @property
    def is_on_hopper(self) -> bool:
        return self.is_on_gpu and not torch.version.hip and torch.cuda.get_device_capability(self.device) == (9, 0)

    def leave_if(self, is_slower: bool, reason: str) -> None:
        """Declines a call that PyTorch runs faster, unless the user has asked for oxidnn by name."""
        if is_slower and self._may_leave:
            raise LeftToPyTorch(reason)

    @property
    def _may_leave(self) -> bool:
        is_large = any(isinstance(it, Tensor) and it.numel() > FEW_ELEMENTS for it in self._arguments)
        return is_large and self._policy is Policy.DECLINE

    def result(self, shape: Sequence[int], dtype: torch.dtype, order: Order | None = None) -> Operand:
        """A new packed tensor that the call may return. It is row-major by default."""
        strides = packed_strides(shape, order or row_major(len(shape)))
        self._results.append(Operand(self._scratch_slot + 1 + len(self._results), tuple(shape), strides, dtype))
        return self._results[-1]

    def temporary(self, shape: Sequence[int], dtype: torch.dtype, order: Order | None = None) -> Operand:
        """The same in scratch memory, which costs the host no allocation of its own."""
        strides = packed_strides(shape, order or row_major(len(shape)))
        offset = self._reserve(math.prod(shape) * dtype.itemsize)
        return Operand(self._scratch_slot, tuple(shape), strides, dtype, offset)

    def result_if(
        self, is_wanted: bool, shape: Sequence[int], dtype: torch.dtype, order: Order | None = None
    ) -> Operand:
        """For a tensor that a kernel writes in any case. The call returns `None` for it unless it is wanted."""
        return (self.result if is_wanted else self.temporary)(shape, dtype, order)

    def _reserve(self, size: int) -> int:
        offset = self._scratch_bytes
        self._scratch_bytes += -(-size // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return offset

    def run(self, op: str, tensors: dict[str, Operand | None], scalars: Scalars = (), /, **settings: Hashable) -> None:
        """Adds a step. `op` and `settings` are as in `request`."""
        present = {name: self._aligned(operand) for name, operand in tensors.items() if operand is not None}
        described = tuple(
            (name, _TYPES[it.dtype], it.shape, it.strides, it.misalignment) for name, it in present.items()
        )
        threads = None if self.is_on_gpu else _settings.lent_threads(self.setting(torch.get_num_threads))
        tune = _settings.tuner(self.device) if op.startswith(_TUNED_OPS) and _settings.is_benchmarking() else None
        device = _settings.device_name(self.device)
        if self.may_compile_in_background and self._may_leave and _background.is_allowed(self.device):
            missing = missing_kernels(op, device, described, self.is_host_bound, **settings)
            if job := missing and _background.start(missing):
                self._compiling.append(job)
                return
        leaves_room = self.is_on_gpu and op.startswith("rnn.") and self.setting(_settings.has_process_group)
        reserved_sms = _COLLECTIVE_SMS if leaves_room else 0
        plan = plan_for(op, device, threads, tune, described, self.is_host_bound, reserved_sms, **settings)
        self._steps.append((plan, list(present.values()), scalars))

    def _aligned(self, x: Operand) -> Operand:
        """A copy if its elements straddle their boundaries, as weights that are mapped from a file may."""
        if _is_aligned(x):
            return x
        span = 1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.strides, strict=True))
        copy = self.temporary((span * x.dtype.itemsize,), torch.uint8)
        self.copy(replace(copy, slot=x.slot, offset=x.offset, misalignment=x.misalignment), copy)
        return replace(copy, shape=x.shape, strides=x.strides, dtype=x.dtype)

    def copy(self, source: Operand, target: Operand) -> Operand:
        if not _is_aligned(target):
            refuse("a tensor that is updated must be aligned for its type")
        self.run("tensor_op", {"x": source, "y": target}, kind="transform")
        return target

    def packed(self, x: Operand, order: Order | None = None, dtype: torch.dtype | None = None) -> Operand:
        """`x` packed in this order of axes and in this type. It is copied only if it is not."""
        order = order or row_major(x.rank)
        if x.is_packed(order) and dtype in (None, x.dtype) and _is_aligned(x):
            return replace(x, strides=packed_strides(x.shape, order))
        return self.copy(x, self.temporary(x.shape, dtype or x.dtype, order))

    def filled(self, shape: Sequence[int], dtype: torch.dtype, value: float) -> Operand:
        constant = self.temporary(shape, dtype)
        self.run("tensor_op", {"c": constant}, (("value", value),), kind="set")
        return constant

    def recipe(self, outcome: int, results: Results) -> _native.Recipe:
        if self._compiling:
            self.guards.append((functools.partial(_background.is_at_work, self.device, self._compiling), True))
            raise LeftToPyTorch("its kernels were still being compiled")

        def number(result: Operand | None) -> int | None:
            return result.slot - self._scratch_slot - 1 if result and result.slot > self._scratch_slot else None

        workspace = self._reserve(max((plan.workspace for plan, _, _ in self._steps), default=0))
        scratch = Operand(self._scratch_slot, (self._scratch_bytes,), (1,), torch.uint8)
        work = SimpleNamespace(
            scratch=self._allocation(scratch) if self._scratch_bytes else None,
            workspace=workspace,
            results=[self._allocation(result) for result in self._results],
            steps=[(plan, [(it.slot, it.offset) for it in tensors], scalars) for plan, tensors, scalars in self._steps],
            returned=number(results) if isinstance(results, Operand) else [number(result) for result in results],
        )
        return _native.Recipe(outcome, self.guards, work)

    def _allocation(self, x: Operand) -> tuple[Callable[..., Tensor], tuple[Any, ...], int]:
        size = x.numel * x.dtype.itemsize
        if self.is_on_gpu and self.setting(_private.current_gpu) != self.device.index:
            return functools.partial(torch.empty_strided, dtype=x.dtype, device=self.device), (x.shape, x.strides), size
        make = _private.empty_on_current_gpu if self.is_on_gpu else _private.empty_on_cpu
        return make, (x.shape, x.strides, x.dtype), size


def _is_aligned(x: Operand) -> bool:
    return x.misalignment % x.dtype.itemsize == 0
