"""Chooses and builds an op's samples. Each is a recorded call, a dtype, and steps that vary it."""

import itertools
import random
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from flagreg.aten.names import family
from flagreg.dispatch import refusals
from flagreg.manifest.entries import Probe
from flagreg.testing.calls import Call
from flagreg.testing.samples import (
    assumptions,
    bad_values,
    forms,
    indices,
    numbers,
    rarities,
    shapes,
    steps,
    totals,
    values,
)
from flagreg.testing.samples.bases import Bases, novel
from flagreg.testing.samples.variations import KINDS, Stage

DTYPES = {
    **dict.fromkeys(("float32", "float16", "bfloat16", "float64"), torch.float64),
    **dict.fromkeys(("int64", "int32"), torch.int64),
    "bool": torch.bool,
    **dict.fromkeys(("int16", "int8", "uint8"), torch.int64),
    **dict.fromkeys(("complex64", "complex128", "float8_e4m3fn", "float8_e5m2"), torch.float64),
}
"""Each dtype that is tested, and the group whose recorded calls are cast to it."""

Recorded = Mapping[str, Sequence[Call]]
"""Calls that are run as they were made, by the kind that stands for them, such as `model`."""

_BASES = 12
_IN_HALF = 3
_COMBINATIONS = 4
_COMMON_DTYPES = list(DTYPES)[:7]
_USUAL_GRID_LIMIT = 2**16 - 1
_SMALL_BLOCK = 32
_PAST_A_BYTE = 512
"""A count that is 0 in 8 bits, and at which bfloat16 has stopped adding ones."""
_WIDER = (("float16", "float32"), ("int8", "int32"), ("int32", "float32"), ("bool", "float32"))
_LONGEST = 2**21 + 2**16 + 5


@dataclass(frozen=True)
class SampleSpec:
    dtype: str
    base: int = 0
    steps: tuple[str, ...] = ()

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(step.partition(":")[0] for step in self.steps)

    @property
    def may_be_refused(self) -> bool:
        """Whether a kernel must refuse the call if PyTorch does."""
        is_simple = not self.base and len(self.steps) < 2
        return is_simple and all(KINDS[kind].may_be_refused for kind in self.kinds)

    def then(self, *more: str) -> "SampleSpec":
        return replace(self, steps=(*self.steps, *more))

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
    rare_draws: int
    """The size of one that has to show an event with a probability of 1e-4."""
    past_2_31: bool
    """Whether a call may compute on more than 2^31 elements."""
    grid_limits: tuple[int, ...] = ()
    """The device's, where its manifest has them."""


HARDWARE = Scale(row=9000, rows=1200, elements=2**18, draws=2**20, rare_draws=2**20, past_2_31=True)
SIMULATOR = Scale(row=1200, rows=18, elements=2**13, draws=2**16, rare_draws=2**19, past_2_31=False)


def _recast(call: Call, old: torch.dtype, new: torch.dtype) -> Call:
    return call.cast(lambda dtype: new if dtype is old else dtype)


def _first_size(call: Call) -> int | None:
    return next((tensor.size(0) for tensor in call.inputs.values() if tensor.ndim), None)


def _check_shapes(call: Call, start: Call) -> None:
    """Asks the meta kernel about new shapes, before anything runs on them."""
    if shapes.has_enormous_result(forms.without_outputs(call)):
        raise forms.Inapplicable
    if steps.checks_arguments(call):
        return
    is_refused = refusals.refused(call.op)
    if is_refused(*call.split()) and not is_refused(*start.split()):
        raise forms.Inapplicable


class SampleGenerator:
    """Generates one op's samples. The same op, seed and versions give the same ones."""

    def __init__(
        self, key: str, bases: Bases, seed: int, scale: Scale, recorded: Recorded | None = None
    ) -> None:
        self._recorded = recorded or {}
        self.key, self._bases, self._seed, self.scale = key, bases, seed, scale
        self.dtypes = [name for name, group in DTYPES.items() if group in bases]

    def build(self, spec: SampleSpec) -> Call:
        """Builds a spec's call. Raises if a step does not apply, or the op rejects the result."""
        call = start = self._start(spec)
        for stage in Stage:
            if stage is Stage.TYPE and call is not start:
                _check_shapes(call, start)
            if stage is Stage.LAYOUT and call.operands.keys() == call.inputs.keys():
                call = forms.with_outputs(call, getattr(torch, spec.dtype))
            for step in spec.steps:
                kind, _, target = step.partition(":")
                if KINDS[kind].stage is stage:
                    torch.default_generator.manual_seed(zlib.crc32(f"{self._seed}{kind}".encode()))
                    call = KINDS[kind].apply(call, target)
        if not (bad_values.has_bad_values(spec.kinds) or assumptions.hold(call)):
            raise forms.Inapplicable
        return call

    def _start(self, spec: SampleSpec) -> Call:
        """The recorded call that a spec varies, in its dtype."""
        dtype = getattr(torch, spec.dtype)
        for kind, _, number in (step.partition(":") for step in spec.steps):
            if kind in self._recorded:
                call = self._recorded[kind][int(number)]
                return _recast(call, getattr(torch, call.dtype or spec.dtype), dtype)
        return _recast(self._base(spec), DTYPES[spec.dtype], dtype).mapped(values.with_imaginary)

    def specs(self, depth: int) -> list[SampleSpec]:
        """Lists the specs to test, with the ordinary call first."""
        if not self.dtypes:
            return list(self._as_recorded(depth))
        ordinary = SampleSpec(self.dtypes[0])
        calls = self._bases[DTYPES[ordinary.dtype]]
        bases = (
            list(novel(calls))[:_BASES] if depth == 1 else range(min(len(calls), _BASES * depth))
        )
        found = [replace(ordinary, base=base) for base in bases]
        found += map(SampleSpec, self.dtypes)
        found += [ordinary.then(step) for step in self._steps(ordinary)]
        found += self._as_recorded(depth)
        groups = (
            *(self._pairs, self._ranks, self._telling, self._types, self._numbers, self._totals),
            *(self._rarities, self._long, self._graphs),
        )
        found += (spec for group in groups for spec in group(ordinary) if spec.dtype in self.dtypes)
        found += map(ordinary.then, steps.invalid(self._base(ordinary), self._bases))
        found += map(ordinary.then, bad_values.steps(self._base(ordinary)))
        found += itertools.islice(self.combinations(), _COMBINATIONS * depth * depth)
        return list(dict.fromkeys(found))

    def _as_recorded(self, depth: int) -> Iterator[SampleSpec]:
        """Some of each kind of recorded call, and all of the user's own."""
        for kind, calls in self._recorded.items():
            for number, call in enumerate(calls[: None if kind == "program" else _BASES * depth]):
                yield SampleSpec(call.dtype or "float32").then(f"{kind}:{number}")
        # Most were recorded in float32, and most models run in bfloat16.
        single = [n for n, c in enumerate(self._recorded.get("model", ())) if c.dtype == "float32"]
        for number in single[: _IN_HALF * depth]:
            yield (half := SampleSpec("bfloat16").then(f"model:{number}"))
            yield half.then("mixed-dtypes:statistics=float32")

    def combinations(self) -> Iterator[SampleSpec]:
        """An endless, seeded series: any recorded call, in any dtype, with one or two steps."""
        chance = random.Random(f"{self.key} {self._seed}")
        common = [name for name in self.dtypes if name in _COMMON_DTYPES]
        while common:
            dtype = chance.choice([*common[:3], *common])
            spec = SampleSpec(dtype, chance.randrange(len(self._bases[DTYPES[dtype]])))
            suiting = list(self._steps(spec))
            yield spec.then(*chance.sample(suiting, min(len(suiting), chance.randint(1, 2))))

    def probe(self, name: Probe) -> list[SampleSpec]:
        """Samples for a defect that shows only in some lanes, or in one dtype."""
        dtype, *varied = {"exact-multiples": ("float32", name), "int64-fill": ("int64",)}[name]
        if dtype not in self.dtypes:
            return []
        return [
            SampleSpec(dtype).then(*grown, *varied)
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

    def _vectorised(self, spec: SampleSpec, but: int | None = None) -> list[str]:
        """A step that makes sizes multiples of 16, which selects kernels' vectorised paths."""
        call = self._base(spec)
        sizes = [size for size in shapes.sizes(call) if 1 < size != but][:3]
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
        yield from steps.layouts(call)
        yield from steps.types(call)
        yield from steps.index_values(call)
        if not forms.is_random(call):
            yield from ("large", "tiny", "ties", "nan", "infinity", "exact-multiples")

    def _pairs(self, ordinary: SampleSpec) -> Iterator[SampleSpec]:
        """Variations that are known to find more together than apart."""
        call, grown = self._base(ordinary), self.grown(ordinary)
        single = list(self._steps(ordinary))
        halves = [SampleSpec(name) for name in ("float16", "bfloat16") if name in self.dtypes]
        if any(argument.name.startswith("scales") for argument in call.op.arguments):
            yield from (ordinary.then(*size, "scale-factor") for size in ([], grown[:1]))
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
            yield from (
                half.then(s) for s in single if s.startswith(("flag:half", "python", "cpu"))
            )
            if not forms.is_pointwise(self.key):
                thin = [half, *(half.then(step) for step in single if step.startswith("size-1"))]
                yield from (r.then(values) for r in thin for values in ("large", "cancelling"))
        yield from (
            half.then(*grown[:1]) for half in halves[1:] if not forms.is_pointwise(self.key)
        )
        yield (
            ordinary.then(*grown[:1], "exact-multiples") if "other" in call.arguments else ordinary
        )
        yield from (ordinary.then("fractions", step) for step in single if step == "absent:dtype")
        if not forms.is_pointwise(self.key):
            layouts = [step for step in single if step.startswith(("expanded", "misaligned"))]
            yield from [ordinary.then("padded")] * bool(call.inputs)
            for step in self._vectorised(ordinary):
                yield from (ordinary.then(step, layout) for layout in ("transposed", *layouts))
                yield from (half.then(step) for half in halves[1:])
            # A kernel may choose its aligned path by some sizes, and overlook the others.
            for step in self._vectorised(ordinary, but=_first_size(call)):
                yield from (ordinary.then(step, layout) for layout in ("transposed", "narrowed"))
        if "float64" in self.dtypes:
            yield SampleSpec("float64").then("ties")
        for dtype in ("float64", "bool"):
            yield from (SampleSpec(dtype).then(s) for s in single if s.startswith("python"))
        if "int64" in self.dtypes:
            yield from (
                SampleSpec("int64").then(s) for s in ("large", "fractions", "exact-multiples")
            )
            yield from (SampleSpec("int64").then(s) for s in single if s.endswith("=float"))

    def _ranks(self, ordinary: SampleSpec) -> Iterator[SampleSpec]:
        """Three to five dimensions, in the layouts that models have, and with indices in them."""
        call = self._base(ordinary)
        if not call.inputs:
            return
        rank = next(iter(call.inputs.values())).ndim
        ranked = {n: ordinary.then(*[f"higher-rank:{n}"] * (rank < n)) for n in (3, 4, 5)}
        yield from (ranked[4].then("channels-last"), ranked[4].then("permuted"))
        if any(argument.name == "memory_format" for argument in call.op.arguments):
            yield ranked[4].then("memory-format:channels_last")
            yield ranked[4].then("memory-format:contiguous_format", "permuted")
        if forms.is_pointwise(self.key):
            return
        yield from (*ranked.values(), ranked[5].then("channels-last"))
        yield from map(ranked[3].then, steps.index_values(call))
        if "inner-index:1" in steps.index_values(call):
            yield ranked[3].then("inner-index:1", "negative-index:indices[1]")
        yield ranked[3].then("default")
        if type(call.value("dim")) is int:
            yield ranked[4].then("dim:1")

    def _telling(self, ordinary: SampleSpec) -> Iterator[SampleSpec]:
        """Values that show a fault which random ones hide."""
        call = self._base(ordinary)
        if forms.is_random(call):
            return
        yield from (SampleSpec("int32").then("neighbours:30"), SampleSpec("int8").then("large"))
        yield from (SampleSpec("int64").then(f"neighbours:{power}") for power in (24, 53))
        optional = [a for a in call.op.arguments if not call.op.is_required(a)]
        # With every argument left out, an exclusion for one of them may divert the call.
        given = (a.name for a in optional if a.name in call.arguments and not a.is_tensor)
        for step in ("default", *(f"default:{name}" for name in given)) if optional else ():
            yield from (ordinary.then(step, each) for each in ("tiny", "large", "ties", "infinity"))
        if call.value("beta") is not None:
            yield ordinary.then("ignored-nan:beta")
        if not forms.is_pointwise(self.key):
            spec = SampleSpec("bool" if "bool" in self.dtypes else ordinary.dtype)
            for value in (0, 1):
                yield spec.then(f"uniform:{value}", "narrowed")
                yield spec.then(*self.grown(spec)[:1], f"one-cell:{value}")

    def _types(self, ordinary: SampleSpec) -> Iterator[SampleSpec]:
        """Lazy bits, numbers that a dtype cannot hold, shared memory, and conversions."""
        call = self._base(ordinary)
        read = [place for place in call.data if not call.writes(place)]
        for place in dict.fromkeys([*list(call.data)[:1], *read[-1:]]):
            yield SampleSpec("float32").then(f"negative-view:{place}")
            yield SampleSpec("complex64").then(f"conjugate-view:{place}")
        for name in steps.numbers(call):
            cases = {
                "bool": "fraction",
                "int32": "fraction",
                "uint8": "negative",
                "float32": "-inf",
            }
            yield from (SampleSpec(d).then(f"python-scalar:{name}={n}") for d, n in cases.items())
            yield ordinary.then(f"python-scalar:{name}=j")
        scalars = [a.name for a in call.op.arguments if a.type == "Scalar"]
        for name in (*scalars, *steps.numbers(call)):
            for dtype in ("float32", "int32", "bool"):
                yield SampleSpec(dtype).then(f"python-scalar:{name}=bool")
        if call.op.written and forms.is_pointwise(self.key):
            yield from (ordinary.then(f"same-view:{place}=0") for place in read[-1:])
            yield from (SampleSpec("int32").then(f"mixed-dtypes:{at}=float32") for at in read[-1:])
        if family(self.key) in ("copy", "_to_copy", "to"):
            target = "self" if "src" in call.arguments else "dtype"
            for source, result in itertools.product(DTYPES, repeat=2):
                yield SampleSpec(source).then(f"conversion:{target}={result}")

    def _numbers(self, ordinary: SampleSpec) -> Iterator[SampleSpec]:
        """Numbers beyond each narrow dtype's range, and between its values."""
        if not forms.is_random(call := self._base(ordinary)):
            yield from (SampleSpec(dtype).then(*each) for dtype, *each in numbers.steps(call))

    def _totals(self, ordinary: SampleSpec) -> Iterator[SampleSpec]:
        """Sums, products and counts that the data's own dtype cannot hold, along each dimension."""
        if not totals.combines_elements(call := self._base(ordinary)):
            return
        takes_dtype = any(argument.name == "dtype" for argument in call.op.arguments)

        def spec(dtype: str, *varied: str) -> SampleSpec:
            return SampleSpec(dtype).then(*["absent:dtype"] * takes_dtype, *varied)

        narrow = [name for name in ("float16", "int32", "int8", "bool") if name in self.dtypes]
        if totals.has_one_dimension(call):
            grown = [f"along:{dim}={_PAST_A_BYTE}" for dim in range(3)]
            yield from (spec(name, step, "near-limit") for name in narrow for step in grown)
            for dim, integers in enumerate(("int16", "uint8", "int32")):
                long = f"along:{dim}={self.scale.row}"
                yield spec(integers, long, "near-limit")
                yield spec("bfloat16", long, "many-terms")
                yield spec("float16", long, f"returning:{dim}")
        else:
            grown = self.grown(ordinary)
            yield from (spec("float16", step) for step in ("near-limit", "returning:-1"))
            for name in narrow:
                yield from (spec(name, s, "near-limit") for s in self.grown(SampleSpec(name)))
            for step, dim in zip(grown, (-1, 0), strict=False):
                yield spec("float16", step, f"returning:{dim}")
            for step, place in itertools.product(grown, indices.places(call)[:1]):
                yield spec("bfloat16", step, "many-terms", f"repeated-index:{place}")
        # An op such as `mean` takes integers only with `dtype=`, and so has no call to cast.
        for step, (own, wider) in itertools.product(grown[::2] * takes_dtype, _WIDER):
            casts = f"mixed-dtypes:{next(iter(call.data))}={own}", f"mixed-dtypes:dtype={wider}"
            yield ordinary.then(step, *casts, "near-limit")

    def _rarities(self, ordinary: SampleSpec) -> Iterator[SampleSpec]:
        if forms.is_random(call := self._base(ordinary)):
            for step in rarities.steps(call, self.scale.rare_draws):
                yield from (SampleSpec(dtype).then(step) for dtype in self.dtypes[:3])

    def _long(self, ordinary: SampleSpec) -> Iterator[SampleSpec]:
        """Each size past a grid's limit, and one so long that half-precision sums go wrong."""
        call = self._base(ordinary)
        # A pointwise kernel has one axis, so the interpreter's time is better spent elsewhere.
        if forms.is_random(call) or (forms.is_pointwise(self.key) and not self.scale.past_2_31):
            return
        sizes = [size for size in shapes.sizes(call) if size > 1][:4]

        def long(size: int, length: int, others: int) -> list[str]:
            """Cuts the other sizes only for want of room, since that may not be valid."""
            is_cut = shapes.room(call, [size], 4 * length if others > 1 else length) < length
            cuts = [f"{other}={others}" for other in sizes if is_cut and size != other > others]
            return [f"long:{','.join([*cuts, f'{size}={length}'])}"]

        half = SampleSpec("float16" if "float16" in self.dtypes else ordinary.dtype)
        # An exclusion for the usual limit would hide a lower one, so that gets samples of its own.
        lower = {limit + 1 for limit in self.scale.grid_limits if limit < _USUAL_GRID_LIMIT}
        lengths = {_USUAL_GRID_LIMIT + 1, *lower, *(each * _SMALL_BLOCK for each in lower)}
        for size, length in itertools.product(sizes, sorted(lengths)):
            yield half.then(*long(size, length + 5, 2), "positive:200")
        for size in () if forms.is_pointwise(self.key) else sizes[:2]:
            yield SampleSpec("bfloat16").then(*long(size, _LONGEST, 1), "positive:1")

    def _graphs(self, ordinary: SampleSpec) -> Iterator[SampleSpec]:
        """Graph capture, also of a size that no earlier call has had, and `generator=`."""
        call = self._base(ordinary)
        sizes = [size for size in shapes.sizes(call) if size > 1][:1]
        if forms.is_random(call):
            many = ordinary.then(*self.grown(ordinary)[:1])
            yield many.then("captured")
            if any(argument.name == "generator" for argument in call.op.arguments):
                yield many.then("generator")
            return
        if not forms.is_pointwise(self.key):
            yield from (ordinary.then(f"new-size:{n}={2 * n + 67}", "captured") for n in sizes)
        yield ordinary.then("captured")
