"""A chain's convolution and batch norm as one node of autograd.

The kernels are those of the two ops. With a node for each, and one for autocast's copy of the weight, the host would
take longer over a training step than a fast GPU does.
"""

from typing import Any

import torch
from torch import Tensor

from .._batch_norm import batch_norm_backward, train_in_place
from .._conv import conv, conv_backward_data, conv_backward_weights
from .._op import is_observed, unchecked_apply
from .._tensors import is_channels_last


class OxidnnConvBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, residual: Tensor | None, *constants: Any
    ) -> Any:
        """The constants are the geometry, the running statistics, the momentum and the norm's settings."""
        ctx.geometry, running, momentum, ctx.settings = constants
        w = weight if weight.dtype is x.dtype else weight.to(x.dtype)
        sums = conv.kernel(x, w, None, *ctx.geometry)
        y, mean, inv_std, _, _ = train_in_place(sums, scale, bias, residual, *running, momentum, *ctx.settings)
        # Without an activation, the residual's gradient is dy itself.
        ctx.save_for_backward(x, w, sums, scale, bias, residual if ctx.settings[1] else None, mean, inv_std)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("oxidnn's batch norm has no double backward")
        (x, w, *saved), wanted = ctx.saved_tensors, ctx.needs_input_grad
        ops = (batch_norm_backward, conv_backward_data, conv_backward_weights)
        norm, data, weights = ops if is_observed((dy,)) else [op.kernel for op in ops]
        dsums, dscale, dbias, dresidual = norm(dy, *saved, True, *ctx.settings)
        dx = data(dsums, w, x.shape, is_channels_last(x), *ctx.geometry) if wanted[0] else None
        # Autograd converts it to the weight's own type.
        dw = weights(dsums, x, w.shape, is_channels_last(w), *ctx.geometry) if wanted[1] else None
        return dx, dw, dscale, dbias, dy if dresidual is None and wanted[4] else dresidual, None, None, None, None


conv_batch_norm = unchecked_apply(OxidnnConvBatchNorm)
