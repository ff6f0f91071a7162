"""The speed of a manifest beside native PyTorch: small calls, whole steps, and the first step.

    python benchmarks/speed.py [MANIFEST] [--json FILE] [--only NAME...] [--jobs N]
    python benchmarks/speed.py --memory

Each step runs in processes of its own. First steps run side by side, and all else has the machine
to itself. Errors are against float32, over native's. `--memory` feeds `add` 100,000 shapes.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import models
import psutil
import torch
from common import FLAGREG, launches, machine, side_by_side, triton_kernels

import flagreg

SMALL = ("add", "gelu", "softmax", "sum", "mm")
DROP = '[[drop]]\nid = "fast-launch"\nreason = "To time the stock path."\n'
SHAPES = 100_000


def small_calls(manifest: str, folder: Path) -> dict[str, dict[str, float]]:
    x, y = torch.randn(2, 32, 32, device="cuda")
    turned, long, sizes = x.t(), torch.randn(2**20, device="cuda"), itertools.count(1025)
    works = {
        "add": lambda: x + y,
        "gelu": lambda: torch.nn.functional.gelu(x),
        "softmax": lambda: x.softmax(1),
        "sum": x.sum,
        "mm": lambda: x @ y,
        "diverted": lambda: turned * y,
        "diverted, a new number": lambda: turned * random.random(),
        "add, a new number": lambda: x + random.random(),
        "neg, a new size": lambda: long[: next(sizes)].neg(),
        "softmax, a new size": lambda: long[: 2**15 + next(sizes)].softmax(0),
        "sum, a new size": lambda: long[: 2**18 + next(sizes)].sum(),
    }
    parent = Path(manifest).resolve() if Path(manifest).exists() else manifest
    (stock := folder / "stock.toml").write_text(f'schema = 1\nextends = "{parent}"\n{DROP}')
    manifests = {"native": None, "flagreg": manifest, "stock": stock}
    with flagreg.activate(manifest, strict=True):
        ours = [[works[name]() for _ in range(3)][-1] for name in SMALL]
    torch.testing.assert_close(ours, [works[name]() for name in SMALL])
    return side_by_side({name: (work, 500) for name, work in works.items()}, manifests, rounds=5)


def first_step(name: str, manifest: str | None) -> float:
    with flagreg.activate(manifest, strict=True) if manifest else nullcontext():
        step = models.build(name, "cuda", torch.bfloat16, models.FULL)
        torch.cuda.synchronize()
        began = time.perf_counter()
        step()
        torch.cuda.synchronize()
        return time.perf_counter() - began


def steady(name: str, manifest: str) -> dict[str, Any]:
    """Times a step, once a line on stdin says that the machine is free."""
    torch.backends.cudnn.allow_tf32 = False
    wide = models.build(name, "cuda", torch.float32, models.FULL)
    reference = {key: value.cpu() for key, value in wide().items()}
    del wide
    step, row = models.build(name, "cuda", torch.bfloat16, models.FULL), {}
    for label, own in (("native", None), ("flagreg", manifest)):
        with flagreg.activate(own, strict=True) if own else nullcontext():
            with triton_kernels() as in_triton:
                step(), step()
            torch.cuda.reset_peak_memory_stats()
            error, _ = models.errors(step(), reference)
            row[label] = {"error": error, "bytes": torch.cuda.max_memory_allocated()}
            launched = launches(step)
    row["triton"] = sum(launched[kernel] for kernel in in_triton), launched.total()
    print("ready", flush=True)
    input()
    times = side_by_side({name: (step, 5)}, {"native": None, "flagreg": manifest}, rounds=3)
    for label, seconds in times[name].items():
        row[label]["seconds"] = seconds
    return row


def start(*arguments: str, **env: Any) -> "subprocess.Popen[str]":
    command, pipe = [sys.executable, __file__, *arguments], subprocess.PIPE
    own = os.environ | {name: str(value) for name, value in env.items()}
    return subprocess.Popen(command, env=own, stdin=pipe, stdout=pipe, text=True)


def result(process: "subprocess.Popen[str]") -> Any:
    output, _ = process.communicate("\n")
    if process.returncode:
        sys.exit(f"{process.args} failed")
    return json.loads(output.splitlines()[-1])


def caches(folder: Path) -> dict[str, Path]:
    return {"TRITON_CACHE_DIR": folder / "triton", "FLAGGEMS_CACHE_DIR": folder / "gems"}


def first_steps(
    manifest: str, names: list[str], folder: Path, jobs: int, **env: Path
) -> dict[str, float]:
    def first(name: str) -> float:
        return result(start(manifest, "--first", name, **caches(folder / name), **env))

    with ThreadPoolExecutor(jobs) as pool:
        return dict(zip(names, pool.map(first, names), strict=True))


def steps(manifest: str, names: list[str], folder: Path, jobs: int) -> dict[str, Any]:
    rows = {}
    for at in range(0, len(names), jobs):
        group = {n: start(manifest, "--steady", n, **caches(folder / n)) for n in names[at:][:jobs]}
        for process in group.values():
            process.stdout.readline()
        rows |= {name: result(process) for name, process in group.items()}
    return rows


def warm(manifest: str, names: list[str], folder: Path, jobs: int) -> Path:
    def record(name: str) -> str:
        program = [sys.executable, __file__, "native", "--first", name]
        path = folder / f"{name}.jsonl"
        command = [*FLAGREG, "record", manifest, "--per-op=1000", "-o", path, "--", *program]
        subprocess.run(command, check=True, stdout=sys.stderr, cwd=folder)
        return f"--calls={path}"

    with ThreadPoolExecutor(jobs) as pool:
        command = [*FLAGREG, "warm", manifest, "-o", folder / "cache", *pool.map(record, names)]
    subprocess.run(command, check=True, stdout=sys.stderr, cwd=folder)
    return folder / "cache"


def show_small(small: dict[str, dict[str, float]]) -> None:
    print("| Microseconds | Native | flagreg | Without fast-launch |")
    for name, times in small.items():
        print(f"| {name} | {' | '.join(f'{seconds * 1e6:.1f}' for seconds in times.values())} |")
    mean = statistics.geometric_mean(small[n]["flagreg"] / small[n]["native"] for n in SMALL)
    print(f"The first five take {mean:.2f} of native's time, in geometric mean.\n", flush=True)


def show_steps(rows: dict[str, Any]) -> None:
    print("| Step | Native ms | flagreg ms | Time | Triton | Memory | Error |")
    ratios = []
    for name, row in rows.items():
        ours, native = row["flagreg"], row["native"]
        over = {key: ours[key] / native[key] for key in ("seconds", "bytes", "error")}
        cells = [f"{each['seconds'] * 1e3:.1f}" for each in (native, ours)]
        cells += [f"{over['seconds']:.2f}", f"{row['triton'][0] / row['triton'][1]:.0%}"]
        cells += [f"{over['bytes']:.2f}", f"{over['error']:.2f}"]
        print(f"| {name} | {' | '.join(cells)} |")
        ratios.append(over["seconds"])
    triton, total = map(sum, zip(*(row["triton"] for row in rows.values()), strict=True))
    mean = statistics.geometric_mean(ratios)
    print(f"Time is {mean:.2f} in geometric mean, with {triton / total:.0%} of launches on Triton.")


def memory(manifest: str) -> None:
    x = torch.randn(SHAPES, device="cuda")
    with flagreg.activate(manifest, strict=True):
        for n in range(1, SHAPES + 1):
            for _ in range(1 if n % 5 else 18):  # each fifth shape gets a trace
                x[:n] + x[:n]
            if n % (SHAPES // 5) == 0:
                host, device = psutil.Process().memory_info().rss, torch.cuda.memory_reserved()
                print(f"{n} shapes: {host / 1e6:.0f} MB on the host, {device / 1e6:.0f} reserved")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("manifest", nargs="?", default="sm90")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--only", nargs="+", choices=models.NAMES, default=list(models.NAMES))
    parser.add_argument("--jobs", type=int, default=max(os.cpu_count() * 3 // 4, 1))
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--first", help=argparse.SUPPRESS)
    parser.add_argument("--steady", help=argparse.SUPPRESS)
    options = parser.parse_args()
    manifest = options.manifest
    manifest = str(Path(manifest).resolve()) if Path(manifest).is_file() else manifest
    if options.first:
        return print(first_step(options.first, None if manifest == "native" else manifest))
    if options.steady:
        return print(json.dumps(steady(options.steady, manifest)))
    print(machine(), flush=True)
    if options.memory:
        return memory(manifest)
    subprocess.run([*FLAGREG, "build"], check=True, stdout=sys.stderr)
    names, jobs, firsts = options.only, options.jobs, {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        show_small(small := small_calls(manifest, folder))
        for kind, own in (("Native", "native"), ("Cold", manifest)):
            firsts[kind] = first_steps(own, names, folder / kind, jobs)
        show_steps(rows := steps(manifest, names, folder / "Cold", jobs))
        cache = warm(manifest, names, folder, jobs)
        firsts["Warmed"] = first_steps(manifest, names, folder, jobs, FLAGREG_CACHE=cache)
    print(f"| First step, in seconds | {' | '.join(names)} |")
    for kind, found in firsts.items():
        print(f"| {kind} | {' | '.join(f'{seconds:.1f}' for seconds in found.values())} |")
    if options.json:
        found = {"machine": machine(), "small": small, "steps": rows, "first": firsts}
        options.json.write_text(json.dumps(found))
    return None


if __name__ == "__main__":
    main()
