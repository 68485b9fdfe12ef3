"""What runs where in a model, and why."""

from dataclasses import dataclass

from torch import nn

from .._layer import Layer
from .chain import Chain
from .guards import is_unwatched
from .program import Program, is_fusing, programs_of
from .swap import may_hold_chains, obstacle, tensor_obstacle

_ACTIVATIONS = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU),
    *(nn.SiLU, nn.Mish, nn.Hardswish, nn.Sigmoid, nn.Tanh),
)


@dataclass(frozen=True, kw_only=True)
class Placement:
    """One module. `fused` names its chain, and `reason` says why it is not on oxidnn or not fused."""

    name: str
    kind: str
    on_oxidnn: bool
    fused: str | None = None
    reason: str | None = None


class Report(tuple[Placement, ...]):
    """A placement for each layer, and for each module whose forward could not be traced. It prints as a table."""

    def __repr__(self) -> str:
        rows = [("module", "kind", "runs on", "")] + [
            (it.name or "(model)", it.kind, "oxidnn" if it.on_oxidnn else "PyTorch", it.reason or _fused(it))
            for it in self
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _fused(placement: Placement) -> str:
    return f"fused: {placement.fused}" if placement.fused else ""


def report(model: nn.Module) -> Report:
    """Says where each layer of a model runs in its present state. Nothing is run or changed."""
    chains: dict[nn.Module, Chain] = {}
    for module in filter(is_fusing, model.modules()):
        program = programs_of(module).current(module)
        for chain in program.chains if program else ():
            for part in chain.modules():
                chains.setdefault(part, chain)

    context, placements = tensor_obstacle(model), []
    for name, module in model.named_modules():
        on_oxidnn, reason = isinstance(module, Layer) or module in chains, None
        if ".parametrizations" in f".{name}" or isinstance(module, nn.Identity):
            continue
        if on_oxidnn or (isinstance(module, _ACTIVATIONS) and not is_unwatched(module)):
            reason = None if is_unwatched(module) else "not fused, so that its hooks run"
        elif may_hold_chains(module) and (untraced := Program(module).obstacle):
            reason = f"nothing is fused across its children, since its forward {untraced}"
        elif isinstance(module, _ACTIVATIONS):
            reason = "there is no convolution or batch norm to fuse it into"
        elif module._modules and not module._parameters:
            continue
        else:
            reason = obstacle(module, context) or "it has not been converted"
        fused = str(chains[module]) if module in chains else None
        placements.append(
            Placement(name=name, kind=type(module).__name__, on_oxidnn=on_oxidnn, fused=fused, reason=reason)
        )
    return Report(placements)
