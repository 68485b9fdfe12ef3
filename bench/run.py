#!/usr/bin/env python3
"""Time workloads on oxidnn and on the peer, one after the other, and compare them.

    bench/run.py bench/workloads/gpu/resnet50-train.txt

Both sides tune. On the CPU, files with "infer" in their name pack their weights ahead of time, as the peer does there.
This Python needs PyTorch; oxidnn is built with cargo unless --binary names it.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

BENCH = Path(__file__).resolve().parent


def built_binary() -> Path:
    subprocess.run(["cargo", "build", "--release", "--locked", "-p", "oxidnn-cli"], cwd=BENCH.parent, check=True)
    return BENCH.parent / "target" / "release" / "oxidnn"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cpu for files in a folder named so")
    parser.add_argument("--binary", type=Path, help="the oxidnn command to measure")
    parser.add_argument("--tf32", action="store_true", help="allow TF32 on both sides")
    parser.add_argument("--untuned", action="store_true", help="let oxidnn trust its estimates")
    parser.add_argument("--rows", type=Path, help="keep both sides' JSON rows in this folder")
    args, for_compare = parser.parse_known_args()

    device = args.device or ("cpu" if all(file.resolve().parent.name == "cpu" for file in args.files) else "cuda")
    both = ["--device", device] + ["--tf32"] * args.tf32
    ours = [args.binary or built_binary(), "replay", "--json", *both] + ["--tune"] * (not args.untuned)
    packed = [file for file in args.files if device == "cpu" and "infer" in file.name]
    plain = [file for file in args.files if file not in packed]

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.rows or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "oxidnn.jsonl").open("w") as rows:
            for files, flags in ((plain, []), (packed, ["--prepack"])):
                if files:
                    subprocess.run([*ours, *flags, *files], stdout=rows, check=False)
        with (folder / "peer.jsonl").open("w") as rows:
            subprocess.run([sys.executable, BENCH / "peer.py", *both, *args.files], stdout=rows, check=False)
        # A line that failed on either side is missing from its rows, which the comparison reports.
        compare = [sys.executable, BENCH / "compare.py", folder / "oxidnn.jsonl", folder / "peer.jsonl", "--all"]
        sys.exit(subprocess.run([*compare, *for_compare], check=False).returncode)


if __name__ == "__main__":
    main()
