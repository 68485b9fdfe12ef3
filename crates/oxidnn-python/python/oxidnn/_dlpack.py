"""Running an op on other libraries' arrays."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any, Protocol, TypeVar

from ._errors import ArgumentError
from ._native import Array
from ._plans import plan_for
from ._request import Described, Scalars

# DLPack's number for the default stream, by its number for the device: CUDA is 2, and ROCm is 10.
_DEFAULT_STREAMS = {2: 1, 10: 0}


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=SupportsDLPack)
Inputs = Mapping[str, SupportsDLPack | None]


def adopt(name: str, array: Any) -> Array:
    """A view of the array's memory, or of a copy if that has negative strides or is misaligned or byte-swapped."""
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name} must be a NumPy array or a DLPack tensor, got {type(array).__name__}")
    if hasattr(array, "is_neg") and array.is_neg():
        raise ArgumentError(f"{name} is negated lazily, which DLPack cannot say: call resolve_neg() first")
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(array, numpy.ndarray) and not (array.dtype.isnative and array.flags.aligned):
        # DLPack has no byte order, and counts strides in whole elements.
        array = array.astype(array.dtype.newbyteorder("="))
    stream = _DEFAULT_STREAMS.get(array.__dlpack_device__()[0])
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = array.__dlpack__(stream=stream)
    view = Array.adopt(capsule)
    if view is not None:
        return view
    copy = getattr(array, "copy", None) or getattr(array, "clone", None)
    if copy is None:
        raise ArgumentError(f"{name} must be aligned for its type, and its strides must not be negative")
    return adopt(name, copy())


def shape_of(name: str, array: SupportsDLPack) -> tuple[int, ...]:
    return adopt(name, array).description[1]


def packed(name: str, like: SupportsDLPack, shape: tuple[int, ...]) -> Described:
    """Describes a result of the type of `like`, which is channels-last if that is."""
    dtype, _, model, _ = adopt(name, like).description
    if any(length < 0 for length in shape):
        raise ArgumentError(f"the shape of {name} must not be negative, got {shape}")
    order = list(range(len(shape)))
    if len(model) > 2 and 0 < model[1] < model[2]:
        order = [*order[:1], *order[2:], *order[1:2]]
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * max(shape[axis], 1)
    return name, dtype, shape, tuple(strides), 0


def evaluate(
    op: str,
    first: ArrayT,
    inputs: Inputs,
    result: Described | None = None,
    scalars: Scalars = (),
    **settings: Hashable,
) -> ArrayT:
    """Runs an op with one output, and returns that as an array of the library that `first` is from."""
    arrays = {name: adopt(name, array) for name, array in inputs.items() if array is not None or array is first}
    tensors = [(name, *array.description) for name, array in arrays.items()] + ([result] if result else [])
    views = list(arrays.values())
    (output,) = plan_for(op, views[0].device, None, None, tuple(tensors), **settings).evaluate(views, scalars)
    converted: ArrayT = _importer(first)(output)
    return converted


def _importer(array: Any) -> Any:
    """Its library's `from_dlpack`. Without one, the result stays a bare DLPack tensor."""
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__().from_dlpack
    libraries = (sys.modules.get(kind.__module__.partition(".")[0]) for kind in type(array).__mro__)
    return next((library.from_dlpack for library in libraries if library and hasattr(library, "from_dlpack")), _same)


def _same(array: Array) -> Array:
    return array
