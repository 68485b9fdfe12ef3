"""One call on arrays.

Each function reads arrays in place, on the CPU or a GPU, and returns new arrays of the first one's library. It releases
the GIL, and returns when the work is done. Images are `[batch, channels, spatial...]` with one to three spatial axes,
whatever the strides. Each function only names a registered op, its tensors and its settings, and `run` does the rest.
"""

from . import indexing, losses, norms, pointwise, pooling, products, recurrent, reductions
from .indexing import *
from .losses import *
from .norms import *
from .pointwise import *
from .pooling import *
from .products import *
from .recurrent import *
from .reductions import *

__all__: list[str] = []
__all__ += indexing.__all__
__all__ += losses.__all__
__all__ += norms.__all__
__all__ += pointwise.__all__
__all__ += pooling.__all__
__all__ += products.__all__
__all__ += recurrent.__all__
__all__ += reductions.__all__
