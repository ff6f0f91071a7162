"""Records the aten calls that the samples of PyTorch's OpInfo database make."""

import itertools
import random
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from flagreg.aten.names import family
from flagreg.compat import ops, torch_runtime
from flagreg.compat.ops import Args, Kwargs
from flagreg.compat.torch_runtime import DispatchMode, below_autograd, tree_leaves
from flagreg.errors import ActivationError
from flagreg.testing.calls import Call

_SAMPLES_PER_ENTRY = 96
_SAMPLES_TO_SCREEN = 3
_ENTRIES_PER_OP = 4
_LARGEST_OPERAND = 20_000
_LONGEST_LIST = 3
_NOISE = frozenset({"", "nn", "functional", "torch", "ops", "aten", "default", "native", "special"})


@cache
def _database() -> list[Any]:
    try:
        return [*torch_runtime.op_infos(), *torch_runtime.foreach_op_infos()]
    except ImportError as error:
        raise ActivationError(f"PyTorch's OpInfo database cannot be imported: {error}") from None


def _words(name: str) -> frozenset[str]:
    return frozenset(re.split(r"[._-]|\dd\b|\dd_", name)) - _NOISE - {"backward", "forward"}


def likeness(name: str, other: str) -> float:
    """From 0 to 1, how much two names resemble each other."""
    if name.rpartition(".")[2] == other:
        return 1
    return len(_words(name) & _words(other)) / (len(_words(name) | _words(other)) + 0.1)


def _is_gradient(name: str) -> bool:
    return "backward" in name or name == "col2im"  # OpInfo has `unfold`, and no `fold`


def _names(entry: Any) -> list[str]:
    return [entry.name, entry.full_name, *(alias.name for alias in entry.aliases)]


class _Recorder(DispatchMode):
    """Copies one family's calls, and notes which others were made. It looks inside composites."""

    def __init__(self, wanted: str) -> None:
        super().__init__()
        self.wanted = wanted
        self.calls: list[Call] = []
        self.families: set[str] = set()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        op, kwargs = ops.op_of(func), kwargs or {}
        self.families.add(family(op.key))
        if family(op.key) == self.wanted:
            call = _with_short_lists(Call.bind(op, args, kwargs))
            if all(map(_is_usable, call.operands.values())):
                self.calls.append(Call(call.key, call.mapped(_dense_copy).arguments))
        elif func.namespace == "aten" and not op.is_view and not op.has_kernel("CPU"):
            for kind in ("CompositeImplicitAutograd", "CompositeExplicitAutograd"):
                if op.has_kernel(kind) and ("Implicit" in kind or family(op.key) in self.wanted):
                    with self:
                        return op.run_kernel(kind, *args, **kwargs)
        return op.dispatch(*args, **kwargs)


def _with_short_lists(call: Call) -> Call:
    """Cuts a `_foreach` op's lists, which OpInfo makes 20 long. Each tensor costs a sample time."""
    if not call.key.startswith("_foreach"):
        return call
    lists = {name: v for name, v in call.arguments.items() if isinstance(v, list | tuple)}
    return Call(call.key, call.arguments | {name: v[:_LONGEST_LIST] for name, v in lists.items()})


def _is_usable(tensor: torch.Tensor) -> bool:
    plain = tensor.layout is torch.strided and tensor.is_cpu and not tensor.is_complex()
    return plain and tensor.numel() <= _LARGEST_OPERAND


def _dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())


def _samples(entry: Any, dtype: torch.dtype, *, gradient: bool) -> Iterator[Any]:
    if dtype in entry.supported_dtypes("cpu") and (entry.supports_autograd or not gradient):
        with suppress(Exception):  # some generators need SciPy, or a GPU
            yield from entry.sample_inputs_func(entry, "cpu", dtype, gradient)


def _play(function: Callable[..., Any], sample: Any, recorder: _Recorder, gradient: bool) -> None:
    # Autograd would decompose a composite op before any mode could see it.
    if not gradient:
        with below_autograd(), recorder:
            function(sample.input, *sample.args, **sample.kwargs)
        return
    results = tree_leaves(function(sample.input, *sample.args, **sample.kwargs))
    results = [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad]
    gradients = [torch.randn(r.shape, dtype=r.dtype) for r in results]
    with below_autograd(), recorder:
        torch.autograd.backward(results, gradients)


def _record(entry: Any, wanted: str, dtype: torch.dtype, seed: int, limit: int) -> _Recorder:
    gradient, recorder = _is_gradient(wanted) and entry.name != wanted, _Recorder(wanted)
    aliases = [alias.op for alias in entry.aliases if alias.name.replace(".", "_") == wanted]
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    samples = _samples(entry, dtype, gradient=gradient)
    if limit == _SAMPLES_PER_ENTRY:
        everything = list(itertools.islice(samples, 2000))
        # Not every nth: that could keep step with a loop in the generator.
        samples = iter(random.Random(0).sample(everything, min(limit, len(everything))))
    for sample in itertools.islice(samples, limit):
        with suppress(Exception):
            _play(aliases[0] if aliases else entry.op, sample, recorder, gradient)
    return recorder


@cache
def _screen(index: int, gradient: bool) -> set[str]:
    """The families that an entry's first few samples call."""
    wanted = "backward" if gradient else "forward"
    return _record(_database()[index], wanted, torch.float64, 0, _SAMPLES_TO_SCREEN).families


def refused(wanted: str) -> list[Call]:
    """The last call to a family that each error input of the entries with its name makes."""
    found = []
    for entry in _database():
        if entry.error_inputs_func and max(likeness(n, wanted) for n in _names(entry)) > 0.9:
            torch.default_generator.manual_seed(0)
            with suppress(Exception):
                for case in entry.error_inputs_func(entry, "cpu"):
                    recorder = _Recorder(wanted)
                    try:
                        _play(entry.op, case.sample_input, recorder, gradient=False)
                    except Exception:
                        found += recorder.calls[-1:]
    return found


def recorded(wanted: str, dtypes: list[torch.dtype], seed: int) -> dict[torch.dtype, list[Call]]:
    """Calls to a family, from the entries that make any. Those with a like name are tried first."""
    entries = _database()
    scores = [max(likeness(name, wanted) for name in _names(entry)) for entry in entries]
    found: dict[torch.dtype, list[Call]] = {dtype: [] for dtype in dtypes}
    best, sources = 0.0, 0
    for index in sorted(range(len(entries)), key=lambda index: -scores[index]):
        if sources == _ENTRIES_PER_OP or (sources and scores[index] < max(best * 0.9, 0.01)):
            break
        if not scores[index] and wanted not in _screen(index, _is_gradient(wanted)):
            continue
        supported = [d for d in dtypes if d in entries[index].supported_dtypes("cpu")]
        for dtype in supported:
            calls = _record(entries[index], wanted, dtype, seed, _SAMPLES_PER_ENTRY).calls
            if dtype is supported[0] and not calls:
                break
            found[dtype] += calls
            best, sources = max(best, scores[index]), sources + (dtype is supported[0])
    return found
