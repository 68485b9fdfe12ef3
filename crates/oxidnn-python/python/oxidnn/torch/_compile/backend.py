"""The back end that the package registers with PyTorch, and the passes that it adds to Inductor's."""

import contextlib
import functools
import gc
import hashlib
import json
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn

from ... import _native
from . import (
    activations,
    ahead,
    attention,
    concatenation,
    inductor,
    layouts,
    lowering,  # noqa: F401 (it registers our ops with Inductor)
    norms,
    pooling,
    products,
    prologue,
    totals,
)
from .decompose import decompose
from .graph import Editor, value
from .notes import GRAPHS, CompiledGraph, Note

# Inductor would take these apart before any pass sees them.
_KEPT_WHOLE = {*activations.OPS, *norms.OPS, *pooling.OPS, *attention.OPS} & set(inductor.decompositions())


def _before_inductor(editor: Editor) -> None:
    inductor.remove_noop_ops(editor.graph)
    editor.graph.eliminate_dead_code()
    attention.rewrite_by_hand(editor)
    norms.rewrite_of_images(editor)
    pooling.rewrite(editor)
    products.rewrite(editor)
    norms.rewrite_of_tokens(editor)
    prologue.rewrite(editor)
    totals.rewrite(editor)
    concatenation.rewrite(editor)
    decompose(editor, _KEPT_WHOLE)


class _Pass(inductor.CustomGraphPass):  # type: ignore[misc]
    """Runs on the joint graph, before it is cut into a forward and a backward one. So it decides what is saved too."""

    def __init__(self, rewrite: Callable[[Editor], None], key: str, notes: list[Note], of_user: Any) -> None:
        self._rewrite = rewrite
        self._key = key
        self._notes = notes
        self._of_user = list(of_user) if isinstance(of_user, list | tuple) else [of_user] if of_user else []
        self.has_run = False

    def __call__(self, graph: fx.Graph) -> None:
        for other in self._of_user:
            other(graph)
        self.has_run = True
        inductor.sort_topologically(graph)
        mode = inductor.detect_fake_mode([value(it) for it in graph.nodes if isinstance(value(it), Tensor)][:1])
        with mode or contextlib.nullcontext(), inductor.python_dispatcher(), inductor.without_autocast():
            editor = Editor(graph, self._notes)
            self._rewrite(editor)
            if editor.replaced:
                graph.eliminate_dead_code()
                layouts.propagate(editor)

    def uuid(self) -> str | None:
        """Inductor's caches have it in their keys. Without one, they are not used."""
        others = [other.uuid() if hasattr(other, "uuid") else None for other in self._of_user]
        return None if None in others else repr((self._key, others))


def _compile_graph(module: fx.GraphModule, *arguments: Any, **named: Any) -> Any:
    # Nothing is kept whole after our passes. Newer releases would go on using our table, and fail to hash it.
    named.pop("get_decomp_fn", None)
    with ahead.planning(module.graph):
        return inductor.compile_graph(module, *arguments, **named)


@functools.cache
def _version() -> str:
    """It changes with anything that decides what the passes do, besides the graph and Inductor's settings."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    machine = sorted(torch.cpu.get_capabilities().items())
    return hashlib.sha256(repr((_native.VERSION, torch.__version__, machine, sources)).encode()).hexdigest()


def _key(module: fx.GraphModule, settings: dict[str, Any], names: Sequence[str]) -> str:
    inputs = [it.meta.get("example_value") for it in module.graph.find_nodes(op="placeholder")]
    tensors = [(it.shape, it.stride(), it.dtype, it.device, it.requires_grad) for it in inputs if torch.is_tensor(it)]
    hints = [inductor.hint(it) for it in inputs if isinstance(it, torch.SymInt)]
    modes = [torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")]
    read = [settings.get(name, getattr(inductor.config, name)) for name in ("freezing", "emulate_precision_casts")]
    return hashlib.sha256(repr((_version(), module.code, names, tensors, hints, modes, read)).encode()).hexdigest()


def _names(module: fx.GraphModule) -> dict[str, str]:
    """Dynamo's name for each of the model's modules, by the text of its `id`."""
    graphs = (it.graph for it in module.modules() if isinstance(it, fx.GraphModule))
    stacks = (node.meta.get("nn_module_stack", {}) for graph in graphs for node in graph.nodes)
    return {identity.partition("@")[0]: name for stack in stacks for identity, (name, _) in stack.items()}


def _modules(names: dict[str, str]) -> WeakKeyDictionary[nn.Module, str]:
    """A graph holds no reference to the modules that it was traced from, so they are looked up."""
    by_id = {int(identity): name for identity, name in names.items() if identity.isdigit()}
    found = [it for it in gc.get_objects() if id(it) in by_id] if by_id else []
    return WeakKeyDictionary(
        {it: by_id[id(it)] for it in found if isinstance(it, nn.Module) and isinstance(it, Hashable)}
    )


def _stored_notes(key: str, fresh: list[Note] | None) -> list[Note]:
    """No pass runs when Inductor finds a graph in its cache, so the notes are kept beside it."""
    path = Path(inductor.cache_dir(), "oxidnn", f"{key}.json")
    with contextlib.suppress(OSError, ValueError):
        if fresh is None:
            return [Note(*fields) for fields in json.loads(path.read_text())]
        inductor.write_atomic(str(path), json.dumps(fresh), make_dirs=True)
    return [Note("graph", False, [""], [], "it came from a cache that has no notes on it")] if fresh is None else fresh


class Backend:
    """`torch.compile(model, backend="oxidnn")`. `mode` and `options` are Inductor's."""

    def __init__(self) -> None:
        self._inductors: list[Any] = []

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        **named: Any,
    ) -> Any:
        plain = inductor.Settings(mode, options, None, **named)
        if plain not in self._inductors:
            self._inductors.append(plain)
        settings = dict(plain.config)

        def setting(name: str) -> Any:
            return settings.get(name, getattr(inductor.config, name))

        names = _names(module)
        if setting("cpp_wrapper") or setting("fx_wrapper"):
            note = Note("graph", False, [""], [], "only Inductor's Python wrapper can call oxidnn")
            GRAPHS.append(CompiledGraph([note], _modules(names)))
            return plain(module, inputs)

        key = _key(module, settings, list(names.values()))
        notes: list[Note] = []
        # Inductor's own patterns come between the two, and turn more of the attention that is written out into ATen's.
        passes = {"joint_custom_pre_pass": _before_inductor, "joint_custom_post_pass": attention.rewrite}
        ours = {name: _Pass(rewrite, key, notes, setting(name)) for name, rewrite in passes.items()}
        with inductor.config.patch({name: it for name, it in settings.items() if hasattr(inductor.config, name)}):
            table = {op: it for op, it in inductor.decompositions().items() if op not in _KEPT_WHOLE}
        compiled = inductor.compile_fx(module, inputs, _compile_graph, settings | ours, table)
        has_run = any(it.has_run for it in ours.values())
        GRAPHS.append(CompiledGraph(_stored_notes(key, notes if has_run else None), _modules(names)))
        return compiled

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        for plain in self._inductors:
            plain.reset()
        self._inductors.clear()
        GRAPHS.clear()


backend = Backend()
