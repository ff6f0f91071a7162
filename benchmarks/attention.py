"""Gluon attention beside the vendor's library and PyTorch's FlashAttention: fp16, BSHD, D128.

    python benchmarks/attention.py [sm90 | gfx950] [--json FILE]
    python benchmarks/attention.py gfx950 --simulate      # the gate alone, on shrunken shapes
    python benchmarks/plot_attention.py FILE docs/attention.svg

Every backend is pinned, and must pass 40 dB against float32 on a row before it is timed. That first
call also tunes. Each then starts from an idle GPU, for 20 warm-ups and 100 timed launches, because
long rows are bound by power. The exit status is 1 if Gluon fails the gate on any row.
"""

import argparse
import importlib.util
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import flagreg

D, GATE, WARM_UPS, LAUNCHES = 128, 40, 20, 100


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    key_heads: int
    causal: bool

    @property
    def flops(self) -> int:
        attended = self.length * (self.length + 1) // 2 if self.causal else self.length**2
        return 4 * self.batch * self.heads * D * attended


class Backend(NamedTuple):
    attend: Callable[..., Tensor]
    pinned: Callable[[], AbstractContextManager[Any]] = nullcontext


def shapes() -> Iterator[Shape]:
    """16,384 tokens each, apart from three single sequences."""
    lengths = {
        (64, 64, True): (128, 256, 512, 1024, 2048, 4096, 8192, 16384),
        (64, 64, False): (128, 512, 1024, 2048, 4096, 16384),
        (32, 8, True): (256, 1024, 4096, 16384),
        (32, 8, False): (256, 1024, 2048, 8192),
        (32, 1, True): (128, 512),
        (32, 1, False): (512, 4096, 16384),
    }
    for kind, group in lengths.items():
        yield from (Shape(16384 // length, length, *kind) for length in group)
    yield from (Shape(1, s, 32, heads, True) for s, heads in ((8192, 8), (2048, 1), (8192, 1)))


def sdpa(q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)


def backends(manifest: str, simulate: bool) -> dict[str, Backend]:
    """Ratios are to the second. Only the first runs with FlagGems registered."""
    active = partial(flagreg.activate, manifest, simulate=simulate, strict=True)
    found = {"gluon": Backend(partial(flagreg.attention, backend="gluon"), active)}
    if simulate:
        return found
    if not torch.version.hip:
        found["cudnn"] = Backend(sdpa, partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION))
    elif importlib.util.find_spec("aiter"):
        found["aiter"] = Backend(importlib.import_module("aiter").flash_attn_func)
    return found | {"flash": Backend(sdpa, partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION))}


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    result, group = torch.empty_like(q, dtype=torch.float32), q.shape[2] // k.shape[2]
    hidden = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=q.device).triu(1) & causal
    for head in range(q.shape[2]):
        scores = (q[:, :, head].float() / D**0.5) @ k[:, :, head // group].float().mT
        weights = scores.masked_fill_(hidden, -math.inf).softmax(2)
        result[:, :, head] = weights @ v[:, :, head // group].float()
    return result


def timed(call: Callable[[], Tensor]) -> dict[str, float]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    time.sleep(0.25)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(WARM_UPS):
        size = call().nbytes
    start.record()
    began = time.perf_counter()
    for _ in range(LAUNCHES):
        call()
    host = time.perf_counter() - began
    end.record()
    end.synchronize()
    return {
        "us": start.elapsed_time(end) * 1e3 / LAUNCHES,
        "host_us": host * 1e6 / LAUNCHES,
        "extra_bytes": torch.cuda.max_memory_allocated() - before - size,
    }


def measure(shape: Shape, contenders: dict[str, Backend], simulate: bool) -> dict[str, Any]:
    heads = shape.heads, shape.key_heads, shape.key_heads
    home, row = "cpu" if simulate else "cuda", shape._asdict()
    tensors = [torch.randn(*shape[:2], count, D, device=home).half() for count in heads]
    expected = reference(*tensors, shape.causal)
    for name, backend in contenders.items():
        with backend.pinned():
            placed = [tensor.to("flagos") for tensor in tensors] if simulate else tensors
            call = partial(backend.attend, *placed, causal=shape.causal)
            result = call()
        decibels = float(20 * (expected.norm() / (result.to(home) - expected).norm()).log10())
        row[name] = {"db": decibels}
        if decibels > GATE and not simulate:
            with backend.pinned():
                row[name] |= timed(call)
            row[name]["tflops"] = shape.flops / row[name]["us"] / 1e6
    return row


def line(row: dict[str, Any], names: list[str]) -> str:
    speeds = [row[name].get("tflops") for name in names]
    cells = [row["batch"], row["length"], f"{row['heads']}/{row['key_heads']}"]
    cells += ["yes" if row["causal"] else "no", f"{row['gluon']['db']:.0f}"]
    cells += [f"{speed:.0f}" if speed else "not timed" for speed in speeds]
    cells += [f"{speeds[0] / speeds[1]:.2f}" if len(speeds) > 1 and all(speeds[:2]) else ""]
    return f"| {' | '.join(map(str, cells))} |"


def summary(rows: list[dict[str, Any]], names: list[str]) -> Iterator[str]:
    for name in names:
        runs = [row[name] for row in rows if "tflops" in row[name]]
        yield f"{name}: {sum(row[name]['db'] > GATE for row in rows)} of {len(rows)} rows pass"
        if runs:
            speeds = [run["tflops"] for run in runs]
            yield (
                f"  TFLOPS: arithmetic mean {statistics.mean(speeds):.0f}, geometric mean "
                f"{statistics.geometric_mean(speeds):.0f}; median host time "
                f"{statistics.median(run['host_us'] for run in runs):.0f} us; most memory beyond "
                f"the result {max(run['extra_bytes'] for run in runs):,} bytes"
            )
        both = [row for row in rows if "tflops" in row[name] and "tflops" in row["gluon"]]
        if both and name != "gluon":
            ratios = [row["gluon"]["tflops"] / row[name]["tflops"] for row in both]
            mean = statistics.geometric_mean(ratios)
            yield f"  gluon is {mean:.3f}x, from {min(ratios):.2f}x to {max(ratios):.2f}x"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("manifest", nargs="?", default="gfx950" if torch.version.hip else "sm90")
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    contenders = backends(options.manifest, options.simulate)
    try:
        contenders["gluon"].pinned().close()
    except (flagreg.ActivationError, flagreg.ManifestError) as error:
        sys.exit(str(error))
    chosen, machine = list(shapes()), "the emulator"
    if options.simulate:
        small = (Shape(1, 70, 2, 1 + (s.heads == s.key_heads), s.causal) for s in chosen)
        chosen = list(dict.fromkeys(small))
    else:
        machine = torch.cuda.get_device_name()
    machine += f", torch {torch.__version__}, Triton {triton.__version__}"
    names, rows = list(contenders), []
    print(machine, f"| B | S | Hq/Hkv | Causal | dB | {' | '.join(names)} | Ratio |", sep="\n")
    torch.manual_seed(0)
    for shape in chosen:
        rows.append(measure(shape, contenders, options.simulate))
        print(line(rows[-1], names), flush=True)
    print(*summary(rows, names), sep="\n")
    if options.json:
        options.json.write_text(json.dumps({"machine": machine, "backends": names, "rows": rows}))
    return int(not all(row["gluon"]["db"] > GATE for row in rows))


if __name__ == "__main__":
    sys.exit(main())
