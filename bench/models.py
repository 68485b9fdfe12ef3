#!/usr/bin/env python3
"""Time torchvision's ResNet-50 on PyTorch and after `oxidnn.torch.convert`, side by side.

    bench/models.py --device cuda
    bench/models.py --device cpu --no-compile

On a GPU it is fp16, and every side tunes. Cases under a CUDA graph are timed by `gpu_timer`. The others are timed by
the clock, with the sides taking turns, and so include the host's work. "call" is that work alone, for one tiny
convolution. This Python needs oxidnn, PyTorch and torchvision.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch._inductor.config
import torchvision
from gpu_timer import time_us

import oxidnn.torch

Call = Callable[[], object]


class Case(NamedTuple):
    training: bool
    batch: int
    channels_last: bool
    graph: bool


CASES = {
    "cuda": {
        "train-128-graph": Case(training=True, batch=128, channels_last=True, graph=True),
        "infer-128-graph": Case(training=False, batch=128, channels_last=True, graph=True),
        "infer-1-graph": Case(training=False, batch=1, channels_last=True, graph=True),
        "train-128-nhwc": Case(training=True, batch=128, channels_last=True, graph=False),
        "train-128-nchw": Case(training=True, batch=128, channels_last=False, graph=False),
    },
    "cpu": {
        "infer-1-nhwc": Case(training=False, batch=1, channels_last=True, graph=False),
        "infer-1-nchw": Case(training=False, batch=1, channels_last=False, graph=False),
        "train-8-nhwc": Case(training=True, batch=8, channels_last=True, graph=False),
        "train-8-nchw": Case(training=True, batch=8, channels_last=False, graph=False),
    },
}


def step(model: torch.nn.Module, x: torch.Tensor) -> None:
    with torch.autocast("cuda", torch.float16, enabled=x.is_cuda, cache_enabled=False):
        loss = model(x).float().sum()
    torch.autograd.grad(loss, list(model.parameters()))


def infer(model: torch.nn.Module, x: torch.Tensor) -> None:
    with torch.no_grad():
        model(x)


def model_calls(case: Case, device: str, sides: list[str]) -> list[Call]:
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    dtype = torch.float16 if device == "cuda" else torch.float32
    x = torch.randn(case.batch, 3, 224, 224).to(device, dtype, memory_format=layout)
    model = torchvision.models.resnet50().train(case.training)
    model.to(device, torch.float32 if case.training else dtype, memory_format=layout)
    torch.compiler.reset()
    torch._inductor.config.freezing = not case.training
    prepare = {
        "pytorch": lambda it: it,
        "compiled": partial(torch.compile, dynamic=False),
        "oxidnn": oxidnn.torch.convert,
    }
    return [partial(step if case.training else infer, prepare[side](copy.deepcopy(model)), x) for side in sides]


def clock_us(calls: list[Call], device: str, rounds: int, repeats: int) -> list[float]:
    """Each call's median, over rounds in which every side runs a few times in turn."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, found in zip(calls, times, strict=True):
            call()
            wait()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            wait()
            found.append((time.perf_counter() - start) * 1e6 / repeats)
    return [statistics.median(found) for found in times]


def show(name: str, sides: list[str], times: list[float]) -> None:
    ours = dict(zip(sides, times, strict=True)).get("oxidnn")
    cells = [
        f"{side} {us:.1f} us" + (f" ({us / ours:.2f}x ours)" if ours and side != "oxidnn" else "")
        for side, us in zip(sides, times, strict=True)
    ]
    print(f"{name:16}", ", ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help="default: call, and all of the device's")
    parser.add_argument("--device", choices=list(CASES), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--untuned", action="store_true", help="let no side tune, as is always so on the CPU")
    parser.add_argument("--winograd", action="store_true", help="allow oxidnn Winograd's method, on the CPU")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    cases, device = CASES[args.device], args.device
    if unknown := set(args.cases) - {"call", *cases}:
        parser.error(f"{', '.join(sorted(unknown))}: the cases are call, {', '.join(cases)}")
    torch.backends.cudnn.benchmark = device == "cuda" and not args.untuned
    oxidnn.torch.allow_winograd(args.winograd)
    print(torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads")

    for name in args.cases or ["call", *cases]:
        sides = ["pytorch", "oxidnn"] if args.no_compile or name == "call" else ["pytorch", "compiled", "oxidnn"]
        if name == "call":
            x = torch.randn(1, 8, 2, 2).to(device, torch.float16 if device == "cuda" else torch.float32)
            w = x.new_ones(8, 8, 1, 1)
            calls: list[Call] = [partial(it.conv2d, x, w) for it in (torch.nn.functional, oxidnn.torch.functional)]
            show(name, sides, clock_us(calls, device, args.rounds, 1000))
            continue
        case = cases[name]
        calls = model_calls(case, device, sides)
        if case.graph:
            show(name, sides, [time_us(call, 1 if case.training else 2) for call in calls])
        else:
            show(name, sides, clock_us(calls, device, args.rounds, 1 if case.training and device == "cpu" else 5))


if __name__ == "__main__":
    main()
