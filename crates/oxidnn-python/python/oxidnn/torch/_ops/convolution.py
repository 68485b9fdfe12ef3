"""Convolution, plain and transposed."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from .. import _private, _settings
from .._kernels import leaf
from .._operand import Operand, Order, channels_last, row_major
from .._script import Results, Script, refuse

# Up to this many products, PyTorch's cost for a call outweighs a slower kernel.
_FEW_PRODUCTS = 1 << 27
# Any kernel gets through a layer whose three passes all have sums this short in the time of a launch or two.
_SHORT_SUM = 256
_CPU_FEATURES = {torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"), torch.float16: ("avx512_fp16", "amx_fp16")}
# oxidnn uses this one too, but not for the gradient of the weight.
_USED_GOING_FORWARD = "avx512_bf16"


class _Geometry(NamedTuple):
    """In the order of ATen's arguments."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int


class Work(NamedTuple):
    """What decides whether PyTorch is faster, besides the tensors."""

    products: int
    groups: int
    order: Order
    is_forward: bool


class _Layer:
    """What the three passes share."""

    def __init__(self, script: Script, x: Operand, w: Operand, geometry: _Geometry, is_forward: bool) -> None:
        assert x.tensor is not None and w.tensor is not None
        try:
            memory_format = _private.conv_memory_format(x.tensor, w.tensor, *geometry)
        except RuntimeError as error:
            refuse(str(error))
        if w.dtype != x.dtype:
            refuse(f"the weight must have the input's type, {x.dtype}, got {w.dtype}")
        self.order = (row_major if memory_format is torch.contiguous_format else channels_last)(x.rank)
        self.settings: dict[str, Hashable] = {"groups": geometry.groups, "transposed": geometry.transposed}
        for name in ("stride", "padding", "dilation", "output_padding"):
            values = tuple(getattr(geometry, name))
            self.settings[name] = values * (x.rank - 2) if len(values) == 1 else values
        self.settings["padding_after"] = self.settings["padding"]
        if not geometry.transposed:
            self.settings["output_padding"] = (0,) * (x.rank - 2)
        self.output_shape = _output_shape(x, w, **self.settings)
        positions = x.shape if geometry.transposed else self.output_shape
        pixels = positions[0] * math.prod(positions[2:])
        longest_sum = max(pixels, w.numel // min(w.shape[:2]))
        script.is_host_bound = script.is_on_gpu and longest_sum <= _SHORT_SUM
        leave_if_slower(script, x, w, Work(w.numel * pixels, geometry.groups, self.order, is_forward))
        if not script.is_on_gpu:
            self.settings["allow_winograd"] = script.setting(_settings.is_winograd_allowed)
        # A GPU's depthwise kernels are fast only if they write the layout that they read.
        self._may_mix_layouts = not (script.is_on_gpu and geometry.groups > 1 and w.shape[1] == 1)

    def readable(self, script: Script, x: Operand) -> Operand:
        """Most fast kernels read packed tensors in either layout. Any other is copied into the results' layout."""
        layouts = (self.order, row_major(x.rank), channels_last(x.rank)) if self._may_mix_layouts else ()
        return script.packed(x, next(filter(x.is_packed, layouts), self.order))


def _output_shape(x: Operand, w: Operand, **settings: Any) -> list[int]:
    shape = [x.shape[0], w.shape[1] * settings["groups"] if settings["transposed"] else w.shape[0]]
    per_axis = (settings[name] for name in ("stride", "padding", "dilation", "output_padding"))
    for length, taps, stride, padding, dilation, extra in zip(x.shape[2:], w.shape[2:], *per_axis, strict=True):
        reach = dilation * (taps - 1) + 1
        if settings["transposed"]:
            shape.append((length - 1) * stride + reach + extra - 2 * padding)
        else:
            shape.append((length + 2 * padding - reach) // stride + 1)
    if min(shape) < 1:
        refuse(f"the output is too small: an input of size {list(x.shape)} gives it the size {shape}")
    return shape


def leave_if_slower(script: Script, x: Operand, w: Operand, work: Work) -> None:
    if work.products <= _FEW_PRODUCTS or w.shape[1] == 1:
        return
    if not script.is_on_gpu:
        capabilities = torch.cpu.get_capabilities()
        features = set(_CPU_FEATURES.get(x.dtype, ())) - ({_USED_GOING_FORWARD} if work.is_forward else set())
        has_instructions = any(capabilities.get(name) for name in features)
        script.leave_if(has_instructions, f"oxidnn does not use this CPU's instructions for {x.dtype}")
    elif not torch.version.hip:
        script.leave_if(not script.is_on_hopper, "among NVIDIA's GPUs, dense convolutions are tuned only for Hopper")
        is_plain_product = work.groups == 1 and w.numel == w.shape[0] * w.shape[1]
        is_unaligned = work.order == channels_last(x.rank) and any(n * x.dtype.itemsize % 16 for n in w.shape[:2])
        script.leave_if(is_plain_product and is_unaligned, "a 1x1 layer's channels are not multiples of 16 bytes")


# `convolution` only adds the global settings and calls this, as traced models do themselves.
@leaf("_convolution")
def convolution(script: Script, x: Operand, w: Operand, bias: Operand | None, *arguments: Any) -> Results:
    *geometry, _benchmark, _deterministic, _cudnn_enabled, allow_tf32 = arguments
    layer = _Layer(script, x, w, _Geometry(*geometry), is_forward=True)
    channels = layer.output_shape[1]
    if bias and (bias.shape != (channels,) or bias.dtype != x.dtype):
        refuse(f"the bias must be {x.dtype} of size [{channels}], got {bias.dtype} of size {list(bias.shape)}")
    y = script.result(layer.output_shape, x.dtype, layer.order)
    tensors = {"x": layer.readable(script, x), "w": layer.readable(script, w), "bias": bias, "y": y}
    uses_tf32 = allow_tf32 and script.is_on_gpu and x.dtype is torch.float32
    script.run("conv.forward", tensors, (), allow_tf32=uses_tf32, **layer.settings)
    return y


@leaf("convolution_backward")
def convolution_backward(
    script: Script, dy: Operand, x: Operand, w: Operand, _bias_shape: object, *arguments: Any
) -> Results:
    *geometry, (wants_dx, wants_dw, wants_db) = arguments
    layer = _Layer(script, x, w, _Geometry(*geometry), is_forward=False)
    if dy.shape != tuple(layer.output_shape) or dy.dtype != x.dtype:
        refuse(f"the gradient must be {x.dtype} of size {layer.output_shape}, got {dy.dtype} of size {list(dy.shape)}")
    uses_tf32 = script.is_on_gpu and x.dtype is torch.float32 and script.setting(_settings.is_tf32_allowed)
    settings = layer.settings | {"allow_tf32": uses_tf32}
    # Up to three kernels read it, so one copy into their layout pays.
    dy = script.packed(dy, layer.order)
    dx = dw = db = None
    if wants_dx:
        dx = script.result(x.shape, x.dtype, layer.order)
        script.run("conv.backward_data", {"dy": dy, "w": layer.readable(script, w), "dx": dx}, (), **settings)
    if wants_dw:
        dw = script.result(w.shape, w.dtype, layer.order)
        script.run("conv.backward_weights", {"dy": dy, "x": layer.readable(script, x), "dw": dw}, (), **settings)
    if wants_db:
        db = script.result(dy.shape[1:2], dy.dtype)
        script.run("bias_gradient", {"dy": dy, "db": db})
    return dx, dw, db
