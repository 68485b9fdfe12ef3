"""Opens models that were saved in format 1, in which `convert` had given some modules classes made at run time.

Such a pickle builds each of those with `_blank(_fusing, kind)` or `_blank(_on_oxidnn, kind)`, and then sets its state.
"""

from typing import Any

from torch import nn

from . import convert

_fusing = _on_oxidnn = None


class _Loading:
    """Becomes a converted module of its own class once it has its state."""

    kind: type[nn.Module]

    def __setstate__(self, state: dict[str, Any]) -> None:
        module: Any = self
        module.__class__ = vars(self).pop("kind")
        state.pop("_oxidnn_programs", None)
        module.__setstate__(state)
        convert(module)


def _blank(_: None, kind: type[nn.Module]) -> _Loading:
    loading = _Loading()
    loading.kind = kind
    return loading
