"""What `fast-launch` gains on an H100, beside native PyTorch and the stock launch path.

    python benchmarks/launch.py [--json FILE] [--configs N]
    python benchmarks/launch.py --memory

Each pair of manifests differs in the patch alone, so the same ops run on FlagGems. The patch must
give the stock path's bits before anything is timed. `--memory` feeds it 100,000 distinct shapes.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from common import STOCK, machine, side_by_side
from workloads import build, try_few_configurations

import flagreg

PATCH = '[[patch]]\nname = "fast-launch"\nreason = "To time it."\n'
DROP = '[[drop]]\nid = "fast-launch"\nreason = "To time the stock path."\n'
WITHOUT_MUL = f'{STOCK}[[exclude]]\nops = ["mul"]\nreason = "It gives the Llama NaN logits."\n'
PAIRS = {
    "sm90": (f'schema = 1\nextends = "sm90"\n{DROP}', 'schema = 1\nextends = "sm90"\n'),
    "all but mul": (WITHOUT_MUL, WITHOUT_MUL + PATCH),
}
SHAPES = 100_000


def speed(folder: Path) -> dict[str, dict[str, dict[str, float]]]:
    x, y = torch.randn(2, 32, 32, device="cuda")
    works = {
        "add": (lambda: x + y, 500),
        "add, a new number": (lambda: x + random.random(), 500),
        "gelu": (lambda: torch.nn.functional.gelu(x), 500),
        "softmax": (lambda: x.softmax(1), 500),
        "sum": (x.sum, 500),
        "mm": (lambda: x @ y, 500),
        "Llama forward": (build("forward"), 8),
    }
    results = {}
    for pair, texts in PAIRS.items():
        manifests, outputs = {"native": None}, []
        for label, text in zip(("stock", "fast-launch"), texts, strict=True):
            manifests[label] = folder / f"{label}.toml"
            manifests[label].write_text(text)
            random.seed(0)
            with flagreg.activate(manifests[label], strict=True):
                outputs.append([[work() for _ in range(3)][-1] for work, _ in works.values()])
            with flagreg.activate(manifests[label], strict=True, record=True) as act:
                works["Llama forward"][0]()
            calls = [sum(c[kind] for c in act.stats().values()) for kind in ("kernel", "diverted")]
            print(
                f"{pair}, {label}: the Llama has {calls[0]} calls on FlagGems, {calls[1]} diverted"
            )
        if not all(map(torch.equal, *outputs)):
            sys.exit(f"under {pair}, fast-launch does not give the stock path's bits")
        results[pair] = side_by_side(works, manifests, rounds=5)
        for name, times in results[pair].items():
            cells = " | ".join(f"{seconds * 1e6:.1f}" for seconds in times.values())
            print(
                f"| {name} | {cells} | {times['stock'] / times['fast-launch']:.2f}x |", flush=True
            )
    return results


def memory() -> None:
    x = torch.randn(SHAPES, device="cuda")
    with flagreg.activate("sm90", strict=True):
        for n in range(1, SHAPES + 1):
            for _ in range(1 if n % 5 else 3):  # each fifth shape gets a trace
                x[:n] + x[:n]
            if n % (SHAPES // 5) == 0:
                host, device = psutil.Process().memory_info().rss, torch.cuda.memory_reserved()
                print(f"{n} shapes: {host / 1e6:.0f} MB on the host, {device / 1e6:.0f} reserved")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=Path)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--configs", type=int, help="the most that an autotuner may try")
    options = parser.parse_args()
    print(machine())
    if options.memory:
        return memory()
    if options.configs:
        try_few_configurations(options.configs)
    print("| microseconds | native | stock | fast-launch | gain |")
    with tempfile.TemporaryDirectory() as folder:
        results = speed(Path(folder))
    if options.json:
        options.json.write_text(json.dumps({"machine": machine(), "seconds": results}))
    return None


if __name__ == "__main__":
    main()
