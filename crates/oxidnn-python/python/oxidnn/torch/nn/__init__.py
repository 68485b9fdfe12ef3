"""The modules of `torch.nn` that oxidnn runs. Each is a subclass of PyTorch's, with its arguments and its state."""

import typing

from .. import _activations
from .._activations import *
from . import _convolutions, _norms, _others, _pools, _recurrent
from ._convolutions import *
from ._norms import *
from ._others import *
from ._pools import *
from ._recurrent import *

# Type checkers take the public names from the imports.
if not typing.TYPE_CHECKING:
    _SOURCES = (_activations, _convolutions, _norms, _others, _pools, _recurrent)
    __all__ = sorted(name for source in _SOURCES for name in source.__all__ if not name.islower())
