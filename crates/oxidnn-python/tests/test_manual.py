"""The manual's examples, and those of earlier releases: blocks of Python, and the commands in console blocks."""

import re
import subprocess
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[3]
# The figures on the page about performance take long to measure.
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if page.name != "performance.md"]
RELEASED = sorted(ROOT.glob("crates/oxidnn/tests/released/*.md"))


def blocks(language, pages):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [pytest.param(block, id=page.stem) for page in pages for block in pattern.findall(page.read_text())]


@pytest.mark.parametrize("block", blocks("python", PAGES))
def test_python(block, capsys):
    exec(block, {})
    torch.compiler.reset()
    printed = capsys.readouterr().out
    assert not printed or any(f"```text\n{printed}```" in page.read_text() for page in PAGES), printed


@pytest.mark.parametrize("block", blocks("python", RELEASED))
def test_python_of_a_release(block):
    """They hold their own assertions. What they print may have changed."""
    exec(block, {})


@pytest.mark.parametrize("block", blocks("console", PAGES + RELEASED))
def test_console(block, tmp_path, monkeypatch):
    monkeypatch.setenv("OXIDNN_CACHE_DIR", str(tmp_path / "cache"))
    commands = [line.removeprefix("$ ") for line in block.splitlines() if line.startswith("$ ")]
    ran = subprocess.run(["bash", "-ec", "\n".join(commands)], cwd=tmp_path, capture_output=True, text=True)
    assert commands and ran.returncode == 0, ran.stderr
