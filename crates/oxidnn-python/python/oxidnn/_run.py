"""Running any registered op on arrays. Names, shapes and types are all checked by the op's own registration."""

import dataclasses
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from ._dlpack import ArrayT, SupportsDLPack, adopt, imported
from ._errors import ArgumentError
from ._native import Array, Plan
from ._plans import plan_for
from ._request import Described

PerAxis = int | Sequence[int]

_NUMPY_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_NUMPY_NAMES |= {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
_OWN_NAMES = {theirs: ours for ours, theirs in _NUMPY_NAMES.items()}
# These change from call to call, so they are no part of a plan.
_COUNTERS = ("seed", "offset", "step")


@dataclasses.dataclass(frozen=True)
class Like:
    """A packed tensor without data: a result that the op cannot infer, or one that it writes only if asked.

    By default it has the type of the first array, and is channels-last if that is.
    """

    shape: Sequence[int]
    dtype: Any = None
    channels_last: bool | None = None


Tensors = Mapping[str, SupportsDLPack | Like | None]


def ops() -> dict[str, tuple[str, ...]]:
    """The name of every op that `run` takes, and the names of its settings."""
    return {name: tuple(settings) for name, settings in Plan.registered()}


def run(op: str, tensors: Tensors, /, *, scalars: Mapping[str, float] | None = None, **settings: Any) -> dict[str, Any]:
    """Runs an op, or its pass as `NAME.PASS`, and returns all that it writes by name.

    No argument is changed: an array that the op updates comes back as a new one. A tensor that is `None` is left out.
    """
    results = launch(op, tensors, tuple((scalars or {}).items()), **settings)
    first = next(tensor for tensor in tensors.values() if tensor is not None and not isinstance(tensor, Like))
    return {name: imported(result, first) for name, result in results.items()}


def evaluate(op: str, first: ArrayT, tensors: Tensors, /, **settings: Any) -> ArrayT:
    """Runs an op with one result, and returns that as an array of the library that `first` is from."""
    adopt(next(iter(tensors)), first)
    (result,) = launch(op, tensors, **settings).values()
    return imported(result, first)


def launch(
    op: str, tensors: Tensors, /, defaults: Iterable[tuple[str, float]] = (), **settings: Any
) -> dict[str, Array]:
    """`run`, with the scalars as pairs and the results as bare DLPack tensors."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    arrays = {name: adopt(name, tensor) for name, tensor in given.items() if not isinstance(tensor, Like)}
    if not arrays:
        raise ArgumentError(f"{op} needs at least one array, which gives it its device, got none")
    first = next(iter(arrays.values()))
    described = [(name, *array.description) for name, array in arrays.items()]
    described += [_describe(name, like, first) for name, like in given.items() if isinstance(like, Like)]

    scalars = dict(defaults)
    counters = [(name, _counter(name, scalars.pop(name))) for name in _COUNTERS if name in scalars]
    frozen = {name: _hashable(value) for name, value in (settings | {"defaults": scalars.items()}).items()}
    try:
        plan = plan_for(op, first.device, None, None, tuple(described), **frozen)
        return dict(plan.evaluate(list(arrays.items()), counters))
    except ArgumentError as error:
        raise ArgumentError(re.sub(r"\b(fp|bf)\d\d\b", lambda it: _NUMPY_NAMES.get(it[0], it[0]), str(error))) from None


def per_axis(value: PerAxis) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, Iterable) else (value,)


def _counter(name: str, value: Any) -> int:
    if not (hasattr(value, "__index__") and 0 <= value < 2**64):
        raise ArgumentError(f"the {name} must be a whole number from 0 to 2^64 - 1, got {value!r}")
    return int(value)


class _Struct(dict[str, Hashable]):
    """Nested settings, which can be part of a plan's key."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


def _hashable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _Struct({name: _hashable(field) for name, field in value.items()})
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(_hashable, value)) if isinstance(value, Iterable) and not isinstance(value, str) else value


def _describe(name: str, like: Like, first: Array) -> Described:
    dtype, _, model, _ = first.description
    if like.dtype is not None:
        # A string, a scalar type of NumPy, or a dtype of NumPy or PyTorch.
        given = getattr(like.dtype, "__name__", str(like.dtype)).removeprefix("torch.")
        dtype = _OWN_NAMES.get(given, given)
    shape = tuple(like.shape)
    if any(length < 0 for length in shape):
        raise ArgumentError(f"the shape of {name} must not be negative, got {shape}")
    order = list(range(len(shape)))
    if len(model) > 2 and 0 < model[1] < model[2] if like.channels_last is None else like.channels_last:
        order = [*order[:1], *order[2:], *order[1:2]]
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * max(shape[axis], 1)
    return name, dtype, shape, tuple(strides), 0
