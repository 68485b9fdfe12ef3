"""ATen's ops, described in terms of oxidnn's. Each result has the type and the strides that PyTorch gives it."""

from . import activations, attention, batch_norm, convolution, ctc, norms, pooling, products, recurrent, whole_attention

__all__ = [
    "activations",
    "attention",
    "batch_norm",
    "convolution",
    "ctc",
    "norms",
    "pooling",
    "products",
    "recurrent",
    "whole_attention",
]
