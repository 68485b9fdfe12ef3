"""The modules of `torch.nn` that oxidnn runs. Each is a subclass of PyTorch's, with its arguments and its state."""

import typing

# Saved models name each class by its file, so a class stays where it is.
from . import _convolutions, _norms, _others, _pools, _recurrent
from ._convolutions import *
from ._norms import *
from ._others import *
from ._pools import *
from ._recurrent import *

# Type checkers take the public names from the imports.
if not typing.TYPE_CHECKING:
    __all__ = sorted(name for source in (_convolutions, _norms, _others, _pools, _recurrent) for name in source.__all__)
