"""Matrix products."""

from recording import random, save


def recordings():
    for flags in ["", "-u 1 --lda 6", "-v 1 --ldc 9 --stride_c 40", "-C 1 -u 1 --ldb 7"]:
        a, b, old = random(2, 3, 4), random(2, 4, 5), random(2, 3, 5)
        tensors = {"a": a, "b": b, "c.before": old, "c": old.baddbmm(a, b, beta=2, alpha=-0.5)}
        yield f"gemm -b 2 -m 3 -k 4 -n 5 -A -0.5 -B 2 {flags}".strip(), tensors
    a, b = random(2, 3, 4), random(4, 5)
    yield "gemm --a 2x3x4 --b 4x5 --c 2x3x5", dict(a=a, b=b, c=a @ b)


save(__file__, recordings())
