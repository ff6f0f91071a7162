"""The portable kernels' speed beside PyTorch's own, on an H100 or H200.

    python benchmarks/portable.py [--only copy sum]

Each call is an unmodified one on large tensors, under a manifest that gives every op to the
portable kernels. It must run there alone, and give native's result, before it is timed.
"""

import argparse
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from common import machine, side_by_side
from torch import Tensor

import flagreg
from flagreg.rules.check import check

BARE = "sm90-bare"
SIDE = 2**14
CHECKED_STEP = 61
ROW = "{:10} {:28} {:>9} {:>9} {:>7} {:>7}"


class Case(NamedTuple):
    kind: str
    name: str
    call: Callable[[], Tensor]
    moved: int = 0
    """The bytes that it must read and write, where those bound its time."""


def bound_by_memory(dtype: torch.dtype, side: int, device: str) -> Iterator[Case]:
    x, y, out = (torch.randn(side, side, dtype=dtype, device=device) for _ in range(3))
    row, mask, half = x[0].clone(), y > 0, side // 2
    for kind, name, call, tensors in (
        ("copy", "dense", lambda: out.copy_(x), 2),
        ("copy", "sliced", lambda: x[:, :half].contiguous(), 1),
        ("copy", "transposed", lambda: out.copy_(x.T), 2),
        ("copy", "cat", lambda: torch.cat([x, y], 1), 4),
        ("fill", "dense", lambda: out.fill_(3), 1),
        ("fill", "sliced", lambda: out[:, :half].zero_(), 0.5),
        ("pointwise", "relu", lambda: x.relu(), 2),
        ("pointwise", "add", lambda: x + y, 3),
        ("pointwise", "mul by a row", lambda: x * row, 2),
        ("pointwise", "exp", lambda: x.exp(), 2),
        ("pointwise", "where", lambda: torch.where(mask, x, y), 3 + 1 / dtype.itemsize),
        ("reduction", "sum", lambda: x.sum(), 1),
        ("reduction", "sum of rows", lambda: x.sum(1), 1),
        ("reduction", "sum of columns", lambda: x.sum(0), 1),
        ("reduction", "mean of short rows", lambda: x.view(-1, 128).mean(1), 1),
        ("reduction", "amax of rows", lambda: x.amax(1), 1),
        ("reduction", "argmax of rows", lambda: x.argmax(1), 1),
        ("reduction", "var of rows", lambda: x.var(1), 1),
    ):
        yield Case(kind, f"{name}, {str(dtype)[6:]}", call, int(tensors * x.nbytes))


def others(side: int, device: str) -> Iterator[Case]:
    x = torch.randn(side // 4, side // 4, device=device)
    index, half = torch.randint(len(x), x.shape, device=device), x.bfloat16()
    rows, out = index[0].clone(), torch.empty_like(x)
    images = torch.randn(side // 512 + 1, 64, 56, 56, dtype=torch.bfloat16, device=device)
    weight = torch.randn(64, 64, 3, 3, dtype=torch.bfloat16, device=device)
    backward = torch.ops.aten.convolution_backward
    how = None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True, True, False]
    for name, call in (
        ("cumsum of rows", lambda: x.cumsum(1)),
        ("index_select", lambda: x.index_select(0, rows)),
        ("gather", lambda: x.gather(1, index)),
        ("index_add", lambda: x.index_add(0, rows, x)),
        ("scatter_add", lambda: x.scatter_add(1, index, x)),
        ("sort of rows", lambda: x.sort(1).values),
        ("uniform_, and its mean", lambda: out.uniform_().mean()),
        ("mm, bfloat16", lambda: half @ half),
        ("conv2d, bfloat16", lambda: F.conv2d(images, weight, padding=1)),
        ("its gradients", lambda: backward(images, images, weight, *how)[0]),
        ("max_pool2d, bfloat16", lambda: F.max_pool2d(images, 3, 2, 1)),
    ):
        yield Case("other", name, call)


def write_manifest(folder: Path) -> Path:
    (kernel,) = (k for k in check(BARE).manifest.aten_kernels if k.name == "portable")
    (path := folder / "portable.toml").write_text(
        f"schema = 1\nextends = {BARE!r}\n[[exclude]]\n"
        f"ops = {[*kernel.spec.ops, 'sum.default', 'mean.default', 'sort.default', 'conv2d']}\n"
        'instead = [{ kernel = "portable" }]\nreason = "So that they can be timed."\n'
    )
    return path


def find_faults(cases: list[Case], manifest: Path) -> dict[Case, str]:
    """The cases that must not be timed, and why."""

    def count() -> Counter[str]:
        return Counter(c["via"] for c in activation.usage()["calls"] for _ in range(c["count"]))

    faults, results = {}, {}
    with flagreg.activate(manifest, record=True, strict=True) as activation:
        for case in cases:
            before, result = count(), case.call()
            if set(ran_on := count() - before) != {"vendored"}:
                faults[case] = f"it ran on {dict(ran_on)}"
            results[case] = result.flatten()[::CHECKED_STEP].cpu()
    for case in cases:
        expected = case.call().flatten()[::CHECKED_STEP].cpu().double()
        if not (error := (results[case] - expected).norm() / expected.norm().clamp(min=1)) < 1e-2:
            faults[case] = f"its error is {error:.1e}"
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    options = parser.parse_args()
    torch.manual_seed(0)
    dtypes = torch.float32, torch.bfloat16
    cases = [case for dtype in dtypes for case in bound_by_memory(dtype, SIDE, "cuda")]
    cases = [
        case
        for case in (*cases, *others(SIDE, "cuda"))
        if any(part in f"{case.kind} {case.name}" for part in options.only)
    ]
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_manifest(Path(folder))
        faults = find_faults(cases, manifest)
        works = {case: (case.call, 30) for case in cases if case not in faults}
        times = side_by_side(works, {"native": None, "portable": manifest})

    print(machine(), ROW.format("", "", "native ms", "ours ms", "TB/s", "speed"), sep="\n")
    speeds = defaultdict(list)
    for case, found in times.items():
        native, ours = found.values()
        speeds[case.kind].append(native / ours)
        rate = f"{case.moved / ours / 1e12:.2f}" if case.moved else ""
        figures = f"{native * 1e3:.3f}", f"{ours * 1e3:.3f}", rate, f"{native / ours:.0%}"
        print(ROW.format(case.kind, case.name, *figures))
    for kind, found in speeds.items():
        print(f"{kind}: {statistics.geometric_mean(found):.0%}, and at least {min(found):.0%}")
    for case, why in faults.items():
        print(f"FAILED {case.kind} {case.name}: {why}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
