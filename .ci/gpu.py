#!/usr/bin/env python3
"""The GPU gate: checks every solver, runs the Python tests, and compares a short timing with stored figures.

    .ci/gpu.py                                    builds the Python package, which holds the command, and checks it
    .ci/gpu.py --package DIR [--command FILE]     checks what is already built; this needs no Rust and no network
    .ci/gpu.py --record                           stores this GPU's times as the figures for its model

This Python needs the packages in .ci/requirements.txt. Nothing else may use the GPU meanwhile. The gate starts from
an empty kernel cache, and ignores your tuning database and your OXIDNN_* and MIOPEN_* settings. It keeps those that
name a library, and OXIDNN_TARGET, which checks a GPU as the older one that it names.
"""

import argparse
import json
import os
import re
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GATE = ROOT / "bench" / "gate"
STAGES = ["selftest", "python", "timing"]

# Cards of one model differ by several percent under their power limit, and single kernels by more than their mean.
PASS_MARGIN = 0.15
MEAN_MARGIN = 0.07
# A launch's latency varies with the driver, which would swamp the margin of a very short kernel.
LATENCY_US = 1.5
# Each pass's time is the least of this many runs. The first run also verifies the results.
ROUNDS = 3
# A process that takes longer is taken to hang.
TIMEOUT_S = 1800

# One process runs its checks on one stream, so several share the ops. Those that have the most kernels are named.
GROUPS = {
    "conv": ("conv,conv_norm", "--cases 25 --configs 2"),
    "products": ("gemm,linear", "--cases 25 --configs 2"),
    "attention": ("attention", "--cases 25 --configs 2"),
    "rnn": ("rnn", "--cases 15 --configs 1"),
    "norms": ("batch_norm,layer_norm,group_norm,softmax", "--cases 25 --configs 2"),
}
ALL_INPUTS = "--check results,skewed,special"
GROUPED_OPS = ",".join(ops for ops, _ in GROUPS.values())
SELFTESTS = {
    **{f"selftest-{name}": f"{ALL_INPUTS} {sizes} --op {ops}" for name, (ops, sizes) in GROUPS.items()},
    "selftest-others": f"{ALL_INPUTS} --cases 25 --configs 2 --skip-op {GROUPED_OPS}",
    "selftest-long": "--check long,empty --configs 3",
}
# The first three files download models or compile too many kernels, and the others take no device.
IGNORED_TESTS = ["test_pretrained.py", "test_timm.py", "test_compile_models.py", "test_manual.py", "test_gate.py"]
KEPT_SETTINGS = ["OXIDNN_NVRTC", "OXIDNN_HIP", "OXIDNN_HIPRTC", "OXIDNN_TARGET"]
PYTEST_WORKERS = ["--numprocesses=auto", "--maxprocesses=8"]

Command = list[str | Path]


class GateError(Exception):
    """Something that keeps the gate from going on."""


@dataclass(frozen=True)
class Setup:
    """What is checked, and where."""

    device: str
    command: Command
    package: Path | None
    scratch: Path
    logs: Path

    def environment(self, cache: str) -> dict[str, str]:
        """Processes that name the same `cache` share their compiled kernels and their tuning database."""
        variables = {
            name: value
            for name, value in os.environ.items()
            if name in KEPT_SETTINGS or not name.startswith(("OXIDNN_", "MIOPEN_"))
        }
        variables["OXIDNN_CACHE_DIR"] = str(self.scratch / cache)
        if self.device != "cpu":
            variables["OXIDNN_REQUIRE_GPU"] = "1"
        if self.package:
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self.package), os.environ.get("PYTHONPATH")]))
        return variables


@dataclass(frozen=True)
class Timing:
    """The time of one pass of one line, and the solution that gave it."""

    time_us: float
    solution: str


def build_package() -> Path:
    folder = ROOT / "target" / "gpu-gate" / "package"
    print(f"building the Python package in {folder}", flush=True)
    pip: Command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target", folder]
    if subprocess.run([*pip, ROOT], check=False).returncode != 0:
        raise GateError("the package did not build; without Rust, name a built one with --package")
    return folder


def selftest_jobs(setup: Setup) -> dict[str, Command]:
    selftest = [*setup.command, "selftest", "--device", setup.device]
    return {name: [*selftest, *flags.split()] for name, flags in SELFTESTS.items()}


def python_job(setup: Setup) -> Command:
    tests = ROOT / "crates" / "oxidnn-python" / "tests"
    ignored = [f"--ignore={tests / name}" for name in IGNORED_TESTS]
    # PyTorch calls AMD's GPUs `cuda` too.
    device = setup.device.replace("hip", "cuda")
    pytest = [sys.executable, "-m", "pytest", "--quiet", *PYTEST_WORKERS, f"--device={device}"]
    return [*pytest, *ignored, tests]


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ends a job that is still running, with its workers."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_together(setup: Setup, jobs: dict[str, Command]) -> bool:
    """Runs all jobs at once, reports each as it ends, and says whether all passed."""
    # PyTorch's threads spin, so with several processes each gets one.
    environment = setup.environment("checks") | {"OMP_NUM_THREADS": "1"}
    start = time.monotonic()
    passed = True
    with ExitStack() as cleanup:
        running = {}
        for name, command in jobs.items():
            with (setup.logs / f"{name}.log").open("wb") as log:
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, process_group=0
                )
            cleanup.callback(stop, process)
            running[name] = process
        while running:
            time.sleep(0.2)
            seconds = time.monotonic() - start
            for name, process in list(running.items()):
                if seconds > TIMEOUT_S:
                    stop(process)
                if process.poll() is not None:
                    del running[name]
                    report_job(setup, name, jobs[name], process.returncode, seconds)
                    passed &= process.returncode == 0
    return passed


def report_job(setup: Setup, name: str, command: Command, status: int, seconds: float) -> None:
    log = setup.logs / f"{name}.log"
    lines = log.read_text(errors="replace").splitlines()
    if status == 0:
        print(f"{name}: {lines[-1]} ({seconds:.0f} s)", flush=True)
        return
    print(f"{name}: FAILED with status {status} ({seconds:.0f} s); its log is {log}")
    print(f"    $ {shlex.join(map(str, command))}")
    failures = [line for line in lines if line.startswith(("FAILED", "ERROR", "error"))]
    for line in failures[:20] or lines[-20:]:
        print(f"    {line}", flush=True)


def measure(setup: Setup, workload: Path) -> tuple[str, dict[str, Timing]]:
    """Returns the device's model, and the timing of each pass by its line's text and the pass's name."""
    lines = workload.read_text().splitlines()
    replay = [*setup.command, "replay", "--json", "--device", setup.device, workload]
    timings: dict[str, Timing] = {}
    for round_number in range(ROUNDS):
        # The cache is its own, since the Python tests tune, and an untuned plan would use what they stored.
        ran = subprocess.run(
            replay if round_number == 0 else [*replay, "--no-verify"],
            env=setup.environment("timing"),
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
            check=False,
        )
        (setup.logs / f"timing-{round_number}.log").write_text(ran.stderr + ran.stdout)
        device = re.search(r"^device: \S+ \((.*)\)$", ran.stderr, re.MULTILINE)
        if ran.returncode != 0 or not device:
            raise GateError(f"replaying {workload} ended with status {ran.returncode}:\n{ran.stderr}")
        for row in map(json.loads, ran.stdout.splitlines()):
            name = f"{lines[row['line'] - 1].removeprefix('MIOpenDriver ')}: {row['pass']}"
            if name not in timings or row["time_us"] < timings[name].time_us:
                timings[name] = Timing(row["time_us"], f"{row['solver']}:{row['config']}")
    assert device
    return device[1], timings


def write_figures(path: Path, model: str, timings: dict[str, Timing]) -> None:
    rows = [{"device": model, "pass": name, **vars(timing)} for name, timing in timings.items()]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def read_figures(path: Path, model: str) -> dict[str, Timing]:
    try:
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        other_models = {row["device"] for row in rows} - {model}
        figures = {row["pass"]: Timing(float(row["time_us"]), row["solution"]) for row in rows}
    except (ValueError, KeyError, TypeError) as error:
        raise GateError(f"{path} is not a file of figures ({error!r}); --record writes one") from error
    if other_models:
        raise GateError(f"{path} has the figures of {other_models.pop()}, but this device is {model}")
    return figures


def is_as_fast(timings: dict[str, Timing], figures: dict[str, Timing]) -> bool:
    """Prints each pass that is outside its margin, and says whether the timings pass."""
    passed = True
    ratios = []
    for name, timing in timings.items():
        if name not in figures:
            print(f"    NO FIGURE for {name}; run with --record")
            passed = False
            continue
        figure = figures[name]
        ratios.append(timing.time_us / figure.time_us)
        change = f"{timing.time_us:.1f} us with {timing.solution}, against {figure.time_us:.1f} with {figure.solution}"
        if timing.time_us > figure.time_us * (1 + PASS_MARGIN) + LATENCY_US:
            print(f"    SLOWER {name}: {change}")
            passed = False
        elif figure.time_us > timing.time_us * (1 + PASS_MARGIN) + LATENCY_US:
            print(f"    faster {name}: {change}; --record keeps the gain")
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(
            f"    {len(ratios)} passes take {mean:.3f} times their figures on average; the limit is {1 + MEAN_MARGIN}"
        )
        passed &= mean <= 1 + MEAN_MARGIN
    return passed


def check_timing(setup: Setup, workload: Path, figures: Path | None, record: bool) -> bool:
    start = time.monotonic()
    model, timings = measure(setup, workload)
    print(f"timing: {len(timings)} passes verified and timed on {model} ({time.monotonic() - start:.0f} s)")
    path = figures or GATE / f"{re.sub(r'[^a-z0-9]+', '-', model.lower()).strip('-')}.jsonl"
    if record:
        if path.exists():
            # This refuses to replace anything but this model's figures.
            read_figures(path, model)
        write_figures(path, model, timings)
        print(f"    recorded in {path}")
        return True
    if not figures and not path.exists():
        print(f"    NOT COMPARED: there are no figures for this model; --record stores them in {path}")
        return True
    return is_as_fast(timings, read_figures(path, model))


def parse_arguments() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", help="cuda[:N] or hip[:N]; cpu tries the gate (default: cuda)")
    parser.add_argument("--package", type=path, help="the folder that holds a built Python package `oxidnn`")
    parser.add_argument("--command", type=path, help="a built oxidnn command (default: the package's)")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, help="run only these stages")
    parser.add_argument("--record", action="store_true", help="store the times, if every check passes")
    parser.add_argument("--figures", type=path, help="the file of figures (default: this model's, in bench/gate)")
    parser.add_argument("--workload", type=path, default=GATE / "workload.txt", help="the lines to time")
    parser.add_argument("--logs", type=path, default=ROOT / "target/gpu-gate/logs", help="the folder for the logs")
    arguments = parser.parse_args()
    if not re.fullmatch(r"cpu|(cuda|hip)(:\d+)?", arguments.device):
        parser.error(f"--device must be cuda, cuda:N, hip, hip:N or cpu, got {arguments.device}")
    if arguments.package and not (arguments.package / "oxidnn" / "__init__.py").is_file():
        parser.error(f"--package must be a folder that holds oxidnn/__init__.py, got {arguments.package}")
    if arguments.command and not (arguments.command.is_file() and os.access(arguments.command, os.X_OK)):
        parser.error(f"--command must be an executable file, got {arguments.command}")
    if arguments.record and "timing" not in arguments.only:
        parser.error("--record needs the timing stage, which --only leaves out")
    return arguments


def run_gate(arguments: argparse.Namespace, scratch: Path) -> bool:
    package = arguments.package
    if not package and (not arguments.command or "python" in arguments.only):
        package = build_package()
    command: Command = [arguments.command] if arguments.command else [sys.executable, "-m", "oxidnn"]
    setup = Setup(arguments.device, command, package, scratch, arguments.logs)
    setup.logs.mkdir(parents=True, exist_ok=True)

    jobs = selftest_jobs(setup) if "selftest" in arguments.only else {}
    if "python" in arguments.only:
        jobs["python"] = python_job(setup)
    passed = run_together(setup, jobs)
    if arguments.record and not passed:
        raise GateError("a check failed, so no figures are recorded")
    if "timing" in arguments.only:
        passed &= check_timing(setup, arguments.workload, arguments.figures, arguments.record)
    return passed


def main() -> int:
    arguments = parse_arguments()
    # The jobs are in process groups of their own, so they end only if this process unwinds.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    start = time.monotonic()
    try:
        with tempfile.TemporaryDirectory(prefix="oxidnn-gate-") as scratch:
            passed = run_gate(arguments, Path(scratch))
    except (GateError, OSError, subprocess.TimeoutExpired) as error:
        print(f"error: {error}", file=sys.stderr)
        passed = False
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    print(f"the gate {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
