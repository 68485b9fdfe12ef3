"""The seven fusion modes, with both kinds of batch norm."""

import torch.nn.functional as F
from recording import random, save

CHAINS = ["cbna", "cna", "na", "cn", "cba", "ca", "cb"]
SHAPE = "-n 2 -c 2 -H 3 -W 2 -k 3 -y 2 -x 1 -m 8 -A 0.25 --epsilon 0.125 --residual full"


def recordings():
    for mode, chain in enumerate(CHAINS):
        for spatial in (0, 1) if "n" in chain else (1,):
            tensors = {"x": random(2, 2, 3, 2), "w": random(3, 2, 2, 1), "bias": random(3)}
            y = tensors["x"]
            if "c" in chain:
                y = F.conv2d(y, tensors["w"], tensors["bias"] if "b" in chain else None)
            if "n" in chain:
                seen = y if spatial else y.flatten(1)
                scale, bias, mean, variance = (random(seen.shape[1]).detach() for _ in range(4))
                y = F.batch_norm(seen, mean, variance.abs_(), scale, bias, eps=0.125).view(y.shape)
                prefix = "norm_" if "c" in chain else ""
                tensors |= {f"{prefix}scale": scale, f"{prefix}bias": bias}
                tensors |= {"running_mean": mean, "running_variance": variance}
            tensors["residual"] = random(*y.shape)
            y = y + tensors["residual"]
            tensors["y"] = F.leaky_relu(y, 0.25) if "a" in chain else y
            yield f"CBAInfer {SHAPE} -F {mode} -M {spatial}", tensors


save(__file__, recordings())
