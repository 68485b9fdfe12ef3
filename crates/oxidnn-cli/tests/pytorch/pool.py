"""Pooling and its gradient."""

import torch
import torch.nn.functional as F
from recording import random, save

SQUARE = "-y 3 -x 3 -v 2 -u 2 -p 1 -q 1"
INDICES = dict(return_indices=True)

# The input's shape, flags, and the same layer in PyTorch.
LAYERS = [
    ((2, 2, 6, 7), SQUARE, lambda x: F.max_pool2d(x, 3, 2, 1, **INDICES)),
    ((1, 2, 6, 8), f"{SQUARE} --ceil_mode 1", lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, **INDICES)),
    (
        (1, 2, 7, 6),
        "-y 2 -v 3 --dilation_h 2 -q 1",
        lambda x: F.max_pool2d(x, (2, 3), (3, 1), (0, 1), (2, 1), **INDICES),
    ),
    ((1, 2, 11), "-x 4 -u 3 -q 2 --dilation_w 2", lambda x: F.max_pool1d(x, 4, 3, 2, 2, **INDICES)),
    ((1, 1, 4, 3, 5), "-Z 2 -s 2 -o 1 -y 2", lambda x: F.max_pool3d(x, (2, 2, 3), (2, 1, 1), (1, 0, 0), **INDICES)),
    ((1, 2, 5, 7), "--adaptive 1 --output 1x2x3x4", lambda x: F.adaptive_max_pool2d(x, (3, 4), **INDICES)),
    ((1, 2, 6, 7), f"{SQUARE} -m avg", lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)),
    ((1, 2, 6, 8), f"{SQUARE} -m avg_in --ceil_mode 1", lambda x: F.avg_pool2d(x, 3, 2, 1, True)),
    ((1, 1, 5), "-x 2 -u 2 -q 1 -m avg --ceil_mode 1", lambda x: F.avg_pool1d(x, 2, 2, 1, True, False)),
    ((1, 1, 3, 4, 4), "-o 1 -p 1 -m avg_in", lambda x: F.avg_pool3d(x, 3, 1, (1, 1, 0))),
    ((1, 2, 3, 7), "--adaptive 1 --output 1x2x5x3 -m avg", lambda x: F.adaptive_avg_pool2d(x, (5, 3))),
    ((2, 3, 3, 4), "--adaptive 1 -m avg_in", lambda x: F.adaptive_avg_pool2d(x, 1)),
]


def recordings():
    for shape, flags, layer in LAYERS:
        x = random(*shape)
        result = layer(x)
        tensors = dict(zip(["y", "indices"], result if isinstance(result, tuple) else [result], strict=False))
        dy = random(*tensors["y"].shape)
        (dx,) = torch.autograd.grad(tensors["y"], x, dy)
        yield f"pool --input {'x'.join(map(str, shape))} {flags} -M 1", dict(x=x, dy=dy, dx=dx, **tensors)


save(__file__, recordings())
