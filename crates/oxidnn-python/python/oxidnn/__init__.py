"""Deep-learning primitives for NVIDIA GPUs and CPUs.

The functions here take NumPy arrays or any DLPack tensors. `oxidnn.torch` has the PyTorch layers, and `convert`.
"""

from . import _native
from ._errors import ArgumentError
from ._functions import (
    avg_pool,
    batch_norm_inference,
    conv,
    conv_backward_data,
    conv_backward_weights,
    dropout,
    glu,
    group_norm,
    layer_norm,
    log_softmax,
    max_pool,
    rms_norm,
    softmax,
)

__version__ = _native.VERSION
__all__ = [
    "ArgumentError",
    "avg_pool",
    "batch_norm_inference",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "dropout",
    "glu",
    "group_norm",
    "layer_norm",
    "log_softmax",
    "max_pool",
    "rms_norm",
    "softmax",
]
