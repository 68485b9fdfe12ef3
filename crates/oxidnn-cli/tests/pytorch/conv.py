"""Convolution, its gradients and its epilogue."""

import torch
import torch.nn.functional as F
from recording import random, save

NHWC = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"

# Flags, the shapes of x and w, and the same layer in PyTorch.
LAYERS = [
    ("-n 2 -c 3 -H 5 -W 6 -k 2 -y 3 -x 2 -p 1", (2, 3, 5, 6), (2, 3, 3, 2), lambda *a: F.conv2d(*a, padding=(1, 0))),
    (
        f"-n 1 -c 4 -H 7 -W 8 -k 6 -g 2 -u 2 -v 3 -l 2 -p 2 -q 1 {NHWC}",
        (1, 4, 7, 8),
        (6, 2, 3, 3),
        lambda *a: F.conv2d(*a, (2, 3), (2, 1), (2, 1), 2),
    ),
    (
        "-n 1 -c 2 -H 4 -W 5 -k 2 -g 2 -y 4 -x 2 -p 1 --pad_end_h 2 --pad_end_w 1",
        (1, 2, 4, 5),
        (2, 1, 4, 2),
        lambda *a: F.conv2d(*a, padding="same", groups=2),
    ),
    ("-_ 1 -n 2 -c 2 -W 11 -k 3 -v 2 -j 2 -q 3", (2, 2, 11), (3, 2, 3), lambda *a: F.conv1d(*a, 2, 3, 2)),
    (
        "-_ 3 -n 1 -c 2 --in_d 4 -H 3 -W 4 -k 2 --fil_d 2 -y 3 -x 1 --conv_stride_d 2 --pad_d 1 -p 1 --dilation_d 2",
        (1, 2, 4, 3, 4),
        (2, 2, 2, 3, 1),
        lambda *a: F.conv3d(*a, (2, 1, 1), (1, 1, 0), (2, 1, 1)),
    ),
    (
        "-m trans -n 2 -c 4 -H 3 -W 2 -k 6 -g 2 -u 2 -v 3 -p 1 -Y 1 -X 2",
        (2, 4, 3, 2),
        (4, 3, 3, 3),
        lambda *a: F.conv_transpose2d(*a, (2, 3), (1, 0), (1, 2), 2),
    ),
    (
        "-m trans -_ 1 -n 1 -c 2 -W 5 -k 3 -v 2 -j 4 -q 2 -X 3",
        (1, 2, 5),
        (2, 3, 3),
        lambda *a: F.conv_transpose1d(*a, 2, 2, 3, 1, 4),
    ),
]

ACTIVATIONS = {
    "sigmoid": torch.sigmoid,
    "tanh --activation_alpha 0.5 --activation_beta 2": lambda x: 2 * torch.tanh(x / 2),
    "relu": F.relu,
    "softplus": F.softplus,
    "abs": torch.abs,
    "power --activation_beta 0.5 --activation_gamma 1.5": lambda x: F.relu(1 + x / 2) ** 1.5,
    "clipped_relu": F.relu6,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "clamp": F.hardtanh,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "mish": F.mish,
    "hardswish": F.hardswish,
}


def recordings():
    for flags, x_shape, w_shape, layer in LAYERS:
        x, w = random(*x_shape), random(*w_shape)
        bias = random(layer(x, w, None).shape[1])
        y = layer(x, w, bias)
        dy = random(*y.shape)
        dx, dw, db = torch.autograd.grad(y, (x, w, bias), dy)
        yield f"conv {flags} -b 1", dict(x=x, w=w, bias=bias, y=y, dy=dy, dx=dx, dw=dw, db=db)

    epilogue = "--epilogue_scale channel --epilogue_bias position --epilogue_residual full --alpha 0.5 --beta 2"
    for flags, function in ACTIVATIONS.items():
        x, w, scale, bias = random(2, 2, 4), random(2, 2, 2), random(2, 1), random(1, 2, 3)
        residual, old = random(2, 2, 3), random(2, 2, 3)
        y = function(0.5 * scale * F.conv1d(x, w) + bias - residual + 2 * old)
        tensors = {"x": x, "w": w, "scale": scale, "bias": bias, "residual": residual, "y.before": old, "y": y}
        yield f"conv -_ 1 -n 2 -c 2 -W 4 -k 2 -x 2 -F 1 {epilogue} --residual_scale -1 --activation {flags}", tensors


save(__file__, recordings())
