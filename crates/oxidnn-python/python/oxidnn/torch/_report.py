"""What has run where, and why."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from torch import nn

from .. import _native
from . import nn as ours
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


class Report(tuple[Placement, ...]):
    """The `calls` that have been made, and a placement for each layer. It prints as a summary and two tables."""

    calls: tuple[Calls, ...]

    def __new__(cls, placements: Iterable[Placement] = (), calls: Iterable[Calls] = ()) -> Self:
        report = super().__new__(cls, placements)
        report.calls = tuple(calls)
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
        parts = [f"oxidnn took {self.taken} of {self.taken + self.declined} calls of its ops."]
        if self.calls:
            rows = [(it.op, str(it.count), _runner(it.reason is None), it.reason or "") for it in self.calls]
            parts.append(_table(("op", "calls", "ran on", ""), *rows))
        if self:
            rows = [(it.name or "(model)", it.kind, _runner(it.on_oxidnn), _remark(it)) for it in self]
            parts.append(_table(("module", "kind", "runs on", ""), *rows))
        return "\n\n".join(parts)


def _runner(is_ours: bool) -> str:
    return "oxidnn" if is_ours else "PyTorch"


def _remark(placement: Placement) -> str:
    return placement.reason or ("" if placement.observed else "expected; not observed")


def _table(*rows: tuple[str, ...]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def report(model: nn.Module | None = None) -> Report:
    """Says which calls have run on oxidnn, and why the others have not. Nothing is run or changed.

    For a converted model it counts that model's calls. Otherwise it counts the whole process's since `enable`.
    """
    if model is None:
        return Report((), _calls([_native.Scope.process()]))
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
            placements.append(Placement(name=name, kind=kind, on_oxidnn=not reason, reason=reason, observed=observed))
    return Report(placements, _calls([it.scope for it in conversions] or [_native.Scope.process()]))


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
