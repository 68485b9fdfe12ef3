"""Tensors with no elements, for the ops that PyTorch allows them in."""

import torch
import torch.nn.functional as F
from recording import random, save

NO_FAULT = {"status.before": torch.zeros(1), "status": torch.zeros(1)}


def both_ways(function, **shapes):
    inputs = {name: random(*shape) for name, shape in shapes.items()}
    y = function(*inputs.values())
    dy = random(*y.shape)
    gradients = torch.autograd.grad(y, list(inputs.values()), dy, materialize_grads=True)
    return inputs | {"y": y, "dy": dy} | {f"d{name}": it for name, it in zip(inputs, gradients, strict=True)}


def layers():
    tensors = both_ways(F.conv2d, x=(0, 2, 4, 4), w=(3, 2, 3, 3), bias=(3,))
    yield "conv -n 0 -c 2 -H 4 -W 4 -k 3 -b 1", tensors | {"db": tensors["dbias"]}

    running = {"running_mean": random(2).detach(), "running_variance": random(2).detach().abs()}
    before = {f"{name}.before": tensor.clone() for name, tensor in running.items()}
    tensors = both_ways(
        lambda x, *a: F.batch_norm(x, *running.values(), *a, True), x=(0, 2, 3, 3), scale=(2,), bias=(2,)
    )
    for flags in ["-F 1 -r 1", "-b 1"]:
        yield f"bnorm -n 0 -c 2 -H 3 -W 3 -m 1 {flags}", tensors | before | running

    affine = {"weight": (4,), "bias": (4,)}
    yield "layernorm -X 0x4 -m 1 -F 0", both_ways(lambda x, *a: F.layer_norm(x, (4,), *a), x=(0, 4), **affine)
    tensors = both_ways(lambda x, *a: F.group_norm(x, 2, *a), x=(0, 4, 3), **affine)
    yield "groupnorm --shape 0x4x3 -g 2 -m 1 -F 0", tensors
    yield "pool --input 0x2x4x4 -m avg_in", both_ways(lambda x: F.avg_pool2d(x, 3, 1), x=(0, 2, 4, 4))
    yield "softmax --shape 3x0", both_ways(lambda x: x.softmax(1), x=(3, 0))
    yield "activ --shape 3x0", both_ways(F.relu, x=(3, 0))
    yield "glu -D 0x4 -R 1 -F 0", both_ways(F.glu, x=(0, 4))
    yield "prelu -D 0x3x2 -P 3 -F 0", both_ways(F.prelu, x=(0, 3, 2), weight=(3,))
    yield "lrn -n 0 -c 2 -H 2 -W 2 -m cross", both_ways(lambda x: F.local_response_norm(x, 5), x=(0, 2, 2, 2))
    index = torch.zeros(0, dtype=torch.long)
    yield "getitem -N 3x2 -D 0", both_ways(lambda x: x[index], x=(3, 2)) | {"index0": index} | NO_FAULT


def sums():
    a, b, old = random(1, 2, 0), random(1, 0, 3), random(1, 2, 3)
    yield "gemm -m 2 -k 0 -n 3 -B 2", {"a": a, "b": b, "c.before": old, "c": old.baddbmm(a, b, beta=2)}
    x = random(0, 3)
    for code, y in {0: x.sum(0), 1: x.prod(0), 5: x.mean(0), 6: x.norm(1, 0), 7: x.norm(2, 0)}.items():
        yield f"reduce -D 0,3 -R 0 -O {code}", dict(x=x, y=y)
    for reduction in ["sum", "mean"]:
        y = F.soft_margin_loss(x, x.detach(), reduction=reduction)
        yield f"softmarginloss -D 0x3 -R {reduction}", dict(x=x, target=x, y=y)


save(__file__, [*layers(), *sums()])
