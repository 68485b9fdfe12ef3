"""Tensors' types, devices and memory formats."""

import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from .._errors import ArgumentError

FLOATS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_TUNED_CAPABILITY = (9, 0)
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_fake(tensor: Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def is_misaligned(tensor: Tensor) -> bool:
    """Whether its elements straddle their boundaries, as weights that are mapped from a file may."""
    return tensor.data_ptr() % tensor.element_size() != 0


def check_devices(tensors: Iterable[Tensor]) -> None:
    names = {str(tensor.device) for tensor in tensors}
    if len(names) > 1:
        raise ArgumentError(f"Expected all tensors to be on the same device, got {' and '.join(sorted(names))}")


def device_obstacle(device: torch.device) -> str | None:
    """Why oxidnn cannot run there, if it cannot."""
    if device.type == "cuda" and torch.version.hip:
        return "oxidnn does not run on AMD GPUs yet"
    return None if device.type in ("cpu", "cuda", "meta") else f"oxidnn does not run on {device.type}"


def warn_if_untuned(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) != _TUNED_CAPABILITY:
        name = torch.cuda.get_device_name(device)
        warnings.warn(f"oxidnn is tuned for the H100, and may be slower than PyTorch on the {name}", stacklevel=1)


def is_channels_last(tensor: Tensor) -> bool:
    strides = tensor.stride()
    ordered = 3 < len(strides) < 6 and 0 < strides[1] <= strides[-1] <= strides[3] <= strides[2] <= strides[0]
    # With one channel and one pixel, both formats have the same strides.
    return bool(ordered and strides[1] < strides[2])


def is_packed(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(
        memory_format=memory_format(tensor.dim(), is_channels_last(tensor))
    )


def memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    return _FORMATS[rank] if channels_last else torch.contiguous_format


def empty(like: Tensor, shape: Sequence[int], channels_last: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    layout = memory_format(len(shape), channels_last)
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=layout)


def empty_like(like: Tensor) -> Tensor:
    """Packed, in the same memory format."""
    return torch.empty_like(like, memory_format=memory_format(like.dim(), is_channels_last(like)))


def in_format(tensor: Tensor, channels_last: bool) -> Tensor:
    """Packed in that memory format. It is copied only if it is not."""
    return tensor.contiguous(memory_format=memory_format(tensor.dim(), channels_last))
