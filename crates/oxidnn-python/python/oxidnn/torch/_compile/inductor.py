"""The private names of PyTorch's compiler. The tests run them on the oldest and the newest release."""

from importlib import import_module
from typing import Any

import torch


def _from(module: str, name: str | None = None) -> Any:
    found = import_module(f"torch.{module}")
    return getattr(found, name) if name else found


aten: Any = torch.ops.aten
prims: Any = torch.ops.prims
OpOverload = _from("_ops", "OpOverload")

config = _from("_inductor.config")
Settings: Any = torch._TorchCompileInductorWrapper
compile_fx = _from("_inductor.compile_fx", "compile_fx")
compile_graph = _from("_inductor.compile_fx", "compile_fx_inner")
cache_dir = _from("_inductor.runtime.cache_dir_utils", "cache_dir")
write_atomic = _from("_inductor.codecache", "write_atomic")
CustomGraphPass = _from("_inductor.custom_graph_pass", "CustomGraphPass")
decompositions = _from("_inductor.decomposition", "select_decomp_table")
remove_noop_ops = _from("_inductor.fx_passes.post_grad", "remove_noop_ops")
sort_topologically = _from("_inductor.pattern_matcher", "stable_topological_sort")
trace_decomposed = _from("_inductor.pattern_matcher", "fwd_only")

detect_fake_mode = _from("_guards", "detect_fake_mode")
python_dispatcher = _from("_dispatch.python", "enable_python_dispatcher")
without_autocast: Any = torch._C._DisableAutocast
without_modes = _from("utils._python_dispatch", "_disable_current_modes")
FloorDiv = _from("utils._sympy.functions", "FloorDiv")
is_known_true = _from("fx.experimental.symbolic_shapes", "statically_known_true")
unbacked_symbols = _from("fx.experimental.symbolic_shapes", "free_unbacked_symbols")
has_symbols = _from("fx.experimental.symbolic_shapes", "has_free_symbols")

ir = _from("_inductor.ir")
lowering = _from("_inductor.lowering")
V = _from("_inductor.virtualized", "V")


def hint(size: Any) -> int:
    """A size, or the value that a symbolic one had while it was traced. This adds no guard."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def frozen_inputs() -> int:
    """How many of the graph's first inputs freezing is about to make constants."""
    context = _from("_guards", "TracingContext").try_get()
    is_freezing = config.freezing and not torch.is_grad_enabled() and context is not None
    return len(context.params_flat_unwrap_subclasses or ()) if is_freezing else 0


def is_frozen(node: torch.fx.Node) -> bool:
    """Whether freezing has made it a constant."""
    return node.op == "get_attr" and str(node.target).startswith("_frozen_param")


def schema_of(node: torch.fx.Node) -> Any:
    return getattr(node.target, "_schema", None)
