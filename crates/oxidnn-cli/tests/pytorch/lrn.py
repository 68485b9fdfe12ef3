"""Local response normalisation and its gradient."""

import torch
import torch.nn.functional as F
from recording import random, save


def cross(x, size):
    """PyTorch's even windows lean back, and MIOpen's forward."""
    return F.local_response_norm(x.flip(1), size, 2, 0.75, 0.5).flip(1)


def within(x, size):
    squares = F.pad(x * x, [(size - 1) // 2, size // 2] * 2)
    return x * (0.5 + 2 * F.avg_pool2d(squares, size, 1)) ** -0.75


def recordings():
    for layer in [cross, within]:
        for size in [3, 4]:
            x, dy = random(1, 5, 3, 4), random(1, 5, 3, 4)
            y = layer(x, size)
            tensors = dict(x=x, y=y, dy=dy, dx=torch.autograd.grad(y, x, dy)[0])
            yield f"lrn -n 1 -c 5 -H 3 -W 4 -m {layer.__name__} -N {size} -A 2 -K 0.5", tensors


save(__file__, recordings())
