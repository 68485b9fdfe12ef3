#!/usr/bin/env python3
"""Time whole models on eager PyTorch and under `oxidnn.torch.enable()`, side by side.

    bench/models.py --device cuda
    bench/models.py --device cpu resnet50-nhwc call

Both sides have default settings. On a GPU, inference is in bf16, and training is a forward and a backward pass under
autocast. Each model is first checked against float32. It is then timed by the clock, with the sides taking turns, and
on a GPU also under a CUDA graph. "call" is the host's time for one tiny convolution.

This Python needs oxidnn, PyTorch, torchvision and transformers, and for a GPU's models timm and diffusers.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from gpu_timer import time_us
from networks import CPU_CASES, GPU_CASES, Case
from torch import Tensor, nn

import oxidnn.torch

Call = Callable[[], object]
Side = Callable[[], AbstractContextManager[object]]

# Our error against float32 may be this many times PyTorch's in the same type, plus a few roundings of float32.
ERROR_RATIO = 2
LEAST_ERROR = 1e-4


@contextmanager
def converted(model: nn.Module) -> Iterator[None]:
    oxidnn.torch.convert(model)
    yield
    oxidnn.torch.revert(model)


def step(model: nn.Module, inputs: list[Tensor]) -> list[Tensor]:
    """The output, and in training the gradients."""
    is_mixed = model.training and inputs[0].dtype is torch.bfloat16
    with torch.set_grad_enabled(model.training):
        with torch.autocast("cuda", torch.bfloat16, enabled=is_mixed, cache_enabled=False):
            y = model(*inputs)
        y = y if isinstance(y, Tensor) else y[0]
        return [
            y,
            *(torch.autograd.grad(y.float().square().mean(), list(model.parameters())) if model.training else ()),
        ]


def prepare(case: Case, device: str) -> tuple[nn.Module, list[Tensor], list[Tensor]]:
    """The model, its inputs, and what a step gives in float32."""
    torch.manual_seed(0)
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    with torch.device(device):
        model = case.build().train(case.training)
        inputs = [torch.randn(shape, dtype=dtype) for shape in case.inputs]
    model.to(dtype=torch.float32 if case.training else dtype, memory_format=layout)
    inputs = [x.contiguous(memory_format=layout) if x.dim() == 4 else x for x in inputs]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return model, inputs, step(copy.deepcopy(model).float(), [x.float() for x in inputs])


def errors(found: list[Tensor], exact: list[Tensor]) -> list[float]:
    """The relative error of the output, and that of all gradients together."""

    def error(part: slice) -> float:
        ours, wanted = (torch.cat([it.detach().float().flatten() for it in side[part]]) for side in (found, exact))
        return float((ours - wanted).norm() / wanted.norm().clamp(min=1e-30))

    return [error(part) for part in (slice(1), slice(1, None)) if exact[part]]


def is_accurate(ours: list[float], theirs: list[float]) -> bool:
    return all(it <= ERROR_RATIO * limit + LEAST_ERROR for it, limit in zip(ours, theirs, strict=True))


def clock_us(call: Call, sides: list[Side], device: str, rounds: int, repeats: int) -> list[float]:
    """Each side's median, over rounds in which every side runs a few times in turn."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds):
        for side, found in zip(sides, times, strict=True):
            with side():
                call()
                wait()
                start = time.perf_counter()
                for _ in range(repeats):
                    call()
                wait()
                found.append((time.perf_counter() - start) * 1e6 / repeats)
    return [statistics.median(found) for found in times]


def time_model(name: str, case: Case, args: argparse.Namespace) -> dict[str, float]:
    """Prints a row, and returns the ratio for each method of timing."""
    model, inputs, exact = prepare(case, args.device)
    call = partial(step, model, inputs)
    sides: list[Side] = [nullcontext, partial(converted, model) if args.convert else oxidnn.torch.enable]
    theirs = errors(call(), exact)
    with sides[1]():
        ours = errors(call(), exact)
        report = oxidnn.torch.report(model)
    if not is_accurate(ours, theirs):
        sys.exit(f"{name}: oxidnn's errors are {ours}, but PyTorch's are {theirs}")

    times = {"clock": clock_us(call, sides, args.device, args.rounds, 5 if args.device == "cuda" else 2)}
    if args.device == "cuda":
        times["graph"] = []
        for side in sides:
            with side():
                times["graph"].append(time_us(call, calls=1))
    cells = [f"{how} {a / 1e3:7.2f} {b / 1e3:7.2f} ms {a / b:5.2f}x" for how, (a, b) in times.items()]
    print(f"{name:24}", *cells, f"{report.taken} of {report.taken + report.declined} calls", sep="   ", flush=True)
    return {how: a / b for how, (a, b) in times.items()}


def time_call(device: str, rounds: int) -> None:
    x = torch.randn(1, 8, 2, 2).to(device, torch.float16 if device == "cuda" else torch.float32)
    for taps in (1, 3):
        call = partial(nn.functional.conv2d, x, x.new_ones(8, 8, taps, taps), None, 1, taps // 2)
        theirs, ours = clock_us(call, [nullcontext, oxidnn.torch.enable], device, rounds, 1000)
        print(f"{f'call, {taps}x{taps}':24}   clock {theirs:7.2f} {ours:7.2f} us {theirs / ours:5.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help="default: call, and all of the device's models")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--convert", action="store_true", help="use convert(model) in place of enable()")
    parser.add_argument("--winograd", action="store_true", help="allow oxidnn Winograd's method, on the CPU")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    cases = GPU_CASES if args.device == "cuda" else CPU_CASES
    if unknown := set(args.cases) - {"call", *cases}:
        parser.error(f"{', '.join(sorted(unknown))}: the cases are call, {', '.join(cases)}")
    oxidnn.torch.allow_winograd(args.winograd)
    where = torch.cuda.get_device_name() if args.device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{where}; PyTorch {torch.__version__}; each pair of times is PyTorch's and then oxidnn's")

    names = args.cases or ["call", *cases]
    if "call" in names:
        time_call(args.device, args.rounds)
    ratios = [time_model(name, cases[name], args) for name in names if name != "call"]
    for how in ratios[0] if ratios else ():
        print(f"geometric mean, {how}: {statistics.geometric_mean(it[how] for it in ratios):.2f}x")


if __name__ == "__main__":
    main()
