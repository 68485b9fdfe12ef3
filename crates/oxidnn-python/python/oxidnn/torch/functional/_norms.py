"""Normalisation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._errors import ArgumentError
from .._batch_norm import normalise
from .._norm import norm
from .._op import check_tensors, full_precision_on
from .._tensors import in_format, is_channels_last

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.batch_norm`."""
    check_tensors((input,), (running_mean, running_var, weight, bias))
    return normalise(input, running_mean, running_var, weight, bias, training, momentum, eps)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.instance_norm`."""
    check_tensors((input,), (running_mean, running_var, weight, bias))
    if not use_input_stats:
        return normalise(input, running_mean, running_var, weight, bias, False, momentum, eps)
    if math.prod(input.shape[2:]) == 1:
        raise ArgumentError(f"Expected more than 1 spatial element when training, got input size {list(input.shape)}")
    batch, channels = input.shape[:2]
    if (running_mean is None and running_var is None) or batch == 0:
        return _norm(input, weight, bias, "group", channels, eps)

    # A batch norm that takes every sample's channels for its own.
    means, variances, weight, bias = (
        None if tensor is None else tensor.repeat(batch) for tensor in (running_mean, running_var, weight, bias)
    )
    merged = input.reshape(1, batch * channels, *input.shape[2:])
    y = normalise(merged, means, variances, weight, bias, True, momentum, eps)
    for running, updated in ((running_mean, means), (running_var, variances)):
        if running is not None and updated is not None:
            running.copy_(updated.view(batch, channels).mean(0))
    return in_format(y.view(input.shape), is_channels_last(input))


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm`."""
    check_tensors((input,), (weight, bias))
    input, weight, bias = full_precision_on("cuda", input, weight, bias)
    return _norm(input, weight, bias, "layer", _first_axis(input, normalized_shape), eps)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`torch.nn.functional.rms_norm`."""
    check_tensors((input,), (weight,))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _norm(input, weight, None, "rms", _first_axis(input, normalized_shape), eps)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`torch.nn.functional.group_norm`."""
    check_tensors((input,), (weight, bias))
    if input.dim() < 2 or num_groups < 1:
        got = f"{num_groups} for an input of size {list(input.shape)}"
        raise ArgumentError(f"num_groups must divide the input's channels, got {got}")
    input, weight, bias = full_precision_on("cuda", input, weight, bias)
    return _norm(input, weight, bias, "group", num_groups, eps)


def _norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, kind: str, extent: int, eps: float) -> Tensor:
    y: Tensor = norm(x, weight, bias, kind, extent, eps)[0]
    return y


def _first_axis(input: Tensor, normalized_shape: Sequence[int]) -> int:
    first = input.dim() - len(normalized_shape)
    if not 0 <= first < input.dim() or input.shape[first:] != tuple(normalized_shape):
        got = f"{list(normalized_shape)} for an input of size {list(input.shape)}"
        raise ArgumentError(f"normalized_shape must be the input's last lengths, at least one, got {got}")
    return first
