#!/usr/bin/env python3
"""What starting costs with an empty cache: one convolution, a new shape, a run, a workload, and a PyTorch model."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BENCH = Path(__file__).resolve().parent


def seconds_with_empty_cache(*command: str | Path, quiet: bool = False) -> float:
    with tempfile.TemporaryDirectory() as cache:
        # NVRTC has a cache of its own.
        environment, start = os.environ | {"OXIDNN_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}, time.perf_counter()
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL if quiet else None, check=True)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", type=Path, default=BENCH / "workloads" / "gpu" / "resnet50-train.txt")
    parser.add_argument(
        "--built", type=Path, help="a folder that holds oxidnn and examples/first_call [default: build]"
    )
    args = parser.parse_args()
    if not args.built:
        build = ["cargo", "build", "--release", "--locked", "--bin", "oxidnn", "--example", "first_call"]
        subprocess.run(build, cwd=BENCH.parent, check=True)
    built = args.built or BENCH.parent / "target" / "release"

    seconds_with_empty_cache(built / "examples" / "first_call")
    seconds = seconds_with_empty_cache(built / "oxidnn", "warm", args.workload, quiet=True)
    print(f"all plans of {args.workload.stem}, from the start of the process: {seconds:.1f}s")
    seconds_with_empty_cache(sys.executable, BENCH / "models.py", "--first-steps", "resnet50-train")


if __name__ == "__main__":
    main()
