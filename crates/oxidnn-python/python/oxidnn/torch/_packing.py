"""A filter in the form that the CPU's kernels read fastest, kept while the parameter stays as it is."""

import torch
from torch import Tensor

from .._native import PackedWeights, Plan
from ._tensors import is_misaligned

# Each costs a cache miss on every call.
_SAMPLES = 31
# Image sizes that need different forms may alternate.
_FORMS = 3


class PackedFilter:
    """PyTorch counts a tensor's changes, but not those made through `.data` or NumPy. A sample catches those."""

    def __init__(self, weight: Tensor) -> None:
        self.stamp = _stamp(weight)
        # It also keeps the memory, so that no other tensor can take its address.
        self.weight = weight.detach()
        step = max(1, weight.numel() // _SAMPLES)
        self.probe = self.weight.as_strided((weight.numel() // step,), (step,))
        self.sample = self.probe.clone()
        self.forms: list[PackedWeights] = []

    @staticmethod
    def suits(weight: Tensor) -> bool:
        if (
            type(weight) is not torch.nn.Parameter
            or not weight.is_cpu
            or weight.is_inference()
            or is_misaligned(weight)
        ):
            return False
        return weight.is_contiguous() or weight.movedim(1, -1).is_contiguous()

    def is_of(self, weight: Tensor) -> bool:
        return self.stamp == _stamp(weight) and torch.equal(self.probe, self.sample)

    def for_plan(self, plan: Plan) -> PackedWeights:
        for form in self.forms:
            if plan.accepts(form):
                return form
        form = plan.pack(self.weight.data_ptr())
        self.forms = [form, *self.forms[: _FORMS - 1]]
        return form

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Copies of a model, and saved ones, pack again."""
        return type(None), ()


def _stamp(weight: Tensor) -> tuple[object, ...]:
    return weight.data_ptr(), weight._version, weight.dtype, weight.shape, weight.stride()
