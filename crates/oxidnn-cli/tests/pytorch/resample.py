"""Padding and resizing, and the later additions to the element-wise ops."""

import torch
import torch.nn.functional as F
from recording import as_input, random, save

LINEAR = {3: "linear", 4: "bilinear", 5: "trilinear"}
# At 26 to 22 and at 4 to 41, fp32 rounding decides which input is the nearest.
SIZES = [((1, 1, 26), (22,)), ((1, 1, 4), (41,)), ((1, 2, 3, 5), (7, 2)), ((1, 1, 2, 1, 3), (3, 2, 1))]


def joined(numbers):
    return "x".join(map(str, numbers))


def both_ways(x, y):
    dy = random(*y.shape)
    return dict(x=x, y=y, dy=dy, dx=torch.autograd.grad(y, x, dy)[0])


def paddings():
    for mode in ("constant", "reflect", "replicate", "circular"):
        for shape, before, after in [((2, 1, 3), (2,), (1,)), ((1, 2, 2, 4), (1, 0), (1, 3))]:
            x = random(*shape)
            widths = [width for pair in zip(before[::-1], after[::-1], strict=True) for width in pair]
            y = F.pad(x, widths, mode, *([2.5] if mode == "constant" else []))
            flags = f"--before {joined(before)} --after {joined(after)} -m {mode}"
            yield f"pad -D {joined(shape)} {flags}{' --value 2.5' * (mode == 'constant')} -F 0", both_ways(x, y)


def resizings():
    for shape, size in SIZES:
        modes = {
            "nearest": dict(mode="nearest"),
            "nearest_exact": dict(mode="nearest-exact"),
            "linear": dict(mode=LINEAR[len(shape)]),
            "linear_align_corners": dict(mode=LINEAR[len(shape)], align_corners=True),
        }
        for name, options in modes.items():
            # In f64, PyTorch would choose other inputs than it does for a model. These sums are exact in fp32.
            x = random(*shape).to(torch.float32 if name.startswith("nearest") else torch.float64)
            y = F.interpolate(x, size, **options).double()
            yield f"resize -D {joined(shape)} --size {joined(size)} -m {name} -F 0", both_ways(x, y)


def element_wise():
    x = as_input(torch.arange(-8, 8).double() / 2)
    yield "activ --shape 16 -m hardsigmoid", both_ways(x, F.hardsigmoid(x))
    for number, function in [(7, torch.sub), (8, torch.div)]:
        a, b, old = random(2, 1, 4), torch.tensor([[0.0], [-0.75], [1.25]]).double(), random(2, 3, 4)
        tensors = {"a": a, "b": b, "c.before": old, "c": function(2 * a, -0.5 * b) + 3 * old}
        yield f"tensorop --shape 2x3x4 --a 2x1x4 --b 3x1 -o {number} -A 2 -B -0.5 -G 3", tensors


save(__file__, [*paddings(), *resizings(), *element_wise()])
