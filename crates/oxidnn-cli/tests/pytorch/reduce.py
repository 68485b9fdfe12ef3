"""Reductions and selection."""

import torch
from recording import as_input, random, save

AXES = (0, 2)
OPS = [
    lambda x: x.sum(AXES),
    lambda x: x.prod(2).prod(0),
    lambda x: x.amin(AXES),
    lambda x: x.amax(AXES),
    lambda x: x.abs().amax(AXES),
    lambda x: x.mean(AXES),
    lambda x: torch.linalg.vector_norm(x, 1, AXES),
    lambda x: torch.linalg.vector_norm(x, 2, AXES),
]


def recordings():
    for code, op in enumerate(OPS):
        x, old = random(2, 3, 4, 2), random(3, 2)
        yield (
            f"reduce -D 2,3,4,2 -R 0,2 -O {code} -N 1 -A 0.5 -B 2",
            {"x": x, "y.before": old, "y": op(x) / 2 + 2 * old},
        )

    x = random(5, 3, 8).round()
    rows = x.transpose(0, 1).flatten(1)
    for code, (y, indices) in {2: rows.min(1), 3: rows.max(1), 4: rows.abs().max(1)}.items():
        yield f"reducefp64 --input 5x3x8,1x5x15 -R 0,2 -O {code} -N 1 -I 1", dict(x=x, y=y, indices=indices)
    yield "reducecalculation -X 5x3x8 -R 2", dict(x=x, y=x.sum(2))
    yield "reducecalculation -X 5x3x8 -R 1 -O 1", dict(x=x, y=x.prod(1))
    yield "reduceextreme -X 5x3x8 -R 0 -O 1", dict(x=x, indices=x.argmin(0))
    yield "reduceextreme -X 5x3x8 -R 2 -O 4", dict(x=x, y=x.amax(2), indices=x.argmax(2))

    # Distinct values, since PyTorch does not say which of equal ones it names.
    x = as_input(torch.randperm(60).double().reshape(3, 4, 5) - 30)
    for axis, k in [(0, 1), (1, 3), (-1, 5)]:
        y, indices = x.kthvalue(k, axis)
        yield f"kthvalue -D 3x4x5 -d {axis} -k {k} -c 0", dict(x=x, y=y, indices=indices)


save(__file__, recordings())
