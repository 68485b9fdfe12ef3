"""Batch norm, and with it instance norm, which PyTorch builds on it.

PyTorch picks one of three ops: its own, cuDNN's or MIOpen's. All three save the mean and the inverse deviation, so one
library may run the forward pass and another the backward pass.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..._request import Scalars
from .._kernels import leaf
from .._operand import Operand, Order, row_major
from .._script import Results, Script, refuse

_MOST_AXES = 5
_LONGEST_SHORT_PLANE = 4096
# Up to this size, a GPU's block takes several planes together, and so has whole vectors.
_LONGEST_SHARED_PLANE = 256
# A block takes a channel. With several waves of blocks that each have few values, their latency adds up.
_MANY_CHANNELS = 1024
_FEW_VALUES = 8192


def _image(script: Script, x: Operand, order: Order) -> Operand:
    """`x` as the kernels take it. A copy is quicker than walking two layouts at once."""
    x = script.packed(x, order)
    return x if x.rank <= _MOST_AXES else x.viewed((*x.shape[:2], math.prod(x.shape[2:])))


def _parameter_type(script: Script, x: Operand, *vectors: Operand | None) -> torch.dtype:
    """Checks the tensors that have a value for each channel, and returns the type of the first."""
    if x.rank < 2:
        refuse(f"the input must have a batch and channels, got one of size {list(x.shape)}")
    given = [vector for vector in vectors if vector]
    for vector in given:
        if vector.shape != x.shape[1:2]:
            refuse(f"each weight and statistic must have the size [{x.shape[1]}], got {list(vector.shape)}")
        if not script.is_on_gpu and vector.dtype != given[0].dtype:
            refuse(f"the weights and statistics must have one type, got {given[0].dtype} and {vector.dtype}")
    return given[0].dtype if given else x.dtype


def _native_order(script: Script, x: Operand) -> Order:
    """The layout that PyTorch's own kernels give a result like `x`."""
    if x.rank > _MOST_AXES or x.is_packed(row_major(x.rank)):
        return row_major(x.rank)
    return x.order if script.is_on_gpu else x.suggested_order


def _leave_if_slower(script: Script, x: Operand, result: Operand, training: bool) -> None:
    if not script.is_on_gpu:
        return
    if not result.is_packed(row_major(result.rank)):
        is_unaligned = result.shape[1] * result.dtype.itemsize % 16 != 0
        script.leave_if(is_unaligned, "the channels are last, and not a multiple of 16 bytes")
    elif not training:
        plane = math.prod(result.shape[2:])
        has_no_vectors = plane % 2 == 1 and plane > _LONGEST_SHARED_PLANE
        has_short_blocks = result.shape[1] >= _MANY_CHANNELS and result.shape[0] * plane < _FEW_VALUES
        gains_nothing = has_no_vectors and (has_short_blocks or not x.is_packed(result.order))
        script.leave_if(gains_nothing, "in evaluation, odd planes gain nothing in a view or in many small channels")


def _is_group_norm(script: Script, result: Operand) -> bool:
    """Instance norm arrives as a batch of one. With short planes, the GPU's kernels for groups are far quicker."""
    is_one_image = result.shape[0] == 1 and result.rank > 2 and result.is_packed(row_major(result.rank))
    return script.is_on_gpu and is_one_image and result.numel <= result.shape[1] * _LONGEST_SHORT_PLANE


def _as_groups(x: Operand, mean: Operand, inv_std: Operand) -> dict[str, Operand | None]:
    return {"mean": mean.viewed(x.shape[:2]), "rstd": inv_std.viewed(x.shape[:2])}


def _forward(
    script: Script,
    y: Operand,
    saved: tuple[Operand, Operand] | None,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand | None,
    variance: Operand | None,
    training: bool,
    momentum: float,
    eps: float,
) -> None:
    dtype = _parameter_type(script, x, weight, bias, mean, variance)
    if (mean is None) != (variance is None) or (mean is None and not training):
        refuse("running_mean and running_var must both be given, or in training neither")
    if training and x.numel == x.shape[1]:
        refuse(f"training needs more than 1 value per channel, got an input of size {list(x.shape)}")
    if eps < 0:
        refuse(f"eps must be at least 0, got {eps}")
    _leave_if_slower(script, x, y, training)
    if saved and mean is None and saved[0].dtype is torch.float32 and _is_group_norm(script, y):
        planes = {"x": _image(script, x, y.order), "weight": weight, "bias": bias, "y": _image(script, y, y.order)}
        planes |= _as_groups(x, *saved)
        script.run("layer_norm.training", planes, (("eps", eps),), kind="group", extent=x.shape[1])
        return
    given = {"running_mean": mean, "running_variance": variance}
    running = {name: script.packed(it) for name, it in given.items() if it}
    tensors = {
        "x": _image(script, x, y.order),
        "scale": script.packed(weight) if weight else script.filled(x.shape[1:2], dtype, 1.0),
        "bias": script.packed(bias) if bias else script.filled(x.shape[1:2], dtype, 0.0),
        "y": _image(script, y, y.order),
        **dict(zip(("saved_mean", "saved_inv_std"), saved or (), strict=False)),
    }
    scalars = (("epsilon", eps), ("momentum", momentum))[: 1 + bool(training and running)]
    script.run("batch_norm.training" if training else "batch_norm.inference", {**tensors, **running}, scalars)
    for name, statistic in given.items():
        if training and statistic and running[name].slot != statistic.slot:
            script.copy(running[name], statistic)


@leaf("native_batch_norm", "_native_batch_norm_legit")
def batch_norm(
    script: Script,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand | None,
    variance: Operand | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    saves = training or script.is_on_gpu
    dtype = torch.float32 if script.is_on_gpu else _parameter_type(script, x, weight, bias, mean, variance)
    y = script.result(x.shape, x.dtype, _native_order(script, x))
    saved_mean, saved_inv_std = (script.result(x.shape[1:2] if saves else (0,), dtype) for _ in range(2))
    saved = (saved_mean, saved_inv_std) if saves else None
    _forward(script, y, saved, x, weight, bias, mean, variance, training, momentum, eps)
    return y, saved_mean, saved_inv_std


@leaf("miopen_batch_norm", name="batch_norm")
def _library_batch_norm(
    script: Script,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    mean: Operand | None,
    variance: Operand | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Operand, ...]:
    y = script.result(x.shape, x.dtype, x.suggested_order)
    saved_mean, saved_inv_std = (script.result(x.shape[1:2] if training else (0,), weight.dtype) for _ in range(2))
    saved = (saved_mean, saved_inv_std) if training else None
    _forward(script, y, saved, x, weight, bias, mean, variance, training, momentum, eps)
    return y, saved_mean, saved_inv_std


@leaf("cudnn_batch_norm", name="batch_norm")
def _cudnn_batch_norm(script: Script, *arguments: Any) -> Results:
    # cuDNN fills its reserve only if it fuses an activation, which PyTorch never asks of it.
    return *_library_batch_norm(script, *arguments), script.result((0,), torch.uint8)


@leaf("native_batch_norm_backward")
def batch_norm_backward(
    script: Script,
    dy: Operand,
    x: Operand,
    weight: Operand | None,
    mean: Operand | None,
    variance: Operand | None,
    saved_mean: Operand | None,
    saved_inv_std: Operand | None,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Results:
    dtype = _parameter_type(script, x, weight, mean, variance)
    statistics: dict[str, Operand | None] = {}
    scalars: Scalars = (("epsilon", eps),)
    if not training:
        statistics = {"running_mean": mean, "running_variance": variance}
    elif saved_mean and saved_mean.dtype is torch.float32:
        # A mean that was rounded to 16 bits would spoil the gradient, so such statistics are measured again.
        statistics, scalars = {"saved_mean": saved_mean, "saved_inv_std": saved_inv_std}, ()
    if dy.shape != x.shape or dy.dtype != x.dtype or not all(statistics.values()):
        refuse("the gradient must be like the input, and the statistics must be given")
    order = _native_order(script, x)
    dx = script.result_if(wanted[0], x.shape, x.dtype, order)
    _leave_if_slower(script, x, dx, training)
    dweight, dbias = (script.result_if(is_wanted, x.shape[1:2], dtype) for is_wanted in wanted[1:])
    images = {name: _image(script, it, order) for name, it in {"x": x, "dy": dy, "dx": dx}.items()}
    is_plain = "saved_mean" in statistics and bool(weight or not wanted[1])
    if is_plain and saved_mean and saved_inv_std and _is_group_norm(script, dx):
        parameters = {"weight": weight, "dweight": dweight if weight else None, "dbias": dbias if wanted[2] else None}
        planes = {**images, **parameters, **_as_groups(x, script.packed(saved_mean), script.packed(saved_inv_std))}
        script.run("layer_norm.backward", planes, kind="group", extent=x.shape[1])
        return dx, dweight, dbias
    tensors = {
        **images,
        "scale": script.packed(weight) if weight else script.filled(x.shape[1:2], dtype, 1.0),
        "dscale": dweight,
        "dbias": dbias,
        **{name: script.packed(it) for name, it in statistics.items() if it},
    }
    script.run("batch_norm.backward" if training else "batch_norm.inference_backward", {**tensors}, scalars)
    return dx, dweight, dbias


@leaf("cudnn_batch_norm_backward", "miopen_batch_norm_backward", name="batch_norm_backward")
def _library_batch_norm_backward(script: Script, x: Operand, dy: Operand, *arguments: Any) -> Results:
    """PyTorch calls these only for training."""
    weight, mean, variance, saved_mean, saved_inv_std, eps = arguments[:6]
    return batch_norm_backward(script, dy, x, weight, mean, variance, saved_mean, saved_inv_std, True, eps, [True] * 3)
