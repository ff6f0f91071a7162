"""Chooses and builds an op's samples. Each is a recorded call, a dtype, and steps that vary it."""

import itertools
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from flagreg.manifest.entries import Probe
from flagreg.testing.calls import Call
from flagreg.testing.samples import forms, shapes
from flagreg.testing.samples.bases import Bases, novel
from flagreg.testing.samples.variations import KINDS, STATISTICS, Stage

DTYPES = {
    "float32": torch.float64,
    "float16": torch.float64,
    "bfloat16": torch.float64,
    "float64": torch.float64,
    "int64": torch.int64,
    "int32": torch.int64,
    "bool": torch.bool,
}
"""Each dtype that is tested, and the group whose recorded calls are cast to it."""

_BASES = 12
_COMBINATIONS = 4


@dataclass(frozen=True)
class SampleSpec:
    dtype: str
    base: int = 0
    steps: tuple[str, ...] = ()

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(step.partition(":")[0] for step in self.steps)

    def then(self, *steps: str) -> "SampleSpec":
        return replace(self, steps=(*self.steps, *steps))

    def simpler(self) -> Iterator["SampleSpec"]:
        """Yields specs with one possible cause of a failure removed."""
        for step in self.steps:
            yield replace(self, steps=tuple(other for other in self.steps if other != step))
        if self.base:
            yield replace(self, base=0)
        if self.dtype in ("float16", "bfloat16", "float64"):
            yield replace(self, dtype="float32")

    def __str__(self) -> str:
        return " ".join((self.dtype, f"#{self.base}", *self.steps))


@dataclass(frozen=True)
class Scale:
    """How large samples get."""

    row: int
    """A last dimension that spans several blocks."""
    rows: int
    """The same for the other dimensions, where each index may be a program of its own."""
    elements: int
    """About the most that an operand has."""
    draws: int
    """The size of a random op's sample."""
    past_2_31: bool


HARDWARE = Scale(row=9000, rows=1200, elements=2**18, draws=2**20, past_2_31=True)
SIMULATOR = Scale(row=1200, rows=18, elements=2**13, draws=2**16, past_2_31=False)


class SampleGenerator:
    """Generates one op's samples. The same op, seed and versions give the same ones."""

    def __init__(self, key: str, bases: Bases, seed: int, scale: Scale) -> None:
        self.key, self._bases, self._seed, self.scale = key, bases, seed, scale
        self.dtypes = [name for name, group in DTYPES.items() if group in bases]

    def build(self, spec: SampleSpec) -> Call:
        """Builds a spec's call. Raises if a step does not apply, or the op rejects the result."""
        group, dtype = DTYPES[spec.dtype], getattr(torch, spec.dtype)
        call = self._bases[group][spec.base].cast(lambda old: dtype if old is group else old)
        for stage in Stage:
            call = forms.with_outputs(call) if stage is Stage.LAYOUT else call
            for step in spec.steps:
                kind, _, target = step.partition(":")
                if KINDS[kind].stage is stage:
                    torch.default_generator.manual_seed(zlib.crc32(f"{self._seed}{kind}".encode()))
                    call = KINDS[kind].apply(call, target)
        return call

    def specs(self, depth: int) -> list[SampleSpec]:
        """Lists the specs to test, with the ordinary call first."""
        if not self.dtypes:
            return []
        ordinary = SampleSpec(self.dtypes[0])
        calls = self._bases[DTYPES[ordinary.dtype]]
        bases = (
            list(novel(calls))[:_BASES] if depth == 1 else range(min(len(calls), _BASES * depth))
        )
        found = [replace(ordinary, base=base) for base in bases]
        found += map(SampleSpec, self.dtypes)
        found += [ordinary.then(step) for step in self._steps(ordinary)]
        found += self._pairs(ordinary)
        found += itertools.islice(self.combinations(), _COMBINATIONS * depth * depth)
        return list(dict.fromkeys(found))

    def combinations(self) -> Iterator[SampleSpec]:
        """An endless, seeded series: any recorded call, in any dtype, with one or two steps."""
        chance = random.Random(f"{self.key} {self._seed}")
        while self.dtypes:
            dtype = chance.choice([*self.dtypes[:3], *self.dtypes])
            spec = SampleSpec(dtype, chance.randrange(len(self._bases[DTYPES[dtype]])))
            steps = list(self._steps(spec))
            yield spec.then(*chance.sample(steps, min(len(steps), chance.randint(1, 2))))

    def probe(self, name: Probe) -> list[SampleSpec]:
        """Samples for a defect that shows only in some lanes, or in one dtype."""
        dtype, *steps = {"exact-multiples": ("float32", name), "int64-fill": ("int64",)}[name]
        if dtype not in self.dtypes:
            return []
        return [
            SampleSpec(dtype).then(*grown, *steps)
            for grown in (self.grown(SampleSpec(dtype))[:1], [])
        ]

    def _base(self, spec: SampleSpec) -> Call:
        return self._bases[DTYPES[spec.dtype]][spec.base]

    def grown(self, spec: SampleSpec) -> list[str]:
        """Steps that each make one size span several blocks, and end part-way through one."""
        call, scale = self._base(spec), self.scale
        sizes = [size for size in shapes.sizes(call) if size > 1]
        lengths = (scale.row,) if forms.is_pointwise(self.key) else (scale.row, *[scale.rows] * 2)
        part = random.Random(self._seed).uniform(0.9, 1)
        rooms = [shapes.room(call, [size], scale.elements) for size in sizes]
        return [
            f"several-blocks:{old}={int(part * min(new, room)) | 1}"
            for old, new, room in zip(sizes, lengths, rooms, strict=False)
        ]

    def _vectorised(self, spec: SampleSpec) -> list[str]:
        """A step that makes sizes multiples of 16, which selects kernels' vectorised paths."""
        call = self._base(spec)
        sizes = [size for size in shapes.sizes(call) if size > 1][:3]
        side = min(shapes.room(call, sizes, self.scale.elements), 4 * self.scale.rows, 160)
        side = max(side // 16 * 16, 16)
        return [f"several-blocks:{','.join(f'{size}={side}' for size in sizes)}"] * bool(sizes)

    def _steps(self, spec: SampleSpec) -> Iterator[str]:
        """Each single variation that suits a call."""
        call = self._base(spec)
        sizes = [size for size in shapes.sizes(call) if size][:3]
        yield from (
            f"{kind}:{size}={n}" for kind, n in (("empty", 0), ("size-1", 1)) for size in sizes
        )
        yield from self.grown(spec)
        yield from self._vectorised(spec)
        yield from _layouts(call)
        yield from _types(call)
        if not forms.is_random(call):
            yield from ("large", "ties", "nan", "infinity", "exact-multiples")

    def _pairs(self, ordinary: SampleSpec) -> Iterator[SampleSpec]:
        """Variations that are known to find more together than apart."""
        call, grown = self._base(ordinary), self.grown(ordinary)
        steps = list(self._steps(ordinary))
        halves = [SampleSpec(name) for name in ("float16", "bfloat16") if name in self.dtypes]
        if call.value("ignore_index") is not None:
            yield ordinary.then("ignored-target")
        if forms.is_random(call):
            for size in shapes.sizes(call)[:2]:
                draws = f"several-blocks:{size}={shapes.room(call, [size], self.scale.draws)}"
                yield from (spec.then(draws) for spec in (ordinary, *halves))
            return
        for half in halves[:1]:
            yield half.then("large")
            yield half.then("mixed-dtypes:statistics=float32")
            yield from (half.then(s) for s in steps if s.startswith(("flag:half", "python", "cpu")))
            if not forms.is_pointwise(self.key):
                thin = [half, *(half.then(step) for step in steps if step.startswith("size-1"))]
                yield from (r.then(values) for r in thin for values in ("large", "cancelling"))
        yield from (
            half.then(*grown[:1]) for half in halves[1:] if not forms.is_pointwise(self.key)
        )
        yield (
            ordinary.then(*grown[:1], "exact-multiples") if "other" in call.arguments else ordinary
        )
        yield from (ordinary.then("fractions", step) for step in steps if step == "absent:dtype")
        if not forms.is_pointwise(self.key):
            layouts = [step for step in steps if step.startswith(("expanded", "misaligned"))]
            for step in self._vectorised(ordinary):
                yield from (ordinary.then(step, layout) for layout in ("transposed", *layouts))
                yield from (half.then(step) for half in halves[1:])
        if "float64" in self.dtypes:
            yield SampleSpec("float64").then("ties")
        for dtype in ("float64", "bool"):
            numbers = [s for s in steps if s.startswith("python") and dtype in self.dtypes]
            yield from (SampleSpec(dtype).then(step) for step in numbers)
        if "int64" in self.dtypes:
            yield from (
                SampleSpec("int64").then(s) for s in ("large", "fractions", "exact-multiples")
            )
            yield from (SampleSpec("int64").then(s) for s in steps if s.endswith("=float"))


def _checks_shapes(call: Call) -> bool:
    """Whether an op validates its operands' shapes. Private and backward ops do not."""
    private = call.key.startswith(("_", "native_")) or "backward" in call.key
    return forms.is_pointwise(call.key) or not private


def _layouts(call: Call) -> Iterator[str]:
    inputs, outs = list(call.inputs)[:3], [a.name for a in call.op.arguments if a.is_out]
    if inputs:
        yield from ("transposed", "sliced", "misaligned")
    if inputs and _checks_shapes(call):
        yield "0-dim"
    yield from (f"expanded:{place}" for place in inputs)
    if len(inputs) + len(outs) > 1:
        yield from (f"transposed:{place}" for place in (*inputs[:2], *outs))
    if len(inputs) > 1 and _checks_shapes(call):
        yield from (f"broadcasting:{place}" for place in inputs)
        yield from (f"0-dim:{place}" for place in inputs)
        yield f"lower-rank:{inputs[-1]}"
    if outs:
        yield from ("out-shape:empty", "out-shape:wrong", f"out-dtype:{outs[0]}=float64")


def _types(call: Call) -> Iterator[str]:
    data = [
        at for at, t in call.data.items() if not STATISTICS.fullmatch(at) and t.dtype != torch.bool
    ]
    if len(data) > 1:
        yield from (f"mixed-dtypes:{data[0]}=float16", f"mixed-dtypes:{data[0]}=int32")
        yield from (f"mixed-dtypes:{data[-1]}=float16", f"mixed-dtypes:{data[-1]}=int64")
    yield from (f"mixed-dtypes:{at}=int32" for at in call.inputs if at not in call.data)
    for place in list(call.data)[:3] if len(call.inputs) > 1 else ():
        if forms.is_pointwise(call.key) or place == "value":
            yield f"cpu-scalar:{place}"
        if call.op.takes_numbers and not call.writes(place):
            yield from (f"python-scalar:{place}=float", f"python-scalar:{place}=int")
    for argument in call.op.arguments:
        name = argument.name
        # PyTorch's own kernels crash without what the forward pass saved.
        needed = "backward" in call.key and STATISTICS.fullmatch(name)
        if argument.is_optional and not needed and name not in ("device", "layout", "pin_memory"):
            yield f"absent:{name}"
        if argument.type == "ScalarType" and argument.is_optional:
            yield from (f"mixed-dtypes:{name}=float64", f"mixed-dtypes:{name}=float16")
        if argument.type == "Scalar" and call.inputs:
            yield from (f"python-scalar:{name}=float", f"python-scalar:{name}=int")
        flag = argument.type == "bool" and not argument.is_list and name != "pin_memory"
        if flag and (_checks_shapes(call) or name == "half_to_float"):
            yield f"flag:{name}"
