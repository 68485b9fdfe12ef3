"""The functions of `torch.nn.functional` that oxidnn runs, with PyTorch's signatures, results and gradients.

They take float32, float16 and bfloat16 on the CPU and on NVIDIA GPUs. Anything else is an error, never a fallback.
"""

import typing

from .. import _activations
from .._activations import *
from . import _convolutions, _norms, _others, _pools
from ._convolutions import *
from ._norms import *
from ._others import *
from ._pools import *

# Type checkers take the public names from the imports.
if not typing.TYPE_CHECKING:
    _SOURCES = (_activations, _convolutions, _norms, _others, _pools)
    __all__ = sorted(name for source in _SOURCES for name in source.__all__ if name.islower())
