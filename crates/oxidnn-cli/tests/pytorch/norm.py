"""Layer, RMS and group norm, in both directions."""

import torch
import torch.nn.functional as F
from recording import random, save

EPS = 0.125


def layer(x, weight=None, bias=None, residual=0, axes=1):
    return torch.native_layer_norm(x + residual, x.shape[-axes:], weight, bias, EPS)


def rms(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight, EPS), None, (x.square().mean(-1) + EPS).rsqrt()


def group(x, weight, bias, groups, activation=lambda y: y):
    y, mean, rstd = torch.native_group_norm(x, weight, bias, *x.shape[:2], x[0, 0].numel(), groups, EPS)
    return activation(y), mean, rstd


def record(command, function, options, **shapes):
    inputs = {name: random(*shape) for name, shape in shapes.items()}
    y, mean, rstd = function(**inputs, **options)
    dy = random(*y.shape)
    gradients = {
        f"d{name}": it for name, it in zip(inputs, torch.autograd.grad(y, list(inputs.values()), dy), strict=True)
    }
    results = {"y": y, "rstd": rstd, "dy": dy} | ({} if mean is None else {"mean": mean})
    return f"{command} -e {EPS} -F 0", inputs | results | gradients


image = {"x": (2, 6, 2, 3), "weight": (6,), "bias": (6,)}
save(
    __file__,
    [
        record("layernorm -X 3x2x5 -m 0", layer, {}, x=(3, 2, 5)),
        record("layernorm -X 3x2x5 -o 1 -m 1", layer, {"axes": 2}, x=(3, 2, 5), weight=(2, 5), bias=(2, 5)),
        record("addlayernorm -X 4x7 -m 3", layer, {}, x=(4, 7), residual=(4, 7), weight=(7,), bias=(7,)),
        record("t5layernorm -X 2x3x6 -m 5", rms, {}, x=(2, 3, 6), weight=(6,)),
        record("t5layernorm -X 3x6 -m 4", rms, {}, x=(3, 6)),
        record("groupnorm -n 2 -c 6 -D 0 -H 2 -W 3 -g 2 -m 1", group, {"groups": 2}, **image),
        record("groupnorm --shape 2x6x2x3 -g 6 -m 1", group, {"groups": 6}, **image),
        record(
            "groupnorm --shape 2x6x2x3 -g 3 -m 1 -L NHWC --activation silu",
            group,
            {"groups": 3, "activation": F.silu},
            **image,
        ),
    ],
)
