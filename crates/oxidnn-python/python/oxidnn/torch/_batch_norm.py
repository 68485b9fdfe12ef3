"""Batch norm, with a residual and an activation if wanted."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._plans import Scalars
from ._launch import empty_like, is_misaligned, launch
from ._op import Kernel, autograd_function, is_observed, needs_gradient, op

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
) -> tuple[Tensor | None, ...]:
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
    _launch("batch_norm.training", tensors, settings, () if mean is None else (("momentum", momentum),))
    return y, saved_mean, saved_inv_std, next_mean, next_variance


def _launch(name: str, tensors: dict[str, Tensor | None], settings: tuple[Any, ...], scalars: Scalars = ()) -> None:
    eps, activation, alpha = settings
    launch(name, tensors, scalars=scalars, tunable=True, eps=eps, activation=activation, alpha=alpha)


@op(
    f"({_INPUTS}, Tensor? mean, Tensor? variance, float momentum, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)"
)
def _batch_norm_training(*arguments: Any) -> tuple[Tensor | None, ...]:
    """Returns the new running statistics, since an op with a gradient may not change its inputs."""
    return _train(*arguments)


@op(f"({_INPUTS}, Tensor mean, Tensor variance, {_SETTINGS}) -> Tensor")
def _batch_norm_inference(
    x: Tensor, scale: Tensor, bias: Tensor, residual: Tensor | None, mean: Tensor, variance: Tensor, *settings: Any
) -> Tensor:
    y, inputs = empty_like(x), {"x": x, "scale": scale, "bias": bias, "residual": residual}
    _launch("batch_norm.inference", inputs | {"running_mean": mean, "running_variance": variance, "y": y}, settings)
    return y


@op(
    f"(Tensor dy, {_INPUTS}, Tensor mean, Tensor spread, bool training, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor, Tensor?)",
    differentiable=False,
)
def _batch_norm_backward(
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    mean: Tensor,
    spread: Tensor,
    training: bool,
    *settings: Any,
) -> tuple[Tensor | None, ...]:
    dx, dscale, dbias = empty_like(x), torch.empty_like(scale), torch.empty_like(scale)
    dresidual = None if residual is None else torch.empty_like(dx)
    tensors = {"x": x, "dy": dy, "scale": scale, "bias": bias, "residual": residual}
    tensors |= {"dx": dx, "dscale": dscale, "dbias": dbias, "dresidual": dresidual}
    if training:
        _launch("batch_norm.backward", tensors | {"saved_mean": mean, "saved_inv_std": spread}, settings)
    else:
        _launch("batch_norm.inference_backward", tensors | {"running_mean": mean, "running_variance": spread}, settings)
    return dx, dscale, dbias, dresidual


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
    *gradients, dresidual = _batch_norm_backward(dy, *ctx.saved_tensors, ctx.training, *ctx.settings)
    return *gradients, dy if dresidual is None and ctx.adds else dresidual


_batch_norm_training.differentiate(_save, _gradients)
_batch_norm_inference.differentiate(_save, _gradients)
_train_in_place: Kernel = functools.partial(_train, in_place=True)
_train_in_place_with_gradient = autograd_function("batch_norm", _train_in_place, _save, _batch_norm_training.backward)


def _is_updatable(running: Tensor | None) -> bool:
    return running is None or (
        running.dtype is torch.float32 and running.is_contiguous() and not is_misaligned(running)
    )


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
    if x.dim() < 2:
        raise ArgumentError(f"the input must have a batch and channels, got one of size {list(x.shape)}")
    y: Tensor
    if x.dim() > 5:
        flat = None if residual is None else residual.flatten(4)
        y = normalise(x.flatten(4), mean, variance, scale, bias, training, momentum, eps, flat, activation, alpha)
        return y.view(x.shape)
    if (mean is None) != (variance is None):
        raise ArgumentError("running_mean and running_var must either both be None or neither be None")
    if training and x.numel() == x.shape[1] > 0:
        raise ArgumentError(f"Expected more than 1 value per channel when training, got input size {list(x.shape)}")
    if scale is None:
        scale = x.new_ones(x.shape[1], dtype=torch.float32) if bias is None else torch.ones_like(bias)
    inputs = (x, scale.contiguous(), torch.zeros_like(scale) if bias is None else bias.contiguous(), residual)

    if not training:
        if mean is None or variance is None:
            raise ArgumentError("running_mean and running_var must be defined in evaluation mode")
        y = _batch_norm_inference(*inputs, mean.contiguous(), variance.contiguous(), eps, activation, alpha)
        return y
    # The saved statistics take the type of the running ones, and the gradient needs them precise.
    statistics = [None if tensor is None else tensor.float().contiguous() for tensor in (mean, variance)]
    arguments: tuple[Any, ...] = (*inputs, *statistics, momentum, eps, activation, alpha)
    if not is_observed(arguments[:6]) and _is_updatable(mean) and _is_updatable(variance):
        y = (_train_in_place_with_gradient if needs_gradient(*inputs) else _train_in_place)(*arguments)[0]
        return y
    y, _, _, next_mean, next_variance = _batch_norm_training(*arguments)
    if mean is not None and variance is not None:
        mean.copy_(next_mean)
        variance.copy_(next_variance)
    return y
