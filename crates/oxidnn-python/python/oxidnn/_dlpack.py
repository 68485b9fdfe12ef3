"""Taking arrays from other libraries, and giving them results."""

import sys
from typing import Any, Protocol, TypeVar

from ._errors import ArgumentError
from ._native import Array

# DLPack's number for the default stream, by its number for the device: CUDA is 2, ROCm 10 and CUDA's managed memory 13.
_DEFAULT_STREAMS = {2: 1, 10: 0, 13: 1}


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=SupportsDLPack)


def adopt(name: str, array: Any) -> Array:
    """A view of the array's memory, or of a copy if that has negative strides or is misaligned or byte-swapped."""
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name} must be a NumPy array or a DLPack tensor, got {type(array).__name__}")
    if hasattr(array, "is_neg") and array.is_neg():
        raise ArgumentError(f"{name} is negated lazily, which DLPack cannot say: call resolve_neg() first")
    numpy = sys.modules.get("numpy")
    # NumPy's view of managed memory names a GPU, but NumPy neither has streams nor takes a GPU's results.
    is_numpy = numpy is not None and isinstance(array, numpy.ndarray)
    if is_numpy and not (array.dtype.isnative and array.flags.aligned):
        # DLPack has no byte order, and counts strides in whole elements.
        array = array.astype(array.dtype.newbyteorder("="))
    stream = None if is_numpy else _DEFAULT_STREAMS.get(array.__dlpack_device__()[0])
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = array.__dlpack__(stream=stream)
    view = Array.adopt(capsule, is_numpy)
    if view is not None:
        return view
    copy = getattr(array, "copy", None) or getattr(array, "clone", None)
    if copy is None:
        raise ArgumentError(f"{name} must be aligned for its type, and its strides must not be negative")
    return adopt(name, copy())


def shape_of(name: str, array: SupportsDLPack) -> tuple[int, ...]:
    return adopt(name, array).description[1]


def imported(result: Array, first: ArrayT) -> ArrayT:
    """The result as an array of the library that `first` is from."""
    converted: ArrayT = _importer(first)(result)
    return converted


def _importer(array: Any) -> Any:
    """Its library's `from_dlpack`. Without one, the result stays a bare DLPack tensor."""
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__().from_dlpack
    libraries = (sys.modules.get(kind.__module__.partition(".")[0]) for kind in type(array).__mro__)
    return next((library.from_dlpack for library in libraries if library and hasattr(library, "from_dlpack")), _same)


def _same(array: Array) -> Array:
    return array
