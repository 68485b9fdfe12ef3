"""Matrix products, on which PyTorch builds `linear`, `matmul` and `einsum`."""

from dataclasses import replace

import torch

from .. import _settings
from .._kernels import leaf
from .._operand import Operand
from .._script import FP8, Results, Script, refuse

_THINNEST = 16
_OUTPUTS_IN_WAVE = 1 << 22
_LONG_SUM = 1024
# Under both, a product takes about ten microseconds at most. Calling cuBLAS would cost the host more than that.
_QUICK_PRODUCTS = 1 << 32
_QUICK_ELEMENTS = 1 << 24


def allows_tf32(script: Script, x: Operand) -> bool:
    return script.is_on_gpu and x.dtype is torch.float32 and script.setting(_settings.is_tf32_allowed_in_products)


def leave_if_slower(script: Script, a: Operand, b: Operand) -> None:
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    if not script.is_on_gpu:
        script.leave_if(a.dtype is not torch.float32, "on the CPU, products are tuned only for float32")
        script.leave_if(a.rank > 2 or min(rows, columns, depth) < _THINNEST, "thin and batched products gain nothing")
        return
    script.leave_if(not script.is_on_hopper, "among GPUs, products are tuned only for Hopper")
    script.leave_if(a.dtype.itemsize != 2 and a.dtype is not torch.int8, f"products of {a.dtype} gain nothing")
    script.leave_if(a.rank > 2 and not _is_aligned(a, b), "a batch's rows are not multiples of 16 bytes")


def _is_aligned(a: Operand, b: Operand) -> bool:
    return all(max(it.strides[-2:]) * it.dtype.itemsize % 16 == 0 for it in (a, b)) and b.shape[-1] % 8 == 0


def _leave_if_down_to_tiles(script: Script, a: Operand, b: Operand) -> None:
    """With nothing to fuse, some products are down to the choice of tiles and layouts, and cuBLAS has more."""
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    if not script.is_on_gpu or a.rank != 2 or a.dtype.itemsize != 2 or not _is_aligned(a, b):
        return
    are_transposed = min(rows, columns, depth) > 1 and a.strides[-2] == b.strides[-2] == 1
    script.leave_if(are_transposed, "both factors are transposed, so oxidnn would copy one")
    is_quick = rows * columns * depth < _QUICK_PRODUCTS and max(a.numel, b.numel) < _QUICK_ELEMENTS
    has_few_tiles = rows * columns < _OUTPUTS_IN_WAVE and depth >= _LONG_SUM
    script.leave_if(has_few_tiles and not is_quick, "cuBLAS has more tiles for a long product with few outputs")


def _product(
    script: Script, rank: int, a: Operand, b: Operand, dtype: torch.dtype, post_ops: dict[str, Operand | None]
) -> Results:
    """The keys of `post_ops` name their tensors, in order."""
    if a.rank != rank or b.rank != rank or a.shape[:-2] != b.shape[:-2]:
        refuse(f"the factors must be {rank}D with the same batch, got the sizes {list(a.shape)} and {list(b.shape)}")
    leave_if_slower(script, a, b)
    _leave_if_down_to_tiles(script, a, b)
    c = script.result((*a.shape[:-1], b.shape[-1]), dtype)
    listed = tuple(name.partition(".")[0] for name, tensor in post_ops.items() if tensor)
    script.run("gemm", {"a": a, "b": b, "c": c, **post_ops}, (), allow_tf32=allows_tf32(script, a), post_ops=listed)
    return c


def _with_addend(script: Script, rank: int, addend: Operand, a: Operand, b: Operand) -> Results:
    if addend.dtype != a.dtype:
        refuse(f"the addend must have the factors' type, {a.dtype}, got {addend.dtype}")
    is_by_column = not any(
        stride and length > 1 for length, stride in zip(addend.shape[:-1], addend.strides, strict=False)
    )
    return _product(script, rank, a, b, a.dtype, {"bias" if is_by_column else "residual": addend})


@leaf("mm", name="matmul")
def mm(script: Script, a: Operand, b: Operand) -> Results:
    return _product(script, 2, a, b, a.dtype, {})


@leaf("bmm", name="matmul")
def bmm(script: Script, a: Operand, b: Operand) -> Results:
    return _product(script, 3, a, b, a.dtype, {})


@leaf("addmm", name="matmul")
def addmm(script: Script, addend: Operand, a: Operand, b: Operand) -> Results:
    return _with_addend(script, 2, addend, a, b)


@leaf("baddbmm", name="matmul")
def baddbmm(script: Script, addend: Operand, a: Operand, b: Operand) -> Results:
    return _with_addend(script, 3, addend, a, b)


@leaf("_int_mm", name="matmul", types=[torch.int8])
def int_mm(script: Script, a: Operand, b: Operand) -> Results:
    return _product(script, 2, a, b, torch.int32, {})


@leaf("_scaled_mm", name="matmul", types=FP8)
def scaled_mm(
    script: Script,
    a: Operand,
    b: Operand,
    a_scale: Operand,
    b_scale: Operand,
    bias: Operand | None = None,
    result_scale: Operand | None = None,
    dtype: torch.dtype | None = None,
    _may_accumulate_coarsely: bool = False,
) -> Results:
    if result_scale or dtype not in (torch.float32, torch.float16, torch.bfloat16):
        refuse(f"oxidnn takes a scaled product only into a type of 16 or 32 bits, got {dtype}")
    scales = [replace(it, shape=(1, 1), strides=(0, 0)) if it.numel == 1 else it for it in (a_scale, b_scale)]
    if [it.shape for it in scales] not in ([(1, 1), (1, 1)], [(a.shape[0], 1), (1, b.shape[-1])]):
        refuse(f"the scales must be by tensor, or by row and by column, got {a_scale.shape} and {b_scale.shape}")
    if any(it.dtype is not torch.float32 for it in scales):
        refuse(f"the scales must be float32, got {a_scale.dtype} and {b_scale.dtype}")
    return _product(script, 2, a, b, dtype, {"scale": scales[1], "scale.2": scales[0], "bias": bias})
