"""Running a native op on PyTorch's memory and stream."""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from .._errors import ArgumentError
from .._native import PackedWeights, Plan
from .._plans import Scalars, plan_for

FLOATS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_TYPES = FLOATS | {torch.int32: "int32", torch.int64: "int64", torch.uint8: "uint8", torch.uint64: "uint64"}
_TUNED_CAPABILITY = (9, 0)
_uses_cuda: Callable[[], bool] = torch.cuda.is_initialized
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def launch(
    op: str,
    tensors: dict[str, Tensor | None],
    *,
    scalars: Scalars = (),
    tunable: bool = False,
    pack: Callable[[Plan], PackedWeights] | None = None,
    **settings: Hashable,
) -> None:
    """Queues an op of `ops.rs` on its inputs and outputs. The first tensor decides where.

    An output must be aligned for its type. For fake tensors this does nothing, so a function that allocates its results
    and launches is its own fake kernel.
    """
    described, addresses, device = [], [], None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if device is None:
            if is_fake(tensor):
                return
            device = tensor.device
        elif tensor.device != device:
            raise ArgumentError(
                f"Expected all tensors to be on the same device, {device}, got {name} on {tensor.device}"
            )
        dtype = _TYPES.get(tensor.dtype)
        if dtype is None:
            raise ArgumentError(f"oxidnn computes in float32, float16 and bfloat16, but {name} is {tensor.dtype}")
        address = tensor.data_ptr()
        if address & 7 and is_misaligned(tensor):
            tensor = tensors[name] = tensor.clone()
            address = tensor.data_ptr()
        addresses.append(address)
        described.append((name, dtype, tensor.shape, tensor.stride(), address & 15))

    place, ordinal = _place(device)
    tune = _ready_to_tune if tunable and torch._C._get_cudnn_benchmark() else None
    if ordinal is None:
        threads, stream = torch.get_num_threads(), 0
    else:
        threads, stream = None, torch._C._cuda_getCurrentRawStream(ordinal)
    plan = plan_for(op, place, threads, tune, tuple(described), **settings)
    scratch = torch.empty(plan.workspace, dtype=torch.uint8, device=device) if plan.workspace else None
    plan.run(addresses, stream, 0 if scratch is None else scratch.data_ptr(), scalars, pack(plan) if pack else None)


def is_fake(tensor: Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def is_misaligned(tensor: Tensor) -> bool:
    """Whether its elements straddle their boundaries, as weights that are mapped from a file may."""
    return tensor.data_ptr() % tensor.element_size() != 0


def is_capturing() -> bool:
    return _uses_cuda() and torch.cuda.is_current_stream_capturing()


def _ready_to_tune() -> bool:
    """Timing needs an idle GPU, and cannot be part of a graph."""
    if is_capturing():
        return False
    if _uses_cuda():
        torch.cuda.synchronize()
    return True


def device_obstacle(device: torch.device) -> str | None:
    """Why oxidnn cannot run there, if it cannot."""
    if device.type == "cuda" and torch.version.hip:
        return "oxidnn does not run on AMD GPUs yet"
    return None if device.type in ("cpu", "cuda", "meta") else f"oxidnn does not run on {device.type}"


def warn_if_untuned(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) != _TUNED_CAPABILITY:
        name = torch.cuda.get_device_name(device)
        warnings.warn(f"oxidnn is tuned for the H100, and may be slower than PyTorch on the {name}", stacklevel=1)


@functools.cache
def _place(device: torch.device) -> tuple[str, int | None]:
    if obstacle := device_obstacle(device):
        raise ArgumentError(obstacle)
    warn_if_untuned(device)
    return str(device), device.index


def is_channels_last(tensor: Tensor) -> bool:
    strides = tensor.stride()
    ordered = 3 < len(strides) < 6 and 0 < strides[1] <= strides[-1] <= strides[3] <= strides[2] <= strides[0]
    # With one channel and one pixel, both formats have the same strides.
    return bool(ordered and strides[1] < strides[2])


def memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    return _FORMATS[rank] if channels_last else torch.contiguous_format


def empty(like: Tensor, shape: Sequence[int], channels_last: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    layout = memory_format(len(shape), channels_last)
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=layout)


def empty_like(like: Tensor) -> Tensor:
    """Packed, in the same memory format."""
    return torch.empty_like(like, memory_format=memory_format(like.dim(), is_channels_last(like)))
