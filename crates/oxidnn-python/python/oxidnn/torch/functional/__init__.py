"""The functions of `torch.nn.functional` that oxidnn runs, with PyTorch's signatures, results and gradients.

They take float32, float16 and bfloat16. Anything else is an error, never a fallback.
"""

from torch.nn import functional as _theirs

from .._strict import strict as _strict
from ._attention import scaled_dot_product_attention
from ._convolutions import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from ._dropout import dropout
from ._linear import fused_linear, int_mm, linear, matmul, scaled_matmul
from ._pools import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)

batch_norm = _strict(_theirs.batch_norm)
ctc_loss = _strict(_theirs.ctc_loss)
glu = _strict(_theirs.glu)
group_norm = _strict(_theirs.group_norm)
instance_norm = _strict(_theirs.instance_norm)
layer_norm = _strict(_theirs.layer_norm)
log_softmax = _strict(_theirs.log_softmax)
rms_norm = _strict(_theirs.rms_norm)
softmax = _strict(_theirs.softmax)

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "ctc_loss", "dropout", "fused_linear", "glu",
    "group_norm", "instance_norm", "int_mm", "layer_norm", "linear", "log_softmax", "matmul", "max_pool1d",
    "max_pool2d", "max_pool3d", "rms_norm", "scaled_dot_product_attention", "scaled_matmul", "softmax",
]  # fmt: skip
