"""Fails if an entry has gone from a listing in `surface/`, or has changed.

    python .ci/surface.py [--add] [rust] [c] [python] [command]

`rust` runs rustdoc and `.ci/rust-api`, `command` runs the dev profile's binary, and `python` imports the installed
package. New entries are only named; `--add` puts them into the listings, which makes them a promise too.
"""

import argparse
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def squeezed(text: str) -> str:
    return re.sub(r",? ([)\]])", r"\1", " ".join(text.split())).replace("( ", "(")


def rust() -> Iterator[str]:
    tool, target = ROOT / ".ci/rust-api", ROOT / "target"
    as_json = {"RUSTDOC": str(tool / "rustdoc"), "RUSTDOCFLAGS": "-Z unstable-options --output-format json -A warnings"}
    document = ["cargo", "doc", "--quiet", "--locked", "--no-deps", "--lib", "--workspace", "--exclude=oxidnn-capi"]
    # With this feature, the dependencies are those that Clippy has checked already.
    document += ["--features=oxidnn-python/shared-build"]
    subprocess.run(document, cwd=ROOT, env=os.environ | as_json, check=True)
    run = ["cargo", "run", "--quiet", "--locked", f"--target-dir={target / 'rust-api'}", "--", str(target / "doc")]
    yield from subprocess.run(run, cwd=tool, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()


def c() -> Iterator[str]:
    text = "".join(path.read_text() for path in sorted((ROOT / "crates/oxidnn-capi/include/miopen").iterdir()))
    text = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
    yield from re.findall(r"^#define miopen.*", text, re.MULTILINE)
    yield from re.findall(r"^#define MIOPEN\w+", text, re.MULTILINE)
    text = re.sub(r'^(#.*|extern "C" {|})$', "", text, flags=re.MULTILINE)
    for declaration in map(squeezed, re.findall(r"(?:[^;{}]|{(?:[^{}]|{[^{}]*})*})+;", text)):
        if enum := re.fullmatch(r"typedef enum { (.*) } (\w+);", declaration):
            yield from (f"{enum[2]}: {value}" for value in enum[1].split(", "))
        else:
            # A parameter's name is no part of a C interface.
            yield re.sub(r"(?<=[\w*]) \w+(?=[,)]| OXIDNN_DEFAULT)", "", declaration)


def python() -> Iterator[str]:
    for name in ("oxidnn", "oxidnn.torch", "oxidnn.torch.functional", "oxidnn.torch.nn"):
        module = importlib.import_module(name)
        for member in module.__all__:
            value, path = getattr(module, member), f"{name}.{member}"
            if inspect.isclass(value):
                bases = (base for base in value.__mro__[:-1] if not base.__module__.startswith("oxidnn"))
                public = (base.__name__ for base in bases if not base.__name__.startswith("_"))
                yield from (f"{path} is a {base}" for base in public)
                yield from (f"{path}.{field}" for field in getattr(value, "__dataclass_fields__", ()))
            elif callable(value):
                for place, it in enumerate(inspect.signature(value).parameters.values()):
                    default = "" if it.default is it.empty else f"={it.default!r}"
                    yield f"{path}({'*' if it.kind is it.KEYWORD_ONLY else place}: {it.name}{default})"
            yield path


def oxidnn(*words: str, text: str = "") -> str:
    binary = ROOT / "target/debug/oxidnn"
    return subprocess.run([binary, *words], input=text, capture_output=True, text=True, check=True).stdout


def flags_of(*words: str) -> Iterator[str]:
    name, section = " ".join(("oxidnn", *words)), ""
    yield name
    # The long form of the help puts a flag's text and its default on lines of their own.
    for line in re.sub(r"\s*\n {10}", " ", oxidnn(*words, "--help")).splitlines():
        if flag := re.match(r" +(?:(-\S), )?(--\S+)( <)?", line):
            default = "".join(re.findall(r" \[default: .*?]$", line))
            yield f"{name} {flag[2]}{' VALUE' if flag[3] else ''}{default}"
            if flag[1]:
                yield f"{name} {flag[2]} is {flag[1]}"
        elif not line.startswith(" "):
            section = line
        elif section.startswith(("Commands", "Base commands")) and line.split()[0] != "help":
            yield from flags_of(*words, line.split()[0])


def command() -> Iterator[str]:
    yield from flags_of()
    row = oxidnn("replay", "-", "--json", "--device", "cpu", text="MIOpenDriver gemm -m 2 -n 2 -k 2")
    yield from (f"oxidnn replay --json has {key}" for key in json.loads(row))


def is_kept(name: str, entries: set[str], add: bool) -> bool:
    path = ROOT / "surface" / f"{name}.txt"
    promised = set(path.read_text().splitlines())
    lost, new = promised - entries, entries - promised
    print(f"{name}: {len(promised)} entries, {len(lost)} lost, {len(new)} new")
    for entry in sorted(lost) + sorted(() if add else new):
        print(f"  {'-' if entry in lost else '+'} {entry}")
    if add:
        path.write_text("".join(f"{entry}\n" for entry in sorted(promised | new)))
    return not lost


def main() -> int:
    surfaces = {surface.__name__: surface for surface in (rust, c, python, command)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=surfaces)
    parser.add_argument("--add", action="store_true")
    arguments = parser.parse_args()
    return int(not all([is_kept(name, set(surfaces[name]()), arguments.add) for name in arguments.names]))


if __name__ == "__main__":
    sys.exit(main())
