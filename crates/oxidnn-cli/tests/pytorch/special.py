"""The other scripts again, with a NaN, an infinity or a subnormal number in some of the inputs."""

import math
import re
import runpy
from pathlib import Path

import recording

SCRIPTS = "bnorm conv fusion gemm getitem losses lrn norm optimisers pointwise pool reduce rnn softmax"
VALUES = [math.nan, math.inf, -math.inf, 2.0**-140]
# A recording of at most this many numbers is kept for every value, and a larger one for one of them.
SMALL = 100

# The lines for which a value is left out. docs/numerics.md lists where oxidnn differs from PyTorch on purpose.
LEFT_OUT = [
    ("^activ.* -m (5|7|10)|^tensoropint8", math.isnan),
    ("^activ.* -m 6|adam|^softmargin|^bnorm.* -f 3", math.isinf),
    # In the last two, the script's own stand-ins spread it: a softmax over padding, and an identity matrix.
    ("^dropout|^multimargin|^ctc|^rnn.* -p 1", lambda value: not math.isfinite(value)),
]


def record(value):
    found = []
    recording.planted, recording.save = value, lambda _, recordings: found.extend(recordings)
    for script in SCRIPTS.split():
        runpy.run_path(str(Path(__file__).with_name(f"{script}.py")))
    return found


def holds(tensors, value):
    return any(
        tensor.double().isclose(tensor.double().new_tensor(value), 0, 0, True).any() for tensor in tensors.values()
    )


def recordings():
    for turn, value in enumerate(VALUES):
        for index, attempts in enumerate(zip(*(record(value) for _ in range(4)), strict=True)):
            command, tensors = next((it for it in attempts if holds(it[1], value)), attempts[0])
            has_turn = index % len(VALUES) == turn or sum(tensor.numel() for tensor in tensors.values()) <= SMALL
            left_out = any(re.search(lines, command) and applies(value) for lines, applies in LEFT_OUT)
            if has_turn and holds(tensors, value) and not left_out:
                yield command, tensors


save = recording.save
save(__file__, list(recordings()))
