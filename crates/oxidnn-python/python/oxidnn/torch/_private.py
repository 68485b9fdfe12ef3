"""Every private name of PyTorch that the package uses. The tests run them on the oldest and the newest release."""

import operator
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_C: Any = torch._C

# Autograd numbers each thread's nodes in the order of their making.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
running_node: Callable[[], object] = _C._current_autograd_node
node_number: Callable[[object], int] = operator.methodcaller("_sequence_nr")

is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled
# The allocators of compiled code take a shape, strides and a type, and a third of the time of `torch.empty_strided`.
empty_on_cpu: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cpu
empty_on_current_gpu: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cuda
current_gpu: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
# Sets the function through which `torch.compile` sees Python's frames, and returns the earlier one.
set_frame_evaluator: Callable[[object], object] = _C._dynamo.eval_frame.set_eval_frame
int_mm: Callable[..., Tensor] = torch._int_mm
scaled_mm: Callable[..., Tensor] = torch._scaled_mm
# A frame that runs this code has the module in `self`.
MODULE_CALL: CodeType = nn.Module._call_impl.__code__
# The attributes of a module that map a hook's handle to the hook, or to a flag of it.
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called")
CHILDREN = "_modules"


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped, or else this one."""
    inner: nn.Module = vars(model)[CHILDREN].get("_orig_mod", model)
    return inner


def conv_memory_format(input: Tensor, weight: Tensor, *settings: Any) -> torch.memory_format:
    """The format of a convolution's results, which depends on the library that PyTorch would choose.

    It raises for bad arguments. `settings` are those of `aten::convolution`, from the stride to the groups.
    """
    backend = _C._select_conv_backend(input, weight, None, *settings, None)
    found: torch.memory_format = _C._conv_determine_backend_memory_format(input, weight, backend)
    return found


def is_transformed(tensors: Sequence[Tensor]) -> bool:
    """Whether a tracer, a mode, a transform or a special kind of tensor must see the ops that a call is made of."""
    return bool(
        torch.compiler.is_compiling()
        or _C._get_tracing_state()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors)
        or any(tensor.is_neg() or tensor._is_zerotensor() or not _C._has_storage(tensor) for tensor in tensors)
        or any(map(_C._functorch.is_functorch_wrapped_tensor, tensors))
        or any(map(torch._is_functional_tensor, tensors))
    )


def python_decomposition(op: Any) -> Callable[..., Any] | None:
    """What the compiler runs in place of a composite op's own kernel, if it is tracing and has such a function."""
    if not _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PythonDispatcher):
        return None
    kernels = op.py_kernels
    found: Callable[..., Any] | None = kernels.get(_C.DispatchKey.CompositeImplicitAutograd)
    return found


def forget_dispatch(op: Any) -> None:
    """Makes the compiler's dispatcher, which is written in Python, look the op's kernels up again."""
    op._dispatch_cache.clear()
