"""Records PyTorch's results in f64, for the test that checks our references against them.

Each script here writes the .jsonl file of the same name. Those are committed, so the tests need no PyTorch.
"""

import json
import math
from pathlib import Path

import torch

torch.manual_seed(0)


# What special.py has planted in the inputs, if anything.
planted = None


def as_input(tensor):
    if planted is not None and tensor.numel() and torch.rand(()) < 0.5:
        tensor.view(-1)[torch.randint(tensor.numel(), ())] = planted
    return tensor.requires_grad_()


def random(*shape):
    """Signed multiples of 1/8, which every float type holds exactly."""
    return as_input(torch.randint(-16, 17, shape).double() / 8)


def spell(value):
    """Nine digits, or the name of a value that JSON lacks."""
    return float(f"{value:.9g}") if math.isfinite(value) else str(value)


def save(script, recordings):
    """Writes each (driver line, tensors by operand name) beside `script`."""
    with Path(script).with_suffix(".jsonl").open("w") as file:
        for command, tensors in recordings:
            values = {name: [spell(v) for v in t.flatten().tolist()] for name, t in tensors.items()}
            print(
                json.dumps({"command": f"MIOpenDriver {command}", "tensors": values}, separators=(",", ":")), file=file
            )
