"""Layer, RMS and group norm."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._gradient import Passes, Tensors, needs_gradient
from .._kernels import Call, composite, leaf, standalone
from .._operand import Operand, Order, row_major
from .._script import FLOATS, LeftToPyTorch, Results, Script, refuse


class _Norm(NamedTuple):
    kind: str
    # A group norm's number of groups, and the others' first normalised axis.
    extent: int
    parameter_shape: tuple[int, ...]
    statistics_shape: tuple[int, ...]
    # The layout of y and dx.
    order: Order

    @staticmethod
    def over_last_axes(kind: str, x: Operand, shape: Sequence[int]) -> "_Norm":
        first = x.rank - len(shape)
        if not 0 <= first < x.rank or x.shape[first:] != tuple(shape):
            got = f"{list(shape)} for an input of size {list(x.shape)}"
            refuse(f"normalized_shape must be the input's last lengths, at least one, got {got}")
        return _Norm(kind, first, tuple(shape), x.shape[:first], row_major(x.rank))

    @staticmethod
    def of_groups(script: Script, x: Operand, groups: int) -> "_Norm":
        if x.rank < 2 or groups < 1 or x.shape[1] % groups:
            refuse(f"num_groups must divide the input's channels, got {groups} for an input of size {list(x.shape)}")
        order = row_major(x.rank) if script.is_on_gpu else x.suggested_order
        return _Norm("group", groups, x.shape[1:2], (x.shape[0], groups), order)

    def forward(
        self, script: Script, x: Operand, weight: Operand | None, bias: Operand | None, eps: float, *saved: Operand
    ) -> Operand:
        """`saved` gets the mean, if one is taken off, and the inverse deviation."""
        if eps < 0:
            refuse(f"eps must be at least 0, got {eps}")
        y = script.result(x.shape, x.dtype, self.order)
        statistics = [it.viewed(self.statistics_shape) for it in saved]
        in_fp32 = [it if it.dtype is torch.float32 else script.temporary(it.shape, torch.float32) for it in statistics]
        # A tiled copy and a packed norm are much quicker than a norm that reads one layout and writes another.
        tensors = {"x": script.packed(x, self.order), "weight": weight, "bias": bias, "y": y}
        tensors |= dict(zip(("rstd", "mean"), reversed(in_fp32), strict=False))
        op = "layer_norm.training" if saved else "layer_norm.forward"
        script.run(op, tensors, (("eps", eps),), kind=self.kind, extent=self.extent)
        for computed, statistic in zip(in_fp32, statistics, strict=True):
            if computed is not statistic:
                script.copy(computed, statistic)
        return y

    def backward(
        self,
        script: Script,
        dy: Operand,
        x: Operand,
        weight: Operand | None,
        saved: dict[str, Operand],
        wanted: Sequence[bool],
        dtype: torch.dtype,
    ) -> tuple[Operand | None, ...]:
        """The gradients of x, the weight and the bias. The last two have the type `dtype`."""
        if dy.shape != x.shape or dy.dtype != x.dtype or (wanted[1] and not weight):
            refuse("the gradient must be like the input, and a weight's gradient needs the weight")
        if any(it.numel != math.prod(self.statistics_shape) for it in saved.values()):
            refuse(f"the saved statistics must have the size {list(self.statistics_shape)}")
        dx = script.result_if(wanted[0], x.shape, x.dtype, self.order)
        dweight = weight and script.result_if(wanted[1], self.parameter_shape, weight.dtype)
        dbias = script.result(self.parameter_shape, dtype) if wanted[2] else None
        x = script.packed(x, self.order)
        tensors = {"x": x, "dy": script.packed(dy, self.order), "weight": weight}
        for name, statistic in saved.items():
            # A mean that was rounded to 16 bits would spoil the gradient of an input that is far from zero.
            is_coarse = name == "mean" and statistic.dtype is not torch.float32
            precise = self._mean(script, x) if is_coarse else script.packed(statistic, None, torch.float32)
            tensors[name] = precise.viewed(self.statistics_shape)
        tensors |= {"dx": dx, "dweight": dweight, "dbias": dbias}
        script.run("layer_norm.backward", tensors, kind=self.kind, extent=self.extent)
        return dx, dweight, dbias

    def _mean(self, script: Script, x: Operand) -> Operand:
        if self.kind == "group":
            # The channels split into groups, and the channels of one.
            channels = x.shape[1] // self.extent
            strides = (x.strides[0], channels * x.strides[1], *x.strides[1:])
            x = replace(x, shape=(*self.statistics_shape, channels, *x.shape[2:]), strides=strides)
        axes = range(len(self.statistics_shape), x.rank)
        mean = script.temporary(self.statistics_shape + (1,) * len(axes), torch.float32)
        script.run("reduce", {"x": x, "y": mean}, op="mean", axes=tuple(axes), nans="propagate")
        return mean


def _parameter_type(script: Script, x: Operand, *parameters: Operand | None) -> torch.dtype:
    """PyTorch takes float32 parameters beside a 16-bit input only on the CPU."""
    types = {it.dtype for it in parameters if it} or {x.dtype}
    if types != {x.dtype} and (script.is_on_gpu or types != {torch.float32}):
        refuse(f"the weight and the bias must have the input's type, {x.dtype}, got {' and '.join(map(str, types))}")
    return types.pop()


def _kept_shape(x: Operand, norm: _Norm) -> tuple[int, ...]:
    return norm.statistics_shape + (1,) * (x.rank - norm.extent)


@leaf("native_layer_norm")
def layer_norm(
    script: Script, x: Operand, shape: Sequence[int], weight: Operand | None, bias: Operand | None, eps: float
) -> Results:
    norm = _Norm.over_last_axes("layer", x, shape)
    dtype = _parameter_type(script, x, weight, bias)
    saved = [script.result(_kept_shape(x, norm), torch.float32 if script.is_on_gpu else dtype) for _ in range(2)]
    return norm.forward(script, x, weight, bias, eps, *saved), *saved


@leaf("native_layer_norm_backward")
def layer_norm_backward(
    script: Script,
    dy: Operand,
    x: Operand,
    shape: Sequence[int],
    mean: Operand,
    rstd: Operand,
    weight: Operand | None,
    bias: Operand | None,
    wanted: Sequence[bool],
) -> Results:
    norm = _Norm.over_last_axes("layer", x, shape)
    dtype = _parameter_type(script, x, weight, bias)
    return norm.backward(script, dy, x, weight, {"mean": mean, "rstd": rstd}, wanted, dtype)


def _check_sizes(x: Operand, sizes: Sequence[int]) -> None:
    if tuple(sizes) != (*x.shape[:2], math.prod(x.shape[2:])):
        refuse(f"N, C and HxW must be the input's own, got {list(sizes)} for an input of size {list(x.shape)}")


@leaf("native_group_norm")
def group_norm(script: Script, x: Operand, weight: Operand | None, bias: Operand | None, *settings: Any) -> Results:
    *sizes, groups, eps = settings
    _check_sizes(x, sizes)
    norm = _Norm.of_groups(script, x, groups)
    saved = [script.result(norm.statistics_shape, _parameter_type(script, x, weight, bias)) for _ in range(2)]
    return norm.forward(script, x, weight, bias, eps, *saved), *saved


@leaf("native_group_norm_backward")
def group_norm_backward(
    script: Script, dy: Operand, x: Operand, mean: Operand, rstd: Operand, weight: Operand | None, *settings: Any
) -> Results:
    *sizes, groups, wanted = settings
    _check_sizes(x, sizes)
    dtype = _parameter_type(script, x, weight)
    return _Norm.of_groups(script, x, groups).backward(
        script, dy, x, weight, {"mean": mean, "rstd": rstd}, wanted, dtype
    )


def _group_norm_inference(
    script: Script, x: Operand, groups: int, weight: Operand | None, bias: Operand | None, eps: float
) -> Results:
    _parameter_type(script, x, weight, bias)
    return _Norm.of_groups(script, x, groups).forward(script, x, weight, bias, eps)


_run_group_norm_inference = standalone("group_norm", _group_norm_inference)


@composite("group_norm", devices=["cuda"])
def _group_norm(
    call: Call,
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: bool,
) -> Any:
    """Without a gradient, this spares the saved statistics and PyTorch's slow copy of a channels-last input."""
    if needs_gradient(x, weight, bias) or x.dtype not in FLOATS:
        return call.original(x, groups, weight, bias, eps)
    return _run_group_norm_inference(x, groups, weight, bias, eps)


@leaf("_fused_rms_norm", devices=["cuda"])
def rms_norm(script: Script, x: Operand, shape: Sequence[int], weight: Operand | None, eps: float | None) -> Results:
    norm = _Norm.over_last_axes("rms", x, shape)
    if weight and weight.dtype != x.dtype and script.is_on_gpu:
        refuse(f"the weight must have the input's type, {x.dtype}, got {weight.dtype}")
    rstd = script.result(_kept_shape(x, norm), torch.float32)
    return norm.forward(script, x, weight, None, torch.finfo(torch.float32).eps if eps is None else eps, rstd), rstd


@leaf("_fused_rms_norm_backward", devices=["cuda"])
def rms_norm_backward(
    script: Script,
    dy: Operand,
    x: Operand,
    shape: Sequence[int],
    rstd: Operand,
    weight: Operand | None,
    wanted: Sequence[bool],
) -> Results:
    norm = _Norm.over_last_axes("rms", x, shape)
    return norm.backward(script, dy, x, weight, {"rstd": rstd}, (*wanted, False), x.dtype)[:2]


_run_rms_norm = standalone("rms_norm", rms_norm)
_run_rms_norm_backward = standalone("rms_norm_backward", rms_norm_backward)


@composite("rms_norm", devices=["cpu"])
def _rms_norm(call: Call, x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    """On the CPU, PyTorch builds it from pointwise ops."""
    if not x.is_contiguous():
        raise LeftToPyTorch("the input is not contiguous, and PyTorch's pointwise ops choose the result's strides")

    def forward(_: bool, inputs: Tensors) -> tuple[Tensors, Tensors]:
        y, rstd = _run_rms_norm(inputs[0], shape, inputs[1], eps)
        return [y], [rstd]

    def backward(inputs: Tensors, saved: Tensors, gradients: Tensors, wanted: Sequence[bool]) -> Tensors:
        found: Tensors = _run_rms_norm_backward(*gradients, inputs[0], shape, *saved, inputs[1], wanted)
        return found

    return Passes(forward, backward, lambda inputs: [call.original(inputs[0], shape, inputs[1], eps)]).apply(x, weight)[
        0
    ]
