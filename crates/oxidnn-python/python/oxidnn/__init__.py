"""Deep-learning primitives for NVIDIA and AMD GPUs and for CPUs.

The functions here take NumPy arrays or any DLPack tensors. `oxidnn.torch` has the PyTorch layers, and `convert`.
"""

import typing

from . import _functions, _native
from ._errors import ArgumentError as ArgumentError
from ._functions import *
from ._run import Like as Like
from ._run import ops as ops
from ._run import run as run

__version__ = _native.VERSION

# Type checkers take the public names from the imports.
if not typing.TYPE_CHECKING:
    __all__ = ["ArgumentError", "Like", "ops", "run", *_functions.__all__]
