"""What has run where, and why."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from torch import nn

from .. import _native
from . import _private
from . import nn as ours
from ._compile.notes import GRAPHS, Note
from ._convert import conversion_of
from ._kernels import DEVICES
from ._outcomes import OF_LAYERS, OUTCOMES, Outcome
from ._script import FLOATS
from ._strict import Layer

# PyTorch's dropout keeps its own masks.
_TAKEN_LAYERS = tuple(getattr(nn, name) for name in vars(ours)["__all__"] if name != "Dropout")


@dataclass(frozen=True, kw_only=True)
class Calls:
    """The calls of one op that oxidnn took, or else those that it left to PyTorch for one `reason`."""

    op: str
    count: int
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class Placement:
    """One layer. `reason` says why it is not on oxidnn. Unless its calls were `observed`, this is a forecast."""

    name: str
    kind: str
    on_oxidnn: bool
    fused: str | None = None
    reason: str | None = None
    observed: bool = False


@dataclass(frozen=True, kw_only=True)
class CompiledOp:
    """One op of a compiled graph: what oxidnn has `fused` into it, or else the `reason` why Inductor has it."""

    op: str
    layer: str
    backward: bool
    fused: tuple[str, ...] = ()
    reason: str | None = None


class Report(tuple[Placement, ...]):
    """The `calls` that have been made, the ops that have been `compiled`, and a placement for each layer."""

    calls: tuple[Calls, ...]
    compiled: tuple[CompiledOp, ...]

    def __new__(
        cls, placements: Iterable[Placement] = (), calls: Iterable[Calls] = (), compiled: Iterable[CompiledOp] = ()
    ) -> Self:
        report = super().__new__(cls, placements)
        report.calls = tuple(calls)
        report.compiled = tuple(compiled)
        return report

    @property
    def taken(self) -> int:
        """The calls that ran on oxidnn."""
        return sum(it.count for it in self.calls if it.reason is None)

    @property
    def declined(self) -> int:
        """The calls of oxidnn's ops that went on to PyTorch."""
        return sum(it.count for it in self.calls if it.reason is not None)

    def __repr__(self) -> str:
        parts = []
        if self.calls or not self.compiled:
            parts.append(f"oxidnn took {self.taken} of {self.taken + self.declined} calls of its ops.")
        if self.calls:
            rows = [(it.op, str(it.count), _runner(it.reason is None), it.reason or "") for it in self.calls]
            parts.append(_table(("op", "calls", "ran on", ""), *rows))
        if self.compiled:
            taken = sum(it.reason is None for it in self.compiled)
            parts.append(f"oxidnn took {taken} of {len(self.compiled)} of its ops in compiled graphs.")
            counts = Counter((it.reason or "", _chain(it.op, it.fused)) for it in self.compiled)
            rows = [(op, str(n), "Inductor" if why else "oxidnn", why) for (why, op), n in sorted(counts.items())]
            parts.append(_table(("op", "count", "runs on", ""), *rows))
        if self:
            rows = [(it.name or "(model)", it.kind, _runner(it.on_oxidnn), _remark(it)) for it in self]
            parts.append(_table(("module", "kind", "runs on", ""), *rows))
        return "\n\n".join(parts)


def _runner(is_ours: bool) -> str:
    return "oxidnn" if is_ours else "PyTorch"


def _chain(op: str, fused: Iterable[str]) -> str:
    return " + ".join((op, *fused))


def _remark(placement: Placement) -> str:
    return placement.reason or placement.fused or ("" if placement.observed else "expected; not observed")


def _table(*rows: tuple[str, ...]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def report(model: nn.Module | None = None) -> Report:
    """Says which calls have run on oxidnn, and why the others have not. Nothing is run or changed.

    For a converted model it counts that model's calls. Otherwise it counts the whole process's since `enable`. It also
    lists what the back end of `torch.compile` has made of the model, or else of every graph.
    """
    if model is None:
        compiled = [_compiled_op(note, note.layers[0]) for graph in GRAPHS for note in graph.notes]
        return Report((), _calls([_native.Scope.process()]), compiled)
    model = _private.uncompiled(model)
    compiled, in_graphs = _compiled(model)
    conversions = {conversion for module in model.modules() if (conversion := conversion_of(module))}
    converted = {layer for module in model.modules() if conversion_of(module) for layer in module.modules()}
    has_run = any(it.scope.counts for it in conversions)
    placements = []
    for name, module in model.named_modules():
        is_layer = not any(module.children()) or isinstance(module, _TAKEN_LAYERS) or module in OF_LAYERS
        if is_layer and ".parametrizations" not in f".{name}" and not isinstance(module, nn.Identity):
            observed = module in converted and module in OF_LAYERS
            reason = _observed_reason(module) if observed else _expected_reason(module, module in converted, has_run)
            kind = type(module).__name__
            placement = Placement(name=name, kind=kind, on_oxidnn=not reason, reason=reason, observed=observed)
            placements.append(_as_compiled(placement, in_graphs[module]) if module in in_graphs else placement)
    scopes = [it.scope for it in conversions]
    if not scopes and (not in_graphs or _native.Scope.is_process_enabled()):
        scopes = [_native.Scope.process()]
    return Report(placements, _calls(scopes), compiled)


def _compiled_op(note: Note, layer: str) -> CompiledOp:
    return CompiledOp(op=note.op, layer=layer, backward=note.is_backward, fused=tuple(note.fused), reason=note.reason)


def _compiled(model: nn.Module) -> tuple[list[CompiledOp], dict[nn.Module, list[Note]]]:
    """The ops of the graphs that the model has a part in, and for each such module its notes in the latest of them."""
    ops: list[CompiledOp] = []
    in_graphs: dict[nn.Module, list[Note]] = {}
    for graph in GRAPHS:
        own = {module: name for name, module in model.named_modules() if module in graph.names}
        names = {graph.names[module]: name for module, name in own.items()}
        # An op that is in no module is in the code that was compiled.
        notes = [it for it in graph.notes if own and (it.layers[0] in names or not it.layers[0])]
        ops += [_compiled_op(note, names.get(note.layers[0], "")) for note in notes]
        for module in own:
            in_graphs[module] = [it for it in notes if graph.names[module] in it.layers and not it.is_backward]
    return ops, in_graphs


def _as_compiled(placement: Placement, notes: list[Note]) -> Placement:
    taken = [it for it in notes if it.reason is None]
    reasons = "; ".join(dict.fromkeys(it.reason for it in notes if it.reason))
    reason = None if taken else reasons or "Inductor compiles it"
    fused = "; ".join(dict.fromkeys(_chain(it.op, it.fused) for it in taken if it.fused)) or None
    return replace(placement, on_oxidnn=bool(taken), fused=fused, reason=reason, observed=True)


def _calls(scopes: Iterable[_native.Scope]) -> list[Calls]:
    counts: Counter[Outcome] = Counter()
    for scope in scopes:
        counts.update(dict(zip(OUTCOMES, scope.counts, strict=False)))
    calls = [Calls(op=op, count=count, reason=reason) for (op, reason), count in counts.items() if count]
    return sorted(calls, key=lambda it: (it.reason is not None, it.op))


def _observed_reason(module: nn.Module) -> str | None:
    return "; ".join(sorted({reason for number in OF_LAYERS[module] if (reason := OUTCOMES[number].reason)})) or None


def _expected_reason(module: nn.Module, is_converted: bool, has_run: bool) -> str | None:
    if isinstance(module, Layer):
        return None
    if not isinstance(module, _TAKEN_LAYERS):
        return "it calls none of oxidnn's ops" if has_run else "oxidnn has no such layer"
    if not is_converted and not _native.Scope.is_process_enabled():
        return "it has not been converted"
    if is_converted and has_run:
        return "it has not been called, or PyTorch has built it from other ops"
    for parameter in module.parameters():
        if parameter.dtype not in FLOATS:
            return f"oxidnn does not compute in {parameter.dtype}"
        if parameter.device.type not in DEVICES:
            return f"oxidnn does not run on {parameter.device.type}"
    return None
