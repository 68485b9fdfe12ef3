#!/usr/bin/env python3
"""Time whole models on eager PyTorch and under `oxidnn.torch.enable()`, side by side.

    bench/models.py --device cuda
    bench/models.py --device cpu resnet50-nhwc call
    bench/models.py --compile

Both sides have default settings. On a GPU, inference is in bf16, and training is a forward and a backward pass under
autocast. Each model is first checked against float32. It is then timed by the clock, with the sides taking turns, and
on a GPU also under a CUDA graph. "call" is the host's time for one tiny convolution.

With --compile, the sides are `torch.compile` and its back end "oxidnn", with frozen weights in inference. Each side of
each model has a process. On a GPU they all compile at once, and are then timed one at a time.

This Python needs oxidnn, PyTorch, torchvision and transformers, and for a GPU's models timm and diffusers.
"""

import argparse
import copy
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from gpu_timer import time_us
from networks import COMPILED_CPU_CASES, COMPILED_GPU_CASES, CPU_CASES, GPU_CASES, Case
from torch import Tensor, nn

import oxidnn.torch

Call = Callable[[], object]
Side = Callable[[], AbstractContextManager[object]]

# Our error against float32 may be this many times PyTorch's in the same type, plus a few roundings of float32.
ERROR_RATIO = 2
LEAST_ERROR = 1e-4
BACKENDS = ("inductor", "oxidnn")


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


def build(case: Case, device: str) -> tuple[nn.Module, list[Tensor]]:
    """The model and its inputs, which are the same in every process."""
    torch.manual_seed(0)
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    with torch.device(device):
        model = case.build().train(case.training)
        inputs = [torch.randn(shape, dtype=dtype) for shape in case.inputs]
    model.to(dtype=torch.float32 if case.training else dtype, memory_format=layout)
    return model, [x.contiguous(memory_format=layout) if x.dim() == 4 else x for x in inputs]


def prepare(case: Case, device: str) -> tuple[nn.Module, list[Tensor], list[Tensor]]:
    """The model, its inputs, and what a step gives in float32."""
    model, inputs = build(case, device)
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


def cells_of(times: dict[str, list[float]]) -> list[str]:
    return [f"{how} {a / 1e3:7.2f} {b / 1e3:7.2f} ms {a / b:5.2f}x" for how, (a, b) in times.items()]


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
    calls = f"{report.taken} of {report.taken + report.declined} calls"
    print(f"{name:24}", *cells_of(times), calls, sep="   ", flush=True)
    return {how: a / b for how, (a, b) in times.items()}


def peak_mib(case: Case, is_enabled: bool) -> tuple[float, float]:
    """What a fresh process holds once it has the model, and the most that a few steps add. It needs Linux."""

    def status(field: str) -> float:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    model, inputs = build(case, "cpu")
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = status("VmRSS")
    with oxidnn.torch.enable() if is_enabled else nullcontext():
        for _ in range(5):
            step(model, inputs)
    return before, status("VmHWM") - before


def show_memory(name: str, case: Case, rounds: int) -> None:
    """The allocator's state differs from process to process, so each figure is a median."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        sides = [list(processes.map(partial(peak_mib, case), [is_enabled] * rounds)) for is_enabled in (False, True)]
    (base, theirs), (_, ours) = (map(statistics.median, zip(*side, strict=True)) for side in sides)
    print(f"{name:24}   steps add {theirs:5.0f} {ours:5.0f} MiB to {base:.0f}", flush=True)


def show_first_steps(name: str, case: Case, device: str) -> None:
    """What the first step takes, and how long it is until oxidnn has all of its kernels."""
    model, inputs = build(case, device)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start, ends = time.perf_counter(), []
    is_compiling = True
    while is_compiling:
        with oxidnn.torch.enable():
            step(model, inputs)
            is_compiling = any("being compiled" in (it.reason or "") for it in oxidnn.torch.report().calls)
        wait()
        ends.append(time.perf_counter() - start)
    print(f"{name}: the first step took {ends[0]:.1f} s, and step {len(ends)} had all kernels after {ends[-1]:.1f} s")


class CompiledSide:
    """One model under one back end. A process has one, and the methods run there."""

    call: Callable[[], list[Tensor]]
    device: str

    @classmethod
    def compile(cls, case: Case, backend: str, args: argparse.Namespace, folder: str) -> float:
        """Returns the seconds that the first step took."""
        if args.cold:
            for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "OXIDNN_CACHE_DIR"):
                os.environ[variable] = tempfile.mkdtemp(dir=folder)
        oxidnn.torch.allow_winograd(args.winograd)
        import_module("torch._inductor.config").freezing = not case.training  # type: ignore[attr-defined]
        model, inputs = build(case, args.device)
        cls.call, cls.device = partial(step, torch.compile(model, backend=backend), inputs), args.device
        start = time.perf_counter()
        cls.call()
        torch.cuda.empty_cache()
        return time.perf_counter() - start

    @classmethod
    def check(cls, exact: list[Tensor]) -> list[float]:
        return errors([it.cpu() for it in cls.call()], exact)

    @classmethod
    def clock(cls) -> float:
        return clock_us(cls.call, [nullcontext], cls.device, 1, 5 if cls.device == "cuda" else 2)[0]

    @classmethod
    def on_gpu(cls) -> tuple[float, float]:
        """The peak of its memory in bytes, and its time under a CUDA graph."""
        torch.cuda.reset_peak_memory_stats()
        cls.call()
        return torch.cuda.max_memory_allocated(), time_us(cls.call, calls=1)

    @staticmethod
    def summary() -> str:
        ops = oxidnn.torch.report().compiled
        return f"{sum(it.reason is None for it in ops)} of {len(ops)} ops"


def time_sides(
    name: str, exact: list[Tensor], sides: list[ProcessPoolExecutor], args: argparse.Namespace
) -> dict[str, float]:
    """Prints most of a row, and returns the ratio for each method of timing."""
    theirs, ours = (side.submit(CompiledSide.check, exact).result() for side in sides)
    if not is_accurate(ours, theirs):
        sys.exit(f"{name}: oxidnn's errors are {ours}, but Inductor's are {theirs}")
    rounds = [[side.submit(CompiledSide.clock).result() for side in sides] for _ in range(args.rounds)]
    times = {"clock": [statistics.median(found) for found in zip(*rounds, strict=True)]}
    others = [sides[1].submit(CompiledSide.summary).result()]
    if args.device == "cuda":
        peaks, in_graph = zip(*(side.submit(CompiledSide.on_gpu).result() for side in sides), strict=True)
        times["graph"] = list(in_graph)
        others.append("peak {:.0f} {:.0f} MiB".format(*(peak / 2**20 for peak in peaks)))
    print(f"{name:24}", *cells_of(times), *others, sep="   ", end="   ")
    return {how: a / b for how, (a, b) in times.items()}


def time_compiled(cases: dict[str, Case], args: argparse.Namespace) -> Iterator[dict[str, float]]:
    """On a CPU, only one model's processes live at a time, to spare its memory."""
    context = multiprocessing.get_context("spawn")
    for batch in [list(cases)] if args.device == "cuda" else [[name] for name in cases]:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            sides = {name: [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in BACKENDS] for name in batch}
            compiling = {
                name: [
                    side.submit(CompiledSide.compile, cases[name], backend, args, folder)
                    for side, backend in zip(sides[name], BACKENDS, strict=True)
                ]
                for name in batch
            }
            exact = {name: [it.detach().cpu() for it in prepare(cases[name], args.device)[2]] for name in batch}
            torch.cuda.empty_cache()
            seconds = {name: [it.result() for it in futures] for name, futures in compiling.items()}
            for name in batch:
                yield time_sides(name, exact[name], sides[name], args)
                print("first step {:.0f} {:.0f} s".format(*seconds[name]), flush=True)
                for side in sides[name]:
                    side.shutdown(wait=False)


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
    parser.add_argument("--compile", action="store_true", help="time the two back ends of torch.compile")
    parser.add_argument("--cold", action="store_true", help="with --compile, start every side with empty caches")
    parser.add_argument("--winograd", action="store_true", help="allow oxidnn Winograd's method, on the CPU")
    parser.add_argument("--memory", action="store_true", help="show each side's peak on the CPU, and time nothing")
    parser.add_argument("--first-steps", action="store_true", help="time only the start of a model under enable()")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    on_gpu, on_cpu = (COMPILED_GPU_CASES, COMPILED_CPU_CASES) if args.compile else (GPU_CASES, CPU_CASES)
    cases = on_gpu if args.device == "cuda" else on_cpu
    known = list(cases) if args.compile else ["call", *cases]
    if unknown := set(args.cases) - set(known):
        parser.error(f"{', '.join(sorted(unknown))}: the cases are {', '.join(known)}")
    oxidnn.torch.allow_winograd(args.winograd)
    oxidnn.torch.compile_in_background(args.first_steps)
    where = torch.cuda.get_device_name() if args.device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{where}; PyTorch {torch.__version__}; each pair of times is PyTorch's and then oxidnn's")

    names = args.cases or known
    chosen = {name: cases[name] for name in names if name != "call"}
    if args.memory:
        for name, case in chosen.items():
            show_memory(name, case, args.rounds)
        return
    if args.first_steps:
        for name, case in chosen.items():
            show_first_steps(name, case, args.device)
        return
    if "call" in names:
        time_call(args.device, args.rounds)
    ratios = list(time_compiled(chosen, args) if args.compile else (time_model(*it, args) for it in chosen.items()))
    for how in ratios[0] if ratios else ():
        print(f"geometric mean, {how}: {statistics.geometric_mean(it[how] for it in ratios):.2f}x")


if __name__ == "__main__":
    main()
