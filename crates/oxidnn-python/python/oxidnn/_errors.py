"""Bad arguments."""


class ArgumentError(ValueError, RuntimeError):
    """An argument is out of range, or does not agree with another. Nothing has been written.

    It is a `ValueError` as NumPy's users expect, and a `RuntimeError` as PyTorch's do.
    """

    __module__ = "oxidnn"


def checked_axis(axis: int, rank: int) -> int:
    """An axis as counted from the front."""
    if not -rank <= axis < rank:
        raise IndexError(f"the axis must be from {-rank} to {rank - 1}, got {axis}")
    return axis % rank
