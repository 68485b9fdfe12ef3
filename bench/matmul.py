#!/usr/bin/env python3
"""Time linear layers with their epilogues on PyTorch and on oxidnn, side by side.

    bench/matmul.py --device cuda
    bench/matmul.py --device cpu --no-compile

Both sides have default settings. PyTorch's time is that of eager mode or of `torch.compile`, whichever is the faster.
Training is the forward pass and the gradients of the input, the weights and the bias. Every result is first checked
against float32. A GPU's times are those of a CUDA graph.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from gpu_timer import time_us
from models import clock_us, errors, is_accurate
from torch import Tensor
from torch.nn import functional

from oxidnn.torch import functional as ours

Call = Callable[[], list[Tensor]]


class Case(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    # What follows the bias: gelu, geglu or residual. For an 8-bit case, fp8 or int8.
    then: str | None = None
    trains: bool = False


GPU_CASES = {
    "vit-qkv": Case(12608, 2304, 768, None, True),
    "vit-up": Case(12608, 3072, 768, "gelu", True),
    "vit-down": Case(12608, 768, 3072, "residual", True),
    "convnext-up": Case(200704, 384, 96, "gelu", True),
    "convnext-down": Case(200704, 96, 384, "residual", True),
    "classifier": Case(128, 1000, 2048, None, True),
    "gpt2-head": Case(8192, 50257, 768, None, True),
    "sd-geglu": Case(8192, 2560, 320, "geglu"),
    "square": Case(8192, 8192, 8192),
    "llama-decode": Case(16, 14336, 4096),
    "square-fp8": Case(8192, 8192, 8192, "fp8"),
    "vit-qkv-fp8": Case(12608, 2304, 768, "fp8"),
    "square-int8": Case(8192, 8192, 8192, "int8"),
}
CPU_CASES = {
    "vit-qkv": Case(394, 2304, 768),
    "vit-up": Case(394, 3072, 768, "gelu"),
    "vit-down": Case(394, 768, 3072, "residual"),
    "decode": Case(1, 4096, 1024),
}


def on_pytorch(then: str | None, x: Tensor, w: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    y = functional.linear(x, w, bias)
    if then == "geglu":
        values, gates = y.chunk(2, -1)
        return values * functional.gelu(gates)
    return functional.gelu(y) if then == "gelu" else y + residual if then == "residual" else y


def on_oxidnn(then: str | None, x: Tensor, w: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    activation = "gelu" if then in ("gelu", "geglu") else None
    added = residual if then == "residual" else None
    return ours.fused_linear(x, w, bias, residual=added, activation=activation, gated=then == "geglu")


def run(layer: Callable[..., Tensor], then: str | None, trains: bool, tensors: list[Tensor]) -> list[Tensor]:
    """The last tensor serves as the residual and as the output's gradient."""
    leaves = [tensor.detach().requires_grad_(trains) for tensor in tensors[:3]]
    y = layer(then, *leaves, tensors[3])
    return [y, *(torch.autograd.grad(y, leaves, tensors[3]) if trains else ())]


class Pass(NamedTuple):
    name: str
    exact: Call
    theirs: list[Call]
    ours: Call


def low_precision(case: Case, x: Tensor, w: Tensor, bias: Tensor) -> Pass:
    if case.then == "int8":
        a, b = (x * 20).char(), (w * 20 * case.inputs**0.5).char().t()
        return Pass(
            "forward", lambda: [a.double() @ b.double()], [lambda: [torch._int_mm(a, b)]], lambda: [ours.int_mm(a, b)]
        )
    a, b = x.to(torch.float8_e4m3fn), (w * 16).to(torch.float8_e4m3fn).t()
    operands = (a, b, x.new_ones((), dtype=torch.float32), x.new_full((), 1 / 16, dtype=torch.float32), bias)
    return Pass(
        "forward",
        lambda: [a.float() @ b.float() / 16 + bias],
        [lambda: [torch._scaled_mm(*operands, out_dtype=torch.bfloat16)]],
        lambda: [ours.scaled_matmul(*operands, out_dtype=torch.bfloat16)],
    )


def passes(case: Case, device: str, compiles: bool) -> Iterator[Pass]:
    shapes = [(case.rows, case.inputs), (case.outputs, case.inputs), (case.outputs,), (case.rows, case.outputs)]
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    tensors = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
    tensors[1] /= case.inputs**0.5
    if case.then in ("fp8", "int8"):
        yield low_precision(case, *tensors[:3])
        return
    torch.compiler.reset()
    routes = [on_pytorch, *[torch.compile(on_pytorch, dynamic=False)] * bool(compiles and case.then)]
    for trains in (False, True)[: 1 + case.trains]:
        call = partial(run, then=case.then, trains=trains, tensors=tensors)
        exact = partial(call, on_pytorch, tensors=[tensor.float() for tensor in tensors])
        yield Pass(
            "training" if trains else "forward", exact, [partial(call, it) for it in routes], partial(call, on_oxidnn)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help="default: all of the device's")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes a minute")
    args = parser.parse_args()
    cases = GPU_CASES if args.device == "cuda" else CPU_CASES
    if unknown := set(args.cases) - set(cases):
        parser.error(f"{', '.join(sorted(unknown))}: the cases are {', '.join(cases)}")

    ratios = []
    for name in args.cases or cases:
        for one in passes(cases[name], args.device, not args.no_compile):
            exact = one.exact()
            found, theirs = errors(one.ours(), exact), errors(one.theirs[0](), exact)
            if not is_accurate(found, theirs):
                sys.exit(f"{name}, {one.name}: oxidnn's errors are {found}, but PyTorch's are {theirs}")
            calls = [*one.theirs, one.ours]
            if args.device == "cuda":
                times = [time_us(call) for call in calls]
            else:
                turns = [[clock_us(call, [nullcontext], "cpu", 1, 5)[0] for call in calls] for _ in range(9)]
                times = [statistics.median(column) for column in zip(*turns, strict=True)]
            ratios.append(min(times[:-1]) / times[-1])
            print(f"{name:14} {one.name:9} {min(times[:-1]):9.1f} {times[-1]:9.1f} us {ratios[-1]:5.2f}x", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x; each pair of times is PyTorch's and then oxidnn's")


if __name__ == "__main__":
    main()
