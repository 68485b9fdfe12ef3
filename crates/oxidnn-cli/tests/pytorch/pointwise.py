"""Activations, gated linear units, tensor ops, dropout, PReLU, RoPE and concatenation."""

import torch
import torch.nn.functional as F
from recording import as_input, random, save

ACTIVATIONS = {
    "0": lambda x: x + 0,
    "1": torch.sigmoid,
    "2 -A 0.5 -B 2": lambda x: 2 * torch.tanh(x / 2),
    "3": F.relu,
    "4": F.softplus,
    "5": torch.abs,
    "6 -A 3 -B 0.5 -G 2.5": lambda x: (3 + x / 2) ** 2.5,
    "7 -A 1.5": lambda x: x.clamp(0, 1.5),
    "8 -A 0.25": lambda x: F.leaky_relu(x, 0.25),
    "9 -A 2": lambda x: F.elu(x, 2),
    "10 -A -1 -B 2": lambda x: x.clamp(-1, 2),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "mish": F.mish,
    "hardswish": F.hardswish,
}

GATES = [(0, "sigmoid", torch.sigmoid), (1, "silu", F.silu), (-1, "gelu", F.gelu)]


def both_ways(x, y):
    dy = random(*y.shape)
    return dict(x=x, y=y, dy=dy, dx=torch.autograd.grad(y, x, dy)[0])


def formulas():
    for mode, function in ACTIVATIONS.items():
        # Off the corners, where MIOpen's choice of slope is not PyTorch's.
        x = as_input(torch.arange(-8, 8).double() / 2 + 0.125)
        yield f"activ --shape 16 -m {mode}", both_ways(x, function(x))

    for axis, name, gate in GATES:
        x = random(2, 4, 6)
        a, b = x.chunk(2, axis)
        yield f"glu -D 2x4x6 -R {axis} --gate {name} --in_layout NWC -F 0", both_ways(x, a * gate(b))

    for number, function in enumerate([torch.add, torch.mul, torch.minimum, torch.maximum], 2):
        a, b, old = random(2, 1, 4), random(3, 1), random(2, 3, 4)
        tensors = {"a": a, "b": b, "c.before": old, "c": function(2 * a, -0.5 * b) + 3 * old}
        yield f"tensorop --shape 2x3x4 --a 2x1x4 --b 3x1 -o {number} -A 2 -B -0.5 -G 3", tensors
    x = random(2, 3, 4)
    yield "tensorop --shape 2x3x4 -o 0 -v 2.5", {"c": torch.full_like(x, 2.5)}
    yield "tensorop --shape 2x3x4 -o 1 -v 2.5", {"c.before": x, "c": 2.5 * x}
    y = (100 * x).round().clamp(-128, 127)
    yield "tensoropint8 --shape 2x3x4 --in_layout NWC -o 6 --a 2x3x4,fp16 -A 100", dict(x=x, y=y)


def layers():
    for flags, layer, noise in [("", F.dropout, (2, 3, 2, 2)), (" --noise_shape 2x3x1x1", F.dropout2d, (2, 3, 1, 1))]:
        x = (random(2, 3, 2, 2).detach() + 3).requires_grad_()
        y = layer(x, 0.25)
        mask = y[..., : noise[2], : noise[3]] != 0
        yield f"dropout -d 2,3,2,2 -p 0.25 -e 1{flags}", both_ways(x, y) | {"mask": mask}

    for count in (1, 3):
        x, weight, dy = random(2, 3, 4), random(count), random(2, 3, 4)
        y = F.prelu(x, weight)
        dx, dweight = torch.autograd.grad(y, (x, weight), dy)
        tensors = dict(x=x, weight=weight, y=y, dy=dy, dx=dx, dweight=dweight)
        yield f"prelu -D 2x3x4 -P {count} --in_layout NWC -F 0", tensors

    x, cos, sin = random(2, 2, 2, 4), random(2, 2, 4), random(2, 2, 4)
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    yield "rope -X 2x2x2x4 -F 0", both_ways(x, x * cos + turned * sin) | dict(cos=cos, sin=sin)

    parts, dy = [random(2, length, 2) for length in (1, 0, 3)], random(2, 4, 2)
    y = torch.cat(parts, 1)
    tensors = dict(y=y, dy=dy)
    for i, (part, gradient) in enumerate(zip(parts, torch.autograd.grad(y, parts, dy), strict=True)):
        tensors |= {f"x{i}": part, f"dx{i}": gradient}
    yield "cat -1 2x1x2 -2 2x0x2 -3 2x3x2,NWC -d 1 -F 0", tensors


save(__file__, [*formulas(), *layers()])
