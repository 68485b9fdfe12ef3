"""Indexing and its gradient."""

import torch
from recording import random, save

# Flags, and the same selection in PyTorch.
SELECTIONS = [
    ("--dims 0", lambda x, i, j: x[i]),
    ("--dims 1 --slices 2x1x5x2", lambda x, i, j: x[:, i, 1:5:2]),
    ("--dims 1,2 --slices 0x1x3x1", lambda x, i, j: x[1:3, i, j]),
    ("--dims 0,2", lambda x, i, j: x[i, :, j]),
]


def recordings():
    for flags, select in SELECTIONS:
        x, i, j = random(3, 4, 5), torch.randint(-3, 3, (2, 3)), torch.randint(-5, 5, (2, 3))
        y = select(x, i, j)
        dy = random(*y.shape)
        tensors = dict(x=x, index0=i, index1=j, y=y, dy=dy, dx=torch.autograd.grad(y, x, dy)[0])
        yield f"getitem -N 3x4x5 -D 2x3 {flags}", {**tensors, "status.before": torch.zeros(1), "status": torch.zeros(1)}


save(__file__, recordings())
