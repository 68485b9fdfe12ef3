"""oxidnn for PyTorch: `convert(model)`, and the layers that it is built from, in `nn` and `functional`."""

from . import functional, nn
from ._convert.report import Placement, Report, report
from ._convert.swap import convert

__all__ = ["Placement", "Report", "convert", "functional", "nn", "report"]
