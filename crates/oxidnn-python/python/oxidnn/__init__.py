"""Deep-learning primitives for NVIDIA GPUs and CPUs.

The functions here take NumPy arrays or any DLPack tensors. `oxidnn.torch` has the PyTorch layers, and `convert`.
"""

import typing

from . import _functions, _native
from ._errors import ArgumentError as ArgumentError
from ._functions import *

__version__ = _native.VERSION

# Type checkers take the public names from the imports.
if not typing.TYPE_CHECKING:
    __all__ = ["ArgumentError", *_functions.__all__]
