"""Counts each computing call once, where its arithmetic ran."""

import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePath
from typing import Any, Literal, NamedTuple, TypeVar

from torch import Tensor

from flagreg.aten.names import family
from flagreg.compat import ops
from flagreg.compat.ops import Args, Kwargs, Op, Step
from flagreg.compat.torch_runtime import tree_leaves
from flagreg.dispatch import call_sites
from flagreg.manifest.models import Entry
from flagreg.review.results.usage import FORMAT
from flagreg.rules.rule import Rule

Where = Literal["device", "host"]

_NO_ARITHMETIC = re.compile(
    r"(new_)?empty(_\w+)?|_?resize\w*|set|_copy_from\w*|_local_scalar_dense|_efficientzerotensor"
    r"|_?pin_memory|_reshape_alias|_unsafe_view|lift_fresh|from_file"
)
_MOST_SITES = 20_000
_TRANSFERS = ("_to_copy.default", "copy_.default")


class Site(NamedTuple):
    """Calls that are counted together."""

    op: str
    where: Where
    via: str
    why: tuple[str, ...]
    source: str | None


class Place(NamedTuple):
    """Calls that one rule of an op took, whether a program or a kernel made them."""

    key: str
    outcome: str
    """`kernel`, `vendored`, `diverted`, `fallback`, `repaired`, `native` or `host`."""
    why: str = ""


Totals = Counter[tuple[Site | Place, str]]
"""The `count` of each, and a site's `bytes` and `nanoseconds`."""
T = TypeVar("T", Site, Place)


def counts(totals: Totals, kind: type[T]) -> Counter[T]:
    return Counter({k: n for (k, of), n in totals.items() if of == "count" and isinstance(k, kind)})


@dataclass(slots=True)
class _Frame:
    key: str
    why: str | None = None
    is_kernel: bool = False
    """Whether the calls inside it are its own work, and no calls of the program."""
    is_on_host: bool = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.frames: list[_Frame] = []


class Calls:
    """The one table of counts. Unless it is enabled, it wraps nothing."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled, self._thread, self._lock = enabled, _Thread(), threading.Lock()
        self._totals: Totals = Counter()
        self.why: tuple[str, ...] = ()
        """The reason for calls that no rule explains."""

    def read(self) -> Totals:
        return Counter(dict.copy(self._totals))  # with no lock, which a fork may have inherited

    def add(self, place: Place, calls: int = 1) -> int:
        """Returns the place's new count."""
        with self._lock:
            self._totals[place, "count"] += calls
            return self._totals[place, "count"]

    @contextmanager
    def _inside(self, frame: _Frame) -> Iterator[None]:
        self._thread.frames.append(frame)
        try:
            yield
        finally:
            self._thread.frames.pop()

    def because(self, op: Op, rule: Rule) -> AbstractContextManager[None]:
        """Names a rule's entry as a reason for the calls in a block."""
        if not (self._enabled and isinstance(rule.entry, Entry)):
            return nullcontext()
        return self._inside(_Frame(op.key, why=rule.entry.label))

    def overhead(self) -> AbstractContextManager[None]:
        """Counts only those of a block's calls that leave the device."""
        return self._inside(_Frame("", is_kernel=True)) if self._enabled else nullcontext()

    def counting(self, op: Op, where: Where, via: str, call: Any) -> AbstractContextManager[None]:
        """Counts a block as one call, unless it raises. `call` holds the operands."""
        if not self._enabled or (op.key in _TRANSFERS and _is_transfer(op, call)):
            return self.overhead()
        return self._counting(op.key, where, via, call)

    @contextmanager
    def _counting(self, name: str, where: Where, via: str, call: Any) -> Iterator[None]:
        frames, own, start = (
            self._thread.frames,
            _Frame(name, is_kernel=True, is_on_host=where == "host"),
            time.perf_counter_ns(),
        )
        with self._inside(own):
            yield
        if own.is_kernel and (where == "host" or not any(frame.is_kernel for frame in frames)):
            elapsed = time.perf_counter_ns() - start
            # A structured op reaches its kernel as `out=`.
            forms = takewhile(
                lambda key: family(key) == family(name), (f.key for f in frames[::-1])
            )
            why = tuple(dict.fromkeys(frame.why for frame in frames if frame.why)) or self.why
            site = Site([name, *forms][-1], where, via, why, _source())
            size = sum(t.numel() * t.element_size() for t in _tensors(call))
            with self._lock:
                # A program that generates code has ever new lines.
                if len(self._totals) >= 3 * _MOST_SITES and (site, "count") not in self._totals:
                    site = site._replace(source=None)
                self._totals.update(
                    {(site, "count"): 1, (site, "bytes"): size, (site, "nanoseconds"): elapsed}
                )

    def generated(self, name: str, call: Any) -> AbstractContextManager[None]:
        """Counts a launch of a kernel that `torch.compile` has generated."""
        return self._counting(name, "device", "compiled", call)

    def kernel_failed(self) -> None:
        """Takes back the running call, so that what serves it in its place is counted."""
        if self._thread.frames:
            self._thread.frames[-1].is_kernel = False

    def standing_in(self, op: Op, call: Any, *, on_host: bool) -> AbstractContextManager[None]:
        """Counts a call that the device's own backend serves, unless a router is counting it."""
        frames = self._thread.frames
        running = frames[-1] if frames and frames[-1].key == op.key else None
        if not (self._enabled and computes(op)) or (running and running.is_on_host):
            return nullcontext()
        if running:  # it was taken for the device's own
            self.kernel_failed()
        where: Where = "host" if on_host else "device"
        return self._counting(op.key, where, "cpu" if on_host else "native", call)

    def explained(self, op: Op, rule: Rule, step: Step) -> Step:
        def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            with self.because(op, rule):
                return step(keyset, args, kwargs)

        return run if self._enabled else step

    def counted(self, op: Op, where: Where, via: str, step: Step) -> Step:
        def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            with self.counting(op, where, via, (args, kwargs)):
                return step(keyset, args, kwargs)

        return run if self._enabled and computes(op) else step

    def previous(self, op: Op, dispatch_key: str, step: Step) -> Step:
        """Counts the kernel that an op had before activation. A composite counts as its parts."""
        if not self._enabled:
            return step
        if op.has_kernel(dispatch_key) or op.key in _TRANSFERS:
            return self.counted(op, "device", "native", step)
        return self.counted(op, "host", "cpu", step) if op.falls_back_at(dispatch_key) else step


def computes(op: Op) -> bool:
    """Whether an op is more than a view, an allocation or a question about a tensor."""
    gives_data = op.mutates or "Tensor" in " ".join(op.returns) or op.key == "equal.default"
    return gives_data and not (op.is_view or _NO_ARITHMETIC.fullmatch(family(op.key)))


def computing_ops(backend: str) -> list[Op]:
    """The ops whose calls end in a kernel, whether the device's or the CPU's."""
    found = (*ops.registered_at("CPU"), *ops.registered_at(backend), *map(ops.op, _TRANSFERS))
    return list(filter(computes, {op.key: op for op in found}.values()))


def as_data(totals: Totals) -> dict[str, Any]:
    """What `Activation.usage` returns. The calls that left the device come first."""
    sites = list(counts(totals, Site))
    sites.sort(key=lambda site: (site.where != "host", site.op, site.why, site.source or ""))
    calls = [
        site._asdict()
        | {"why": list(site.why), "count": totals[site, "count"], "bytes": totals[site, "bytes"]}
        | {"seconds": totals[site, "nanoseconds"] / 1e9}
        for site in sites
    ]
    return {"format": FORMAT, "calls": calls}


def _tensors(call: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(call) if isinstance(leaf, Tensor)]


def _is_transfer(op: Op, call: Any) -> bool:
    return op.key == "_to_copy.default" or len({t.device for t in _tensors(call)}) > 1


def _source() -> str | None:
    user, library = call_sites.find()
    place = user or library
    return place and f"{PurePath(place[0].f_code.co_filename).name}:{place[1]}"
