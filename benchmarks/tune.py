"""Runs `flagreg tune sm90` on three models on an H100, and times the outcome beside native.

    python benchmarks/tune.py FOLDER [--configs N] [--repeats N]

The exit status is 1 unless, under its overlay, each model takes at most 1.05 times native's time,
and has at most 1.5 times native's error against float32. Native is timed twice, to show the noise.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from common import FLAGREG, WORKLOAD, error, machine, side_by_side
from workloads import NAMES, build, try_few_configurations

import flagreg

TUNED_STEPS = {"forward": 100, "training": 20, "resnet": 40}
TIMED_STEPS = {"forward": 30, "training": 4, "resnet": 15}
ROUNDS = 9


def calls(step: Callable[[], object], manifest: Path | str, *kinds: str) -> int:
    """In a second step, since the first has the autotuners' calls as well."""
    for _ in range(2):
        with flagreg.activate(manifest, strict=True, record=True) as act:
            step()
    return sum(counts[kind] for counts in act.stats().values() for kind in kinds)


def compare(name: str, overlay: Path | str) -> dict[str, float]:
    exact, step = build(name, dtype=torch.float32)(), build(name)
    errors = {"native error": error(step(), exact)}
    with flagreg.activate(overlay, strict=True):
        errors["tuned error"] = error([step() for _ in range(3)][-1], exact)
    counts = {"routed": calls(step, "sm90", "kernel", "diverted")}
    counts["kept"] = calls(step, overlay, "kernel")
    manifests = {"native": None, "sm90": "sm90", "tuned": overlay, "native again": None}
    times = side_by_side({name: (step, TIMED_STEPS[name])}, manifests, ROUNDS)[name]
    return errors | counts | times


def passes(row: dict[str, float]) -> bool:
    return row["tuned"] <= 1.05 * row["native"] and row["tuned error"] <= 1.5 * row["native error"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--configs", type=int, help="the most that an autotuner may try")
    parser.add_argument("--repeats", default="3")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    few = ["--configs", str(options.configs)] if options.configs else []
    for name in NAMES:
        flags = "--output", options.folder / name, "--propose", options.folder / f"{name}.toml"
        program = *WORKLOAD, name, "--steps", str(TUNED_STEPS[name]), *few
        command = [*FLAGREG, "tune", "sm90", *flags, "--repeats", options.repeats, "--", *program]
        subprocess.run(command, check=True)
    if options.configs:
        try_few_configurations(options.configs)
    results = {}
    for name in NAMES:
        overlay = options.folder / f"{name}.toml"
        results[name] = row = compare(name, overlay if overlay.exists() else "sm90")
        labels = "native", "native again", "sm90", "tuned"
        times = ", ".join(f"{key} {row[key] * 1e3:.2f} ms" for key in labels)
        print(
            f"{name}: {times} ({row['tuned'] / row['native']:.3f}x); errors "
            f"{row['native error']:.3g} native, {row['tuned error']:.3g} tuned; "
            f"{row['kept']} calls on FlagGems, of the {row['routed']} that sm90 routes",
            flush=True,
        )
    (options.folder / "tune.json").write_text(json.dumps({"machine": machine(), "rows": results}))
    return int(not all(map(passes, results.values())))


if __name__ == "__main__":
    sys.exit(main())
