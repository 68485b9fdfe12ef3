"""oxidnn for PyTorch: `convert(model)`, and the layers that it is built from, in `nn` and `functional`."""

from . import functional, nn
from ._convert.report import Placement, Report, report
from ._convert.swap import convert
from ._launch import allow_winograd

__all__ = ["Placement", "Report", "allow_winograd", "convert", "functional", "nn", "report"]
