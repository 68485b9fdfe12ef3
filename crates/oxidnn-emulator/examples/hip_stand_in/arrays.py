"""Runs the Python package on arrays of DLPack's ROCm device. The argument is the path of the HIP runtime."""

import ctypes
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

import oxidnn

CPU, ROCM = 1, 10
GPU = 1
# Where a `DLManagedTensor` has the type and the number of its device.
DEVICE_OFFSET = 8

hip = ctypes.CDLL(sys.argv[1])
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Relabelled:
    """An array that claims another device. The stand-in's memory is the host's, so both sides can read it."""

    def __init__(self, array: Any, device: tuple[int, int]) -> None:
        self.array = array
        self.device = device

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(self, stream: int | None = None) -> Any:
        assert stream == (0 if self.device[0] == ROCM else None), "ROCm's default stream is 0, where CUDA's is 1"
        capsule = self.array.__dlpack__()
        (ctypes.c_int32 * 2).from_address(capsule_pointer(capsule, b"dltensor") + DEVICE_OFFSET)[:] = self.device
        return capsule


def upload(values: NDArray[np.float16]) -> Relabelled:
    address = ctypes.c_void_p()
    assert hip.hipSetDevice(GPU) == 0
    assert hip.hipMalloc(ctypes.byref(address), ctypes.c_size_t(values.nbytes)) == 0
    assert address.value
    memory = (ctypes.c_char * values.nbytes).from_address(address.value)
    memory.raw = values.tobytes()
    return Relabelled(np.frombuffer(memory, values.dtype).reshape(values.shape), (ROCM, GPU))


# Small integers, so that every sum is exact in fp16.
generator = np.random.default_rng(0)
x = generator.integers(-1, 2, (2, 32, 8, 8)).astype(np.float16)
w = generator.integers(-1, 2, (32, 32, 1, 1)).astype(np.float16)
y = oxidnn.conv(upload(x), upload(w))
assert y.__dlpack_device__() == (ROCM, GPU)
np.testing.assert_array_equal(np.from_dlpack(Relabelled(y, (CPU, 0))), np.einsum("nchw,kc->nkhw", x, w[:, :, 0, 0]))
print(f"right on hip:{GPU}")
