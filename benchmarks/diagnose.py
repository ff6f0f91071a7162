"""Does `flagreg diagnose` find what breaks a Llama on an H100, and what does shadow mode cost?

    python benchmarks/diagnose.py {culprits,cost} FOLDER [options of workloads.py]

`culprits` diagnoses the forward pass and the training step from `--no-exclusions`. It then runs
each under the proposed overlay, and under stock FlagGems with the proposed conditions alone. That
warms the kernels for `cost`, which runs each under `flagreg run sm90` and in shadow mode.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from common import FLAGREG, STOCK, WORKLOAD, error, machine
from workloads import build

STEPS = {"forward": 100, "training": 20}


def execute(name: str, *command: object) -> subprocess.CompletedProcess[str]:
    """Processes that share FlagGems' tuning database would fight over its lock."""
    cache = Path(os.environ.get("FLAGGEMS_CACHE_DIR", Path.home() / ".flaggems"), name)
    env = os.environ | {"FLAGGEMS_CACHE_DIR": str(cache)}
    return subprocess.run(list(map(str, command)), env=env, stdout=subprocess.PIPE, text=True)


def culprits(name: str, folder: Path, options: list[str]) -> str:
    program, out = [*WORKLOAD, name, *options], folder / name
    overlay, alone = folder / f"{name}.toml", folder / f"{name}-alone.toml"
    flags = "--no-exclusions", "--output", out, "--propose", overlay
    report = execute(name, *FLAGREG, "diagnose", "sm90", *flags, "--", *program).stdout
    entries = {
        f'[[exclude]]\nops = ["{culprit["op"]}"]\nreason = "Found by diagnose."\n{when}\n'
        for culprit in json.loads((out / "diagnosis.json").read_text())["culprits"]
        for when in [f"when = {each}" for each in culprit["when"]] or [""]
    }
    alone.write_text(STOCK + "".join(entries))
    with ThreadPoolExecutor() as pool:
        for cache, manifest in ((f"{name}-overlay", overlay), (name, alone)):
            run = *FLAGREG, "run", manifest, "--strict", "--"
            pool.submit(execute, cache, *run, *program, "--save", f"{manifest}.pt")
    return report


def accuracy(name: str, folder: Path) -> str:
    exact = build(name, dtype=torch.float32)()
    results = {"native": build(name)()}
    for label, manifest in (("the overlay", name), ("its conditions alone", f"{name}-alone")):
        results[label] = torch.load(saved := folder / f"{manifest}.toml.pt")
        saved.unlink()
    errors = ", ".join(f"{label} {error(value, exact):.3g}" for label, value in results.items())
    return f"{name}, relative error against float32: {errors}"


def cost(name: str, folder: Path, options: list[str]) -> str:
    program, out = [*WORKLOAD, name, "--steps", STEPS[name], *options], folder / f"{name}-cost"
    plain = execute(f"{name}-overlay", *FLAGREG, "run", "sm90", "--strict", "--", *program)
    flags = "--method", "shadow", "--output", out
    report = execute(f"{name}-overlay", *FLAGREG, "diagnose", "sm90", *flags, "--", *program)
    before, after = (
        json.loads(next(line for line in text.splitlines() if line.startswith("{")))
        for text in (plain.stdout, (out / "run-1.log").read_text())
    )
    ratios = (
        f"{k} {before[k]:.3g} to {after[k]:.3g} ({after[k] / before[k]:.2f}x)" for k in before
    )
    return f"{report.stdout}{name}, {STEPS[name]} steps: {', '.join(ratios)}"


def main(what: str, where: str, *options: str) -> None:
    (folder := Path(where)).mkdir(exist_ok=True)
    print(machine())
    if what == "cost":
        for name in STEPS:
            print(cost(name, folder, list(options)), flush=True)
        return
    with ThreadPoolExecutor() as pool:
        for report in pool.map(lambda name: culprits(name, folder, list(options)), STEPS):
            print(report, flush=True)
    for name in STEPS:
        print(accuracy(name, folder), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
