"""The time and memory of `flagreg check`, and how they grow with a manifest.

python benchmarks/check.py
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FLAGREG = [sys.executable, "-m", "flagreg"]


def measure(label: str, *manifests: Path) -> None:
    """The median time and the peak memory of the whole process, over five runs."""
    seconds, megabytes = [], []
    for _ in range(5):
        start = time.perf_counter()
        process = subprocess.Popen([*FLAGREG, "check", *manifests], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"check failed on {label}")
        seconds.append(time.perf_counter() - start)
        megabytes.append(usage.ru_maxrss * 1024 / 1e6)
    print(f"{label}: {statistics.median(seconds):.2f} s, {max(megabytes):.0f} MB")


def main() -> None:
    measure("the bundled manifests")
    plan = json.loads(subprocess.check_output([*FLAGREG, "plan", "gfx950", "--json"]))
    ops = [key for key in plan["routes"] if key.endswith(".Tensor") and "shift" not in key]
    ops = [key for key in ops if plan["routes"][key]["status"] == "registered"]
    with tempfile.TemporaryDirectory() as folder:
        for entries in (100, 1_000, 10_000):
            lines = ['schema = 1\nextends = "gfx950"']
            for size, op in zip(range(entries), itertools.cycle(ops)):
                lines.append(f'[[exclude]]\nops = ["{op}"]\nwhen = {{ numel = {size} }}')
                lines.append(f'reason = "Wrong for {size} elements."')
            (path := Path(folder, "large.toml")).write_text("\n".join(lines))
            measure(f"{entries} entries", path)


if __name__ == "__main__":
    main()
