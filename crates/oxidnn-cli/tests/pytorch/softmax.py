"""Softmax and log-softmax, in both directions."""

import torch
from recording import random, save

CASES = [
    ("-n 2 -c 5 -H 2 -W 3 -m 1", (2, 5, 2, 3), 1, 1),
    ("-n 2 -c 3 -H 2 -W 2 -m 0 -L NHWC", (2, 3, 2, 2), 1, 3),
    ("--shape 3x2x7 --axis -1", (3, 2, 7), 2, 2),
    ("--shape 3x2x4 --axis 0 --axis_count 2", (3, 2, 4), 0, 1),
]


def record():
    for flags, shape, first, last in CASES:
        for algorithm, function in [(1, torch.softmax), (2, torch.log_softmax)]:
            x, dy, old = random(*shape), random(*shape), random(*shape)
            y = function(x.flatten(first, last), first).reshape(shape)
            (dx,) = torch.autograd.grad(y, x, dy)
            yield f"softmax {flags} -a {algorithm} -F 1 -A 2 -B 0.5", {"x": x, "y.before": old, "y": 2 * y + old / 2}
            yield f"softmax {flags} -a {algorithm} -F 2", {"y": y, "dy": dy, "dx": dx}


save(__file__, record())
