"""The GPU gate's verdicts, on the CPU. Figures are made a million times too long or too short, so no noise matters."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import oxidnn

TESTS = Path(__file__).parent
GATE = TESTS.parents[2] / ".ci" / "gpu.py"


@pytest.fixture
def gate(tmp_path):
    (tmp_path / "workload.txt").write_text("# A comment\nMIOpenDriver conv -n 2 -c 8 -H 16 -W 16 -k 8 -F 0\n")

    def run(*flags):
        command = [sys.executable, GATE, "--package", Path(oxidnn.__file__).parents[1], "--device", "cpu"]
        command += ["--only", "timing", "--workload", "workload.txt", "--logs", "logs", *flags]
        ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return ran.returncode, ran.stdout + ran.stderr

    return run


def test_times_are_held_to_the_recorded_figures(gate, tmp_path):
    figures = tmp_path / "figures.jsonl"
    status, output = gate("--figures", figures, "--record")
    assert status == 0, output
    rows = [json.loads(line) for line in figures.read_text().splitlines()]
    assert len(rows) == 3

    def against(changed_rows):
        figures.write_text("".join(f"{json.dumps(row)}\n" for row in changed_rows))
        return gate("--figures", figures)

    slow = [row | {"time_us": 1e6 * row["time_us"]} for row in rows]
    status, output = against(slow)
    assert status == 0 and output.count("faster") == 3, output
    status, output = against([rows[0] | {"time_us": 1e-6 * rows[0]["time_us"]}, *slow[1:]])
    assert status == 1 and output.count("SLOWER") == 1, output
    status, output = against(slow[1:])
    assert status == 1 and output.count("NO FIGURE") == 1, output


def test_a_device_without_figures_is_told_so(gate):
    status, output = gate()
    assert status == 0 and "NOT COMPARED" in output, output


def test_recording_keeps_a_file_that_is_not_figures(gate, tmp_path):
    status, output = gate("--figures", "workload.txt", "--record")
    assert status == 1 and "is not a file of figures" in output, output
    assert (tmp_path / "workload.txt").read_text().startswith("# A comment")


def test_with_the_switch_a_test_without_its_gpu_fails():
    command = [sys.executable, "-m", "pytest", "--device=cpu", f"{TESTS / 'test_streams.py'}::test_current_stream"]
    ran = subprocess.run(command, env=os.environ | {"OXIDNN_REQUIRE_GPU": "1"}, capture_output=True, text=True)
    assert ran.returncode == 1 and "OXIDNN_REQUIRE_GPU is set" in ran.stdout, ran.stdout
