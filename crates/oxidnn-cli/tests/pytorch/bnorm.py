"""Batch norm in training and in inference, both ways, plain and with a residual and an activation."""

import torch
import torch.nn.functional as F
from recording import random, save

# Flags, the shape of x, and the activation that follows a residual.
LAYERS = [
    ("-n 3 -c 2 -H 2 -W 3 -m 1", (3, 2, 2, 3), None),
    ("-n 2 -c 3 -H 2 -W 2 -m 1 --layout NHWC --residual 1 -f 3", (2, 3, 2, 2), F.relu),
    ("-n 4 -c 2 -H 2 -W 2 -m 0 --layout NHWC --residual 1 --activation silu", (4, 2, 2, 2), F.silu),
    ("-n 5 -c 3 --rank 2 -m 1", (5, 3), None),
    ("-n 3 -c 2 -W 3 --rank 3 -m 0", (3, 2, 3), None),
    ("-n 1 -c 2 -D 2 -H 2 -W 2 -m 1", (1, 2, 2, 2, 2), None),
]
# With this epsilon, the inverse deviations of these variances are exact in fp32.
EPSILON, VARIANCES = 0.125, torch.tensor([0.125, 0.875, 3.875]).double()


def recordings():
    for flags, shape, activation in LAYERS:
        x, residual, dy = random(*shape), random(*shape), random(*shape)
        # A norm for each activation is a spatial one with every position as a channel.
        seen = x.flatten(1) if "-m 0" in flags else x
        scale, bias, mean = (random(seen.shape[1]) for _ in range(3))
        mean, variance = mean.detach(), VARIANCES[torch.randint(3, mean.shape)]
        line = f"bnorm {flags} --epsilon {EPSILON}"
        for training in (True, False):
            running = {"running_mean": mean.clone(), "running_variance": variance.clone()}
            y, *saved = torch.native_batch_norm(seen, scale, bias, *running.values(), training, 0.25, EPSILON)
            y = activation(y.view(shape) + residual) if activation else y.view(shape)
            gradients = torch.autograd.grad(y, (x, scale, bias, residual), dy, materialize_grads=True)
            inputs = {"x": x, "scale": scale, "bias": bias} | ({"residual": residual} if activation else {})
            backward = inputs | {"dy": dy} | dict(zip(("dx", "dscale", "dbias", "dresidual"), gradients, strict=True))
            if training:
                saved = dict(zip(("saved_mean", "saved_inv_std"), saved, strict=True))
                before = {"running_mean.before": mean, "running_variance.before": variance}
                yield f"{line} -F 1 -s 1 -r 1 --momentum 0.25", inputs | before | running | saved | {"y": y}
                yield f"{line} -b 1", backward
                yield f"{line} -b 1 -s 1", backward | saved
            else:
                inverse = {"running_mean": mean, "running_inv_std": (variance + EPSILON).rsqrt()}
                yield f"{line} -F 2 -r 1", inputs | running | {"y": y}
                yield f"{line} -F 2 -r 1 -I 1", inputs | inverse | {"y": y}
                yield f"{line} -b 1 --frozen 1", backward | running


save(__file__, recordings())
