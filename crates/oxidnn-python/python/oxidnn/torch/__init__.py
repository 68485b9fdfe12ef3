"""oxidnn for PyTorch: `enable()` for a whole program, `convert(model)` for one model, and `nn` and `functional`."""

from . import functional, nn
from ._background import compile_in_background
from ._convert import convert, revert
from ._dispatch import disable, enable
from ._report import Calls, CompiledOp, Placement, Report, report
from ._settings import allow_winograd

__all__ = [
    "Calls",
    "CompiledOp",
    "Placement",
    "Report",
    "allow_winograd",
    "compile_in_background",
    "convert",
    "disable",
    "enable",
    "functional",
    "nn",
    "report",
    "revert",
]
