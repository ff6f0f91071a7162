"""The portable kernels' speed beside PyTorch's own, on an H100 or H200.

    python benchmarks/portable.py [--only rows pooling]

Each call is an unmodified one on large tensors, under a manifest that gives every op to the
portable kernels. It must run there alone, and give native's result, before it is timed. A
time is the device's, with the calls queued ahead of it.
"""

import argparse
import math
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from common import compiled_together, machine, queued_microseconds
from torch import Tensor

import flagreg
from flagreg.rules.check import check

BARE = "sm90-bare"
SIDE = 2**13
CHECKED_STEP = 61
MOST_ERROR = 2e-2
ROW = "{:10} {:40} {:>9} {:>9} {:>7}"


class Case(NamedTuple):
    kind: str
    name: str
    call: Callable[[], Any]
    is_prepared: bool = False
    """Whether `call` returns the function to time."""
    is_random: bool = False

    def ready(self) -> Callable[[], Tensor]:
        return self.call() if self.is_prepared else self.call


Cases = Iterator[Case]


def bound_by_memory(dtype: torch.dtype) -> Cases:
    x, y, out = (_drawn(SIDE, SIDE, dtype=dtype) for _ in range(3))
    halves = torch.empty_like(x, dtype=torch.half)
    row, mask, half = x[0].clone(), y > 0, SIDE // 2
    for kind, name, call in (
        ("copy", "dense", lambda: out.copy_(x)),
        ("copy", "sliced", lambda: x[:, :half].contiguous()),
        ("copy", "transposed", lambda: out.copy_(x.T)),
        ("copy", "permuted", lambda: x.view(32, -1, 16, 128).transpose(1, 2).contiguous()),
        ("copy", "to channels-last", lambda: x.view(64, 256, -1).mT.contiguous()),
        (
            "copy",
            "transposed cast",
            lambda: halves.copy_(x.T),
        ),
        ("pointwise", "add a transpose", lambda: x + y.T),
        ("copy", "cat", lambda: torch.cat([x, y], 1)),
        ("fill", "dense", lambda: out.fill_(3)),
        ("fill", "sliced", lambda: out[:, :half].zero_()),
        ("pointwise", "relu", lambda: x.relu()),
        ("pointwise", "add", lambda: x + y),
        ("pointwise", "mul by a row", lambda: x * row),
        ("pointwise", "exp", lambda: x.exp()),
        ("pointwise", "where", lambda: torch.where(mask, x, y)),
        ("reduction", "sum", lambda: x.sum()),
        ("reduction", "sum of rows", lambda: x.sum(1)),
        ("reduction", "sum of columns", lambda: x.sum(0)),
        ("reduction", "mean of short rows", lambda: x.view(-1, 128).mean(1)),
        ("reduction", "amax of rows", lambda: x.amax(1)),
        ("reduction", "argmax of rows", lambda: x.argmax(1)),
        ("reduction", "var of rows", lambda: x.var(1)),
    ):
        yield Case(kind, f"{name}, {str(dtype)[6:]}", call)


def _drawn(*shape: int, dtype: torch.dtype = torch.bfloat16, last: bool = False) -> Tensor:
    x = torch.randn(shape, dtype=dtype, device="cuda")
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x


def _with_gradient(kind: str, name: str, function: Callable[..., Tensor], *given: Tensor) -> Cases:
    """A call, and its backward alone on a graph that is built under each manifest in turn."""
    yield Case(kind, name, partial(function, *given))

    noise = _drawn(function(*given).numel())

    def prepared() -> Callable[[], Tensor]:
        operands = [x.detach().requires_grad_() for x in given]
        result = function(*operands)
        grad = torch.empty_like(result).copy_(noise[: result.numel()].view(result.shape))
        return lambda: torch.autograd.grad(result, operands, grad, retain_graph=True)[0]

    yield Case(kind, f"{name}, backward", prepared, is_prepared=True)


def pooling() -> Cases:
    for last, format in enumerate(("contiguous", "channels-last")):
        x = _drawn(32, 128, 112, 112, last=bool(last))
        small = _drawn(16, 256, 64, 64, last=bool(last))
        for name, function, operand in (
            ("max", partial(F.max_pool2d, kernel_size=3, stride=2, padding=1), x),
            ("average", partial(F.avg_pool2d, kernel_size=3, stride=2), x),
            ("adaptive", partial(F.adaptive_avg_pool2d, output_size=7), x),
            ("nearest", partial(F.interpolate, scale_factor=2), small),
            ("bilinear", partial(F.interpolate, scale_factor=2, mode="bilinear"), small),
        ):
            yield from _with_gradient("pooling", f"{name}, {format}", function, operand)


def rows() -> Cases:
    x, (weight, bias) = _drawn(16_384, 4096), _drawn(2, 4096)
    scores, labels = _drawn(4096, 49_152, dtype=torch.float32), torch.arange(4096).cuda()
    for name, function, *operands in (
        ("softmax", lambda x: x.softmax(1), x),
        ("softmax of 512", lambda x: x.softmax(1), x.view(-1, 512)),
        ("log_softmax of 128,256", lambda x: x.log_softmax(1), _drawn(1024, 128_256)),
        ("cross-entropy, float32", lambda x: F.cross_entropy(x, labels), scores),
        ("layer norm", lambda x, *own: F.layer_norm(x, [4096], *own), x, weight, bias),
        (
            "layer norm of 768",
            lambda x, *own: F.layer_norm(x, [768], *own),
            *(_drawn(65_536, 768), *_drawn(2, 768)),
        ),
        ("RMS norm", lambda x, weight: F.rms_norm(x, [4096], weight), x, weight),
    ):
        yield from _with_gradient("rows", name, function, *operands)
    for last, format in enumerate(("contiguous", "channels-last")):
        operands = _drawn(64, 256, 56, 56, last=bool(last)), *_drawn(2, 256)
        frozen = _drawn(2, 256).abs().unbind()
        for name, function in (
            ("group norm", lambda x, *own: F.group_norm(x, 32, *own)),
            ("batch norm", lambda x, *own: F.batch_norm(x, None, None, *own, training=True)),
            ("frozen norm", lambda x, *own, frozen=frozen: F.batch_norm(x, *frozen, *own)),
        ):
            yield from _with_gradient("rows", f"{name}, {format}", function, *operands)


def indexing() -> Cases:
    x, table = _drawn(4096, 4096, dtype=torch.float32), _drawn(49_152, 2048)
    index, half = torch.randint(len(x), x.shape, device="cuda"), x.bfloat16()
    some, once = index[0].clone(), torch.randperm(4096, device="cuda")
    tokens = torch.randint(len(table), (32_768,), device="cuda")
    for name, call in (
        ("index_select", lambda: x.index_select(0, some)),
        ("index_select of columns", lambda: x.index_select(1, some)),
        ("indexing by rows", lambda: table[tokens]),
        ("gather", lambda: x.gather(1, index)),
        ("index_add", lambda: x.index_add(0, some, x)),
        ("scatter_add", lambda: x.scatter_add(1, index, x)),
        ("scatter_add, bfloat16", lambda: half.scatter_add(1, index, half)),
        ("index_put", lambda: x.index_put([once], x)),
        ("index_put that adds", lambda: x.index_put([some], x, accumulate=True)),
    ):
        yield Case("indexing", name, call)
    yield from _with_gradient("indexing", "embedding", partial(F.embedding, tokens), table)


def ordering() -> Cases:
    for count, dtype in ((1, torch.float32), (64, torch.float32), (64, torch.bfloat16)):
        x, name = _drawn(count, 128_256, dtype=dtype), f"{count} by 128,256, {str(dtype)[6:]}"
        yield Case("ordering", f"sort, {name}", lambda x=x: x.sort(descending=True).values)
        yield Case("ordering", f"top 50, {name}", lambda x=x: x.topk(50).values)
    square = _drawn(4096, 4096, dtype=torch.float32)
    yield Case("ordering", "sort, 4,096 by 4,096", lambda: square.sort().values)
    yield Case("ordering", "cumsum of rows", lambda: square.cumsum(1))


def random() -> Cases:
    x, half = _drawn(2**27, dtype=torch.float32), _drawn(2**27)
    out, mask = torch.empty_like(x), x > 0
    for name, call in (
        ("uniform_", out.uniform_),
        ("normal_", out.normal_),
        ("bernoulli_", partial(torch.empty_like(half).bernoulli_, 0.3)),
        ("dropout, float32", partial(F.dropout, x, 0.1)),
        ("dropout, bfloat16", partial(F.dropout, half, 0.1)),
    ):
        yield Case("random", name, call, is_random=True)
    backward = torch.ops.aten.native_dropout_backward
    yield Case("random", "dropout, backward", partial(backward, half, mask, 1.1))


def lists() -> Cases:
    shapes = [(768, 768)] * 4 + [(768, 3072)] * 2 + [(768,)] * 9 + [(3072,)]
    a, b, c = ([_drawn(*s, dtype=torch.float32).abs_() + 1 for s in shapes * 12] for _ in range(3))
    for name, call in (
        ("mul_", lambda: torch._foreach_mul_(a, 1.0)),
        ("lerp_", lambda: torch._foreach_lerp_(a, b, 0.0)),
        ("addcdiv_", lambda: torch._foreach_addcdiv_(a, b, c, [0.0] * len(a))),
        ("sqrt", lambda: torch._foreach_sqrt(a)),
        ("norm", lambda: torch._foreach_norm(a)),
    ):
        yield Case("lists", f"{name} of {len(a)} tensors", lambda call=call: (call() or a)[-1])


def depthwise() -> Cases:
    for last, format in enumerate(("contiguous", "channels-last")):
        for taps, channels, side in ((3, 144, 56), (7, 192, 28)):
            x, weight = (
                _drawn(128, channels, side, side, last=bool(last)),
                _drawn(channels, 1, taps, taps),
            )
            function = partial(F.conv2d, padding=taps // 2, groups=channels)
            yield from _with_gradient(
                "depthwise", f"{taps} by {taps}, {format}", function, x, weight
            )


KINDS = {
    "float32": partial(bound_by_memory, torch.float32),
    "bfloat16": partial(bound_by_memory, torch.bfloat16),
    **{
        kind.__name__: kind
        for kind in (pooling, rows, indexing, ordering, random, lists, depthwise)
    },
}


def write_manifest(folder: Path) -> Path:
    kernels = {kernel.name: kernel.spec.ops for kernel in check(BARE).manifest.aten_kernels}
    whole = ["sum.default", "mean.default", "sort.default", "conv2d", "rms_norm", "index_put"]
    whole += ["embedding", "embedding_backward"]
    (path := folder / "portable.toml").write_text(
        f"schema = 1\nextends = {BARE!r}\n[[exclude]]\nops = {[*kernels['portable'], *whole]}\n"
        'instead = [{ kernel = "portable" }]\nreason = "So that they can be timed."\n'
    )
    return path


def _sample(case: Case) -> Tensor:
    result = case.ready()().flatten()[::CHECKED_STEP].double()
    return torch.stack([result.mean() + 1, result.std()]) if case.is_random else result


def find_faults(cases: list[Case], manifest: Path) -> dict[Case, str]:
    """The cases that must not be timed, and why."""

    def count() -> Counter[str]:
        return Counter(c["via"] for c in activation.usage()["calls"] for _ in range(c["count"]))

    faults = {}
    with flagreg.activate(manifest, record=True, strict=True) as activation:
        for case in cases:
            call = case.ready()
            before, _ = count(), call()
            if set(ran_on := count() - before) != {"vendored"}:
                faults[case] = f"it ran on {dict(ran_on)}"
        results = [_sample(case) for case in cases]
    for case, result in zip(cases, results, strict=True):
        expected = _sample(case)
        if not (error := (result - expected).norm() / expected.norm().clamp(min=1)) < MOST_ERROR:
            faults[case] = f"its error is {error:.1e}"
    return faults


def measure(kind: str, manifest: Path, compiled: Any, turn: Any) -> list[tuple[str, float]]:
    """Prints the rows of one of `KINDS`, and returns each case's kind and speed."""
    try:
        torch.manual_seed(0)
        faults = find_faults(cases := list(KINDS[kind]()), manifest)
    finally:
        compiled.wait()
    with turn:
        native = {case: queued_microseconds(case.ready()) for case in cases}
        with flagreg.activate(manifest, strict=True):
            ours = {case: queued_microseconds(case.ready()) for case in cases if case not in faults}
        for case in cases:
            figures = f"{native[case]:.0f}", f"{ours.get(case, math.nan):.0f}"
            outcome = (
                f"FAILED: {faults[case]}" if case in faults else f"{native[case] / ours[case]:.0%}"
            )
            print(ROW.format(case.kind, case.name, *figures, outcome), flush=True)
    return [(case.kind, native[case] / ours.get(case, math.inf)) for case in cases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS))
    kinds, speeds = parser.parse_args().only, defaultdict(list)
    print(machine(), ROW.format("", "", "native us", "ours us", "speed"), sep="\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for found in compiled_together(measure, kinds, write_manifest(Path(folder))):
            for kind, speed in found or [("failed", 0)]:
                speeds[kind].append(speed)
    for kind, found in (*speeds.items(), ("all", [s for each in speeds.values() for s in each])):
        mean = statistics.geometric_mean(found) if all(found) else 0
        print(f"{kind}: {mean:.0%} in geometric mean, and at least {min(found):.0%}")
    sys.exit(not all(map(all, speeds.values())))


if __name__ == "__main__":
    main()
