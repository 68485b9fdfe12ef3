#!/usr/bin/env python3
"""Look for cliffs: time random, plausible calls on PyTorch and under `oxidnn.torch.enable()`, and list the worst.

    bench/cliffs.py --device cuda --calls 300 --seed 7

Each call is checked against float32, and then timed forward, and forward and backward together. A GPU's times are those
of a CUDA graph, in bf16. A call that oxidnn hands back is counted as PyTorch's, and is not timed.
"""

import argparse
import json
import math
import os
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gpu_timer import time_us
from models import clock_us, errors, is_accurate
from torch import Tensor, nn

import oxidnn.torch

Shape = tuple[int, ...]
Draw = tuple[nn.Module, Shape]

BATCHES = (1, 2, 8, 32, 128)
CHANNELS = (1, 3, 16, 24, 32, 58, 64, 96, 116, 128, 256, 320, 512, 1024, 2048)
PLANES = ((7, 7), (14, 14), (17, 17), (28, 28), (35, 35), (56, 56), (60, 60), (128, 128), (224, 224), (1080, 1920))
ROWS = (10, 49, 77, 128, 197, 384, 768, 1000, 1500, 4096, 32000, 50257)
FEATURES = (96, 320, 384, 768, 1024, 1280, 3072, 4096, 11008)
# Smaller inputs would time only the launch.
ELEMENTS = {"cuda": range(1 << 17, 1 << 26), "cpu": range(1 << 14, 1 << 21)}
LONG_CALL_US = 60
MOST_PRODUCTS = {"cuda": 1 << 37, "cpu": 1 << 29}


def image(rng: random.Random) -> Shape:
    return rng.choice(BATCHES), rng.choice(CHANNELS), *rng.choice(PLANES)


def signal(rng: random.Random) -> Shape:
    return rng.choice(BATCHES), rng.choice(CHANNELS), rng.choice((96, 500, 3000, 16000, 160000))


def tokens(rng: random.Random) -> Shape:
    return rng.choice(BATCHES), rng.choice((1, 77, 197, 1024, 3136)), rng.choice(ROWS)


def convolution(rng: random.Random) -> Draw:
    shape = rng.choice((image, image, image, signal))(rng)
    groups = rng.choice((1, 1, 1, math.gcd(shape[1], 32), shape[1]))
    filters = rng.choice(CHANNELS) if groups == 1 else shape[1]
    taps, stride = rng.choice((1, 1, 3, 3, 5, 7)), rng.choice((1, 1, 2))
    kinds = (nn.Conv1d, nn.Conv2d) if rng.random() < 0.9 else (nn.ConvTranspose1d, nn.ConvTranspose2d)
    layer = kinds[len(shape) - 3](shape[1], filters, taps, stride, taps // 2, groups=groups, bias=rng.random() < 0.5)
    return layer, shape


class Gram(nn.Module):  # type: ignore[misc]
    """A batch of products, as in attention that is written out."""

    def forward(self, x: Tensor) -> Tensor:
        return x @ x.mT


def product(rng: random.Random) -> Draw:
    if rng.random() < 0.2:
        return Gram(), (rng.choice(BATCHES) * 12, rng.choice((49, 64, 197, 512)), rng.choice((32, 40, 64, 128)))
    inputs, outputs = rng.choice(FEATURES), rng.choice((*FEATURES, 1000, 32000, 50257))
    return nn.Linear(inputs, outputs, bias=rng.random() < 0.7), (*tokens(rng)[:2], inputs)


def channel_norm(rng: random.Random) -> Draw:
    shape = image(rng)
    channels = shape[1]
    batch_norms = (nn.BatchNorm2d(channels), nn.BatchNorm2d(channels).eval())
    others = (nn.InstanceNorm2d(channels), nn.GroupNorm(math.gcd(channels, 32), channels))
    return rng.choice(batch_norms + others), shape


def row_op(rng: random.Random) -> Draw:
    shape = tokens(rng)
    layers = [nn.LayerNorm(shape[-1]), nn.RMSNorm(shape[-1]), nn.Softmax(-1), nn.LogSoftmax(-1), nn.GLU()]
    return rng.choice(layers[: len(layers) - shape[-1] % 2]), shape


def channel_softmax(rng: random.Random) -> Draw:
    return rng.choice((nn.Softmax, nn.LogSoftmax))(1), image(rng)


def pooling(rng: random.Random) -> Draw:
    if rng.random() < 0.25:
        size, stride = rng.choice(((2, 2), (4, 4), (25, 1), (80, 40)))
        return rng.choice((nn.MaxPool1d, nn.AvgPool1d))(size, stride), signal(rng)
    size, stride = rng.choice(((2, 2), (3, 2), (3, 1), (5, 1), (5, 3), (13, 1)))
    return rng.choice((nn.MaxPool2d, nn.AvgPool2d))(size, stride, (size - 1) // 2), image(rng)


def adaptive_pooling(rng: random.Random) -> Draw:
    return rng.choice((nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d))(rng.choice((1, 2, 3, 6, 7))), image(rng)


KINDS = (convolution,) * 4 + (product, channel_norm, row_op, pooling) * 2 + (channel_softmax, adaptive_pooling)


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def sliced(x: Tensor) -> Tensor:
    return torch.cat([x, x], 1)[:, : x.shape[1]]


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "packed": lambda x: x,
    "channels last": channels_last,
    "a slice of channels": sliced,
}


class Call(NamedTuple):
    layer: nn.Module
    shape: Shape
    layout: str

    def __str__(self) -> str:
        mode = "" if self.layer.training else ".eval()"
        return f"{self.layer}{mode} on {'x'.join(map(str, self.shape))}, {self.layout}"


def is_plausible(layer: nn.Module, shape: Shape, device: str) -> bool:
    if isinstance(layer, nn.Linear):
        rows = math.prod(shape[:-1])
        largest = max(layer.weight.numel(), rows * max(layer.weight.shape))
        return largest in ELEMENTS[device] and rows * layer.weight.numel() <= MOST_PRODUCTS[device]
    if isinstance(layer, Gram):
        return shape[0] * shape[1] * max(shape[1:]) in ELEMENTS[device]
    if not isinstance(layer, nn.modules.conv._ConvNd):
        return math.prod(shape) in ELEMENTS[device]
    positions = math.prod(shape) // shape[1]
    largest = positions * max(layer.in_channels, layer.out_channels)
    return largest in ELEMENTS[device] and positions * layer.weight.numel() <= MOST_PRODUCTS[device]


def draw_calls(count: int, seed: int, device: str) -> Iterator[Call]:
    rng = random.Random(seed)
    for _ in range(count):
        kind = rng.choice(KINDS)
        with torch.device("meta"):
            layer, shape = next(it for it in iter(partial(kind, rng), None) if is_plausible(*it, device))
        yield Call(layer, shape, rng.choices(list(LAYOUTS), (4, 4 if len(shape) == 4 else 1, 1))[0])


def forward(layer: nn.Module, x: Tensor) -> list[Tensor]:
    with torch.no_grad():
        return [layer(x)]


def both_ways(layer: nn.Module, x: Tensor, dy: Tensor) -> list[Tensor]:
    # A leaf that outlived the call would tie the backward pass to the stream that first used it.
    x = x.detach().requires_grad_()
    y = layer(x)
    return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], dy.to(y.dtype))]


def measure(call: Call, device: str) -> Iterator[dict[str, Any]]:
    """A row for each direction."""
    layer: Any = call.layer.to_empty(device=device)
    getattr(layer, "reset_parameters", lambda: None)()
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    x = LAYOUTS[call.layout](torch.randn(call.shape, device=device, dtype=dtype))
    dy = torch.randn_like(forward(layer.to(dtype), x)[0])
    # Some releases of PyTorch get the gradient of a padded, channels-last mean wrong.
    exact = both_ways(layer.float(), x.float().contiguous(), dy.contiguous())
    if not isinstance(layer, nn.BatchNorm2d):
        layer.to(dtype)
    if call.layout == "channels last" and x.dim() == 4:
        layer.to(memory_format=torch.channels_last)
    for name, run in {"forward": partial(forward, layer, x), "both ways": partial(both_ways, layer, x, dy)}.items():
        theirs = run()
        with oxidnn.torch.enable():
            ours = run()
            report = oxidnn.torch.report()
        row: dict[str, Any] = {"call": str(call), "pass": name, "taken": report.taken, "declined": report.declined}
        row["errors"] = [errors(found, exact[: len(found)]) for found in (ours, theirs)]
        if report.taken:
            row["pytorch_us"], row["oxidnn_us"] = times_us(run, device)
        yield row


def times_us(run: Callable[[], object], device: str) -> list[float]:
    if device == "cpu":
        return clock_us(run, [nullcontext, oxidnn.torch.enable], device, rounds=5, repeats=2)
    # Starting a graph takes some microseconds, which short calls must share among many.
    calls = 3 if time_us(run, calls=1, replays=2) > LONG_CALL_US else 20
    theirs = time_us(run, calls)
    with oxidnn.torch.enable():
        return [theirs, time_us(run, calls)]


def ratio(row: dict[str, Any]) -> float:
    return float(row["pytorch_us"] / row["oxidnn_us"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--calls", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--worst", type=int, default=15, help="how many passes to list")
    parser.add_argument("--rows", type=Path, help="write every pass to this new file, as JSON lines")
    args = parser.parse_args()
    if args.rows and args.rows.exists():
        parser.error(f"--rows must name a new file, but {args.rows} exists")
    torch.backends.cudnn.allow_tf32 = False
    oxidnn.torch.compile_in_background(False)

    rows = []
    # Each row is written at once, since a run that has to compile its kernels takes minutes and may be cut short.
    with open(args.rows or os.devnull, "w") as file:
        for call in draw_calls(args.calls, args.seed, args.device):
            for row in measure(call, args.device):
                rows.append(row)
                print(json.dumps(row), file=file, flush=True)
    if wrong := [row for row in rows if not is_accurate(*row["errors"])]:
        sys.exit("\n".join(f"{it['call']}: {it['pass']}: our errors and PyTorch's are {it['errors']}" for it in wrong))
    timed = sorted((row for row in rows if row["taken"]), key=ratio)
    if not timed:
        sys.exit("oxidnn took none of the calls")
    for row in timed[: args.worst]:
        print(f"{ratio(row):5.2f}x {row['pytorch_us']:9.1f} {row['oxidnn_us']:9.1f} us  {row['call']}: {row['pass']}")
    mean, slower = statistics.geometric_mean(map(ratio, timed)), sum(ratio(row) < 0.9 for row in timed)
    print(f"oxidnn took {len(timed)} of {len(rows)} passes: geometric mean {mean:.2f}x, {slower} under 0.9x")


if __name__ == "__main__":
    main()
