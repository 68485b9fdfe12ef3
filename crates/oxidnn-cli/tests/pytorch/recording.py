"""Records PyTorch's results in f64, for the test that checks our references against them.

Each script here writes the .jsonl file of the same name. Those are committed, so the tests need no PyTorch.
"""

import json
from pathlib import Path

import torch

torch.manual_seed(0)


def random(*shape):
    """Signed multiples of 1/8, which every float type holds exactly."""
    return (torch.randint(-16, 17, shape).double() / 8).requires_grad_()


def save(script, recordings):
    """Writes each (driver line, tensors by operand name) beside `script`."""
    with Path(script).with_suffix(".jsonl").open("w") as file:
        for command, tensors in recordings:
            values = {name: [float(f"{v:.9g}") for v in t.flatten().tolist()] for name, t in tensors.items()}
            print(
                json.dumps({"command": f"MIOpenDriver {command}", "tensors": values}, separators=(",", ":")), file=file
            )
