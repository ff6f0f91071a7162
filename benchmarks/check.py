"""The time and memory of `flagreg check` and `diff`, and how they grow with a manifest.

python benchmarks/check.py [--runs N] [ENTRIES...]
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

FLAGREG = [sys.executable, "-m", "flagreg"]
HEAD = """schema = 1
device = { name = "cuda", dispatch-key = "CUDA" }
provider = { vendor = "amd" }"""


def measure(label: str, runs: int, *arguments: str | Path) -> None:
    """Prints the median CPU time and the peak memory of the whole process."""
    seconds, megabytes = [], []
    for _ in range(runs):
        quiet = subprocess.DEVNULL
        process = subprocess.Popen([*FLAGREG, *arguments], stdout=quiet, stderr=quiet)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"failed: {label}")
        seconds.append(usage.ru_utime + usage.ru_stime)
        megabytes.append(usage.ru_maxrss * 1024 / 1e6)
    print(f"{label}: {statistics.median(seconds):.2f} s, {max(megabytes):.0f} MB", flush=True)


def write(path: Path, ops: list[str], sizes: Sequence[int], when: str, reason: str) -> Path:
    """Writes an entry for each size. `when` may name the size as `n`, and the next one as `m`."""
    lines = [HEAD]
    for size in sizes:
        condition = when.format(n=2 * size, m=2 * size + 1)
        lines.append(f'[[exclude]]\nops = ["{ops[size % len(ops)]}"]\nwhen.numel = {condition}')
        lines.append(f'reason = "{reason} for size {size}."')
    path.write_text("\n".join(lines))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*", type=int, default=[100, 1_000, 10_000])
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    measure("check, the bundled manifests", options.runs, "check")
    plan = json.loads(subprocess.check_output([*FLAGREG, "plan", "gfx950", "--json"]))
    many = [key for key in plan["routes"] if key.endswith(".Tensor") and "shift" not in key]
    many = [key for key in many if plan["routes"][key]["status"] != "skipped"]
    with tempfile.TemporaryDirectory() as folder:
        for ops, entries in itertools.product((many, many[:1]), options.entries):
            sizes, scale = range(entries), f"{entries} entries on {len(ops)} op(s)"
            old = write(Path(folder, "old.toml"), ops, sizes, "{n}", "Wrong")
            measure(f"check, {scale}", options.runs, "check", old)
            edits = {
                "unchanged": (sizes, "{n}", "Wrong"),
                "reworded": (sizes, "{n}", "Hangs"),
                "moved": (sizes, "{m}", "Wrong"),
                "widened": (sizes, "{{ min = {n}, max = {m} }}", "Wrong"),
                "half deleted": (sizes[: entries // 2], "{n}", "Wrong"),
            }
            for name, edit in edits.items():
                new = write(Path(folder, "new.toml"), ops, *edit)
                measure(f"diff, {scale}, {name}", options.runs, "diff", old, new)


if __name__ == "__main__":
    main()
