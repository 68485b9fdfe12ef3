#!/usr/bin/env python3
"""Time attention on oxidnn and by the fastest route that PyTorch has, on the shapes of real models.

    bench/attention.py --device cuda
    bench/attention.py --device cpu --threads 1 --dtype float32
    bench/attention.py --memory

Each pass is checked against float32 first. A GPU's times are those of a CUDA graph. A CPU's are the least of many calls
that take turns with PyTorch's, on fewer samples, heads and tokens.
"""

import argparse
import json
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gpu_timer import time_us
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import oxidnn.torch.functional

Call = Callable[[], list[Tensor]]


class Case(NamedTuple):
    # Samples, heads, key heads, queries and keys.
    gpu: tuple[int, int, int, int, int]
    cpu: tuple[int, int, int, int, int]
    size: int
    mask: str | None = None
    trains: bool = False


CASES = {
    "vit-b": Case((64, 12, 12, 197, 197), (1, 12, 12, 197, 197), 64, trains=True),
    "swin-t-windows": Case((4096, 3, 3, 49, 49), (64, 3, 3, 49, 49), 32, "bias", trains=True),
    "bert-padded": Case((32, 12, 12, 512, 512), (2, 2, 2, 512, 512), 64, "padding", trains=True),
    "whisper-encoder": Case((8, 12, 12, 1500, 1500), (1, 2, 2, 750, 750), 64, trains=True),
    "gpt2": Case((16, 12, 12, 1024, 1024), (1, 2, 2, 1024, 1024), 64, "causal", trains=True),
    "llama-8b": Case((2, 32, 8, 4096, 4096), (1, 4, 1, 512, 512), 128, "causal", trains=True),
    "dit-xl": Case((32, 16, 16, 256, 256), (1, 8, 8, 256, 256), 72, trains=True),
    "sd-self": Case((2, 8, 8, 4096, 4096), (1, 2, 2, 1024, 1024), 40),
    "sd-cross": Case((2, 8, 8, 4096, 77), (1, 8, 8, 1024, 77), 40),
    "sd-middle": Case((2, 8, 8, 256, 256), (1, 8, 8, 256, 256), 160),
    "sdxl-self": Case((2, 10, 10, 4096, 4096), (1, 2, 2, 1024, 1024), 64),
    "flux": Case((1, 24, 24, 4608, 4608), (1, 2, 2, 576, 576), 128),
    "vae-middle": Case((1, 1, 1, 16384, 16384), (1, 1, 1, 512, 512), 512),
    "llama-8b-decode": Case((16, 32, 8, 1, 4096), (1, 32, 8, 1, 1024), 128),
}
BACKENDS = {
    "cpu": [SDPBackend.FLASH_ATTENTION],
    "cuda": [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION],
}
# The most that a result may differ from float32's, in root mean squares of that.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def draw(case: Case, device: str, dtype: torch.dtype) -> tuple[list[Tensor], Tensor | None]:
    """q, k, v and dy, with the heads inside the tokens, and the mask."""
    batch, heads, key_heads, queries, keys = case.cpu if device == "cpu" else case.gpu
    lengths = [(queries, heads), (keys, key_heads), (keys, key_heads), (queries, heads)]
    tensors = [torch.randn(batch, *it, case.size, device=device, dtype=dtype).transpose(1, 2) for it in lengths]
    if case.mask == "bias":
        return tensors, torch.randn(1, heads, queries, keys, device=device, dtype=dtype)
    if case.mask == "padding":
        used = torch.linspace(keys / 4, keys, batch, device=device).view(batch, 1, 1, 1)
        return tensors, torch.arange(keys, device=device) < used
    return tensors, None


def run(
    attend: Callable[..., Tensor], case: Case, tensors: list[Tensor], mask: Tensor | None, trains: bool
) -> list[Tensor]:
    q, k, v = (it.detach().requires_grad_(trains) for it in tensors[:3])
    y = attend(q, k, v, mask, is_causal=case.mask == "causal", enable_gqa=q.shape[1] != k.shape[1])
    return [y, *(torch.autograd.grad(y, [q, k, v], tensors[3]) if trains else ())]


def on_backend(backend: SDPBackend, call: Call) -> list[Tensor]:
    with sdpa_kernel(backend):
        return call()


def works(call: Call) -> bool:
    try:
        call()
    except RuntimeError:
        return False
    return True


def error_of(results: list[Tensor], case: Case, tensors: list[Tensor], mask: Tensor | None) -> float:
    """On the first and the last sample, since PyTorch may store the scores in float32."""
    worst = 0.0
    for sample in {0, len(tensors[0]) - 1}:
        inputs = [it[sample : sample + 1].float() for it in tensors]
        terms = mask if mask is None else mask.float() if mask.is_floating_point() else mask[sample : sample + 1]
        wanted = run(functional.scaled_dot_product_attention, case, inputs, terms, len(results) > 1)
        for found, right in zip(results, wanted, strict=True):
            error = ((found[sample] - right[0]).norm() / right.norm()).nan_to_num(torch.inf)
            worst = max(worst, error.item())
    return worst


def least_us(calls: dict[str, Call], repeats: int) -> dict[str, float]:
    times = dict.fromkeys(calls, float("inf"))
    for _ in range(repeats):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name] = min(times[name], 1e6 * (time.perf_counter() - start))
    return times


def show_memory(dtype: torch.dtype) -> None:
    """The most GPU memory that a causal training step of Llama 3 8B's layer takes, besides its inputs."""
    print(f"{'tokens':>8}{'peak MiB':>10}{'results MiB':>13}")
    for tokens in (4096, 16384, 65536):
        case = CASES["llama-8b"]._replace(gpu=(1, 32, 8, tokens, tokens))
        tensors, _ = draw(case, "cuda", dtype)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        results = run(oxidnn.torch.functional.scaled_dot_product_attention, case, tensors, None, True)
        peak = torch.cuda.max_memory_allocated() - before
        print(f"{tokens:>8}{peak / 2**20:>10.1f}{sum(it.nbytes for it in results) / 2**20:>13.1f}")
        del results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=list(BACKENDS), default="cuda")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], help="float32 on a CPU, else bfloat16")
    parser.add_argument("--threads", type=int, help="for a CPU")
    parser.add_argument("--repeats", type=int, default=100, help="for a CPU")
    parser.add_argument("--flash", action="store_true", help="compare only with PyTorch's flash attention")
    parser.add_argument("--memory", action="store_true", help="time nothing, and show how a GPU's memory grows")
    parser.add_argument("--json", type=Path, help="also write a row for each pass here")
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype or ("float32" if options.device == "cpu" else "bfloat16"))
    torch.set_num_threads(options.threads or torch.get_num_threads())
    warnings.simplefilter("ignore")
    if options.memory:
        show_memory(dtype)
        return

    rows: list[dict[str, Any]] = []
    print(f"{'case':<18}{'pass':<10}{'oxidnn us':>12}{'PyTorch us':>12}{'speed-up':>10}  route")
    for name in options.cases or CASES:
        case = CASES[name]
        tensors, mask = draw(case, options.device, dtype)
        for trains in [False, True][: 1 + case.trains]:
            ours = partial(run, oxidnn.torch.functional.scaled_dot_product_attention, case, tensors, mask, trains)
            error = error_of(ours(), case, tensors, mask)
            if error > TOLERANCES[dtype]:
                raise SystemExit(f"{name}: oxidnn's results are off by {error:.1e}")
            theirs = partial(run, functional.scaled_dot_product_attention, case, tensors, mask, trains)
            backends = [SDPBackend.FLASH_ATTENTION] if options.flash else BACKENDS[options.device]
            routes = {it.name.lower(): partial(on_backend, it, theirs) for it in backends}
            calls: dict[str, Call] = {route: call for route, call in routes.items() if works(call)}
            if not calls:
                print(f"{name:<18}PyTorch has no such route")
                continue
            calls["oxidnn"] = ours
            on_cpu = options.device == "cpu"
            times = least_us(calls, options.repeats) if on_cpu else {it: time_us(call) for it, call in calls.items()}
            own = times.pop("oxidnn")
            route = min(times, key=times.__getitem__)
            which = "training" if trains else "forward"
            rows.append({"case": name, "pass": which, "time_us": own, "routes": times, "ratio": times[route] / own})
            print(f"{name:<18}{which:<10}{own:>12.1f}{times[route]:>12.1f}{times[route] / own:>9.2f}x  {route}")
    ratios = [row["ratio"] for row in rows]
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")
    if options.json:
        options.json.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
