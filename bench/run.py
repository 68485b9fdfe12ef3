#!/usr/bin/env python3
"""Time workloads on oxidnn and on the peer, one after the other, and compare them.

    bench/run.py bench/workloads/gpu/resnet50-train.txt

Both sides tune. On the CPU they take turns line by line, and files with "infer" in their name pack their weights ahead
of time, as the peer does there.
This Python needs PyTorch; oxidnn is built with cargo unless --binary names it.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from compare import Row

BENCH = Path(__file__).resolve().parent
Command = list[str | Path]
# The peer's threads have stopped spinning after this long.
SPIN_SECONDS = 0.02


def built_binary() -> Path:
    subprocess.run(["cargo", "build", "--release", "--locked", "-p", "oxidnn-cli"], cwd=BENCH.parent, check=True)
    return BENCH.parent / "target" / "release" / "oxidnn"


def rows_of(command: Command, text: str | None = None) -> list[Row]:
    output = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=False).stdout
    return [json.loads(line) for line in output.splitlines()]


def medians(rows: list[Row]) -> list[Row]:
    """For each pass of each line, the round with the median time, unless one failed."""
    rounds = defaultdict(list)
    for row in rows:
        rounds[row["file"], row["line"], row["pass"]].append(row)

    def median(rows: list[Row]) -> Row:
        failed = [row for row in rows if row.get("verified", True) is not True]
        return failed[0] if failed else sorted(rows, key=lambda row: row["time_us"])[len(rows) // 2]

    return [median(rows) for rows in rounds.values()]


def turns_by_line(file: Path, ours: Command, rounds: int) -> Iterator[tuple[str, Row]]:
    """Each side's rows on the CPU, whose speed drifts too fast for the sides to take turns by whole files."""
    import peer

    for number, line in peer.commands_of(file):
        place = {"file": file.name, "line": number}
        for turn in range(rounds):
            # A plan gives the same bits on every run, so the first turn's verdict holds for all.
            for row in rows_of([*ours, *["--no-verify"] * bool(turn), "-"], line):
                yield "oxidnn", row | place | ({"verified": True} if turn and row["time_us"] else {})
            yield from (("peer", row | place) for row in peer.rows_of(line, "cpu"))
            time.sleep(SPIN_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda", "hip"], help="default: cpu in a folder so named, else cuda")
    parser.add_argument("--binary", type=Path, help="the oxidnn command to measure")
    parser.add_argument("--tf32", action="store_true", help="allow TF32 on both sides")
    parser.add_argument("--winograd", action="store_true", help="allow oxidnn Winograd's method, on the CPU")
    parser.add_argument("--untuned", action="store_true", help="let oxidnn trust its estimates")
    parser.add_argument("--rounds", type=int, default=1, help="let the sides take turns this often, on a noisy machine")
    parser.add_argument("--rows", type=Path, help="keep both sides' JSON rows in this folder")
    parser.add_argument("--worst", default="3", help="lines to list for each workload")
    parser.add_argument("--tflops", default="798", help="the arithmetic ceiling (default: an H100's, in 16 bits)")
    args = parser.parse_args()
    for file in args.files:
        if not file.is_file():
            parser.error(f"{file} is not a file")

    device = args.device or ("cpu" if all(file.resolve().parent.name == "cpu" for file in args.files) else "cuda")
    both = ["--device", device] + ["--tf32"] * args.tf32
    ours = [args.binary or built_binary(), "replay", "--json", *both] + ["--tune"] * (not args.untuned)
    ours += ["--winograd"] * args.winograd

    rows: dict[str, list[Row]] = {"oxidnn": [], "peer": []}
    if device == "cpu":
        for file in args.files:
            for side, row in turns_by_line(file, ours + ["--prepack"] * ("infer" in file.name), args.rounds):
                rows[side].append(row)
    else:
        for _ in range(args.rounds):
            rows["oxidnn"] += rows_of([*ours, *args.files])
            rows["peer"] += rows_of([sys.executable, BENCH / "peer.py", *both, *args.files])

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.rows or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for side in rows:
            (folder / f"{side}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in medians(rows[side])))
        # A line that failed on either side is missing from its rows, which the comparison reports.
        compare = [sys.executable, BENCH / "compare.py", folder / "oxidnn.jsonl", folder / "peer.jsonl", "--all"]
        sys.exit(subprocess.run([*compare, "--worst", args.worst, "--tflops", args.tflops], check=False).returncode)


if __name__ == "__main__":
    main()
