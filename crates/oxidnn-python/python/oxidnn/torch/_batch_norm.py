"""Batch norm, with a residual and an activation if wanted."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._request import activation_settings
from ._launch import Job, Kernel
from ._op import autograd_function, is_observed, needs_gradient, op
from ._tensors import empty_like, in_format, is_channels_last, is_misaligned

_INPUTS = "Tensor x, Tensor scale, Tensor bias, Tensor? residual"
_SETTINGS = "float eps, str? activation, float alpha"


def _train(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    momentum: float,
    *settings: Any,
    in_place: bool = False,
) -> Job:
    y, saved_mean = empty_like(x), torch.empty_like(scale, dtype=torch.float32)
    saved_inv_std = torch.empty_like(saved_mean)
    next_mean, next_variance = (None, None) if in_place or mean is None else map(torch.empty_like, (mean, mean))
    tensors = {
        "x": x,
        "scale": scale,
        "bias": bias,
        "residual": residual,
        "y": y,
        "saved_mean": saved_mean,
        "saved_inv_std": saved_inv_std,
        "running_mean": mean,
        "running_variance": variance,
        "next_running_mean": next_mean,
        "next_running_variance": next_variance,
    }
    results, scalars = (y, saved_mean, saved_inv_std, next_mean, next_variance), (("momentum", momentum),)
    return Job(results, "batch_norm.training", tensors, _named(*settings), () if mean is None else scalars)


def _named(eps: float | None, activation: str | None, alpha: float) -> dict[str, Any]:
    return activation_settings(activation, alpha, defaults=() if eps is None else (("epsilon", eps),))


@op(
    f"({_INPUTS}, Tensor? mean, Tensor? variance, float momentum, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)"
)
def _batch_norm_training(*arguments: Any) -> Job:
    """Returns the new running statistics, since an op with a gradient may not change its inputs."""
    return _train(*arguments)


@op(f"({_INPUTS}, Tensor mean, Tensor variance, {_SETTINGS}) -> Tensor")
def _batch_norm_inference(
    x: Tensor, scale: Tensor, bias: Tensor, residual: Tensor | None, mean: Tensor, variance: Tensor, *settings: Any
) -> Job:
    y, inputs = empty_like(x), {"x": x, "scale": scale, "bias": bias, "residual": residual}
    tensors = inputs | {"running_mean": mean, "running_variance": variance, "y": y}
    return Job(y, "batch_norm.inference", tensors, _named(*settings))


@op(
    f"(Tensor dy, {_INPUTS}, Tensor mean, Tensor spread, bool training, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor, Tensor?)",
    differentiable=False,
)
def batch_norm_backward(
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    mean: Tensor,
    spread: Tensor,
    training: bool,
    *settings: Any,
) -> Job:
    dx, dscale, dbias = empty_like(x), torch.empty_like(scale), torch.empty_like(scale)
    dresidual = None if residual is None else torch.empty_like(dx)
    # A copy is quicker than walking two layouts at once.
    tensors = {"x": x, "dy": in_format(dy, is_channels_last(x)), "scale": scale, "bias": bias, "residual": residual}
    tensors |= {"dx": dx, "dscale": dscale, "dbias": dbias, "dresidual": dresidual}
    if training:
        name, statistics = "batch_norm.backward", {"saved_mean": mean, "saved_inv_std": spread}
        # The saved deviation includes epsilon.
        settings = (None, *settings[1:])
    else:
        name, statistics = "batch_norm.inference_backward", {"running_mean": mean, "running_variance": spread}
    return Job((dx, dscale, dbias, dresidual), name, tensors | statistics, _named(*settings))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, scale, bias, residual, *statistics = inputs[:6]
    ctx.training, ctx.settings, ctx.adds = not isinstance(output, Tensor), inputs[-3:], residual is not None
    if ctx.training:
        statistics = output[1:3]
        ctx.mark_non_differentiable(*[tensor for tensor in output[1:] if tensor is not None])
        ctx.set_materialize_grads(False)
    # Without an activation, the residual's gradient is dy itself.
    ctx.save_for_backward(x, scale, bias, residual if inputs[-2] else None, *statistics)


def _gradients(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return ()
    *gradients, dresidual = batch_norm_backward(dy, *ctx.saved_tensors, ctx.training, *ctx.settings)
    return *gradients, dy if dresidual is None and ctx.adds else dresidual


_batch_norm_training.differentiate(_save, _gradients)
_batch_norm_inference.differentiate(_save, _gradients)
train_in_place = Kernel(functools.partial(_train, in_place=True), _batch_norm_training.tensors)
_train_in_place_with_gradient = autograd_function("batch_norm", train_in_place, _save, _batch_norm_training.backward)


def normalise(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    scale: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    residual: Tensor | None = None,
    activation: str | None = None,
    alpha: float = 0.0,
) -> Tensor:
    """`activation(batch_norm(x) + residual)`, where the residual has the shape and the type of `x`."""
    shape = x.shape
    if len(shape) < 2:
        raise ArgumentError(f"the input must have a batch and channels, got one of size {list(shape)}")
    if len(shape) > 5:
        flat = None if residual is None else residual.flatten(4)
        merged = normalise(x.flatten(4), mean, variance, scale, bias, training, momentum, eps, flat, activation, alpha)
        return merged.view(shape)
    if (mean is None) != (variance is None):
        raise ArgumentError("running_mean and running_var must either both be None or neither be None")
    if scale is None:
        scale = x.new_ones(shape[1], dtype=torch.float32) if bias is None else torch.ones_like(bias)
    inputs = (x, scale.contiguous(), torch.zeros_like(scale) if bias is None else bias.contiguous(), residual)

    if training:
        if x.numel() == shape[1] > 0:
            raise ArgumentError(f"Expected more than 1 value per channel when training, got input size {list(shape)}")
        y: Tensor = _train_and_update(inputs, (mean, variance), (momentum, eps, activation, alpha))[0]
    elif mean is None or variance is None:
        raise ArgumentError("running_mean and running_var must be defined in evaluation mode")
    else:
        y = _batch_norm_inference(*inputs, mean.contiguous(), variance.contiguous(), eps, activation, alpha)
    return y


def _train_and_update(inputs: tuple[Any, ...], running: tuple[Any, Any], settings: tuple[Any, ...]) -> Any:
    if not is_observed(inputs + running) and _is_updatable(running[0]) and _is_updatable(running[1]):
        train = _train_in_place_with_gradient if needs_gradient(*inputs) else train_in_place
        return train(*inputs, *running, *settings)
    if running[0] is None:
        return _batch_norm_training(*inputs, None, None, *settings)
    # The saved statistics take the type of the running ones, and the gradient needs them precise.
    results = _batch_norm_training(*inputs, *[tensor.float().contiguous() for tensor in running], *settings)
    for tensor, updated in zip(running, results[3:], strict=True):
        tensor.copy_(updated)
    return results


def _is_updatable(running: Tensor | None) -> bool:
    if running is None:
        return True
    return running.dtype is torch.float32 and running.is_contiguous() and not is_misaligned(running)
