"""Makes Triton's autotuners, and their subclasses, choose a configuration without timing any."""

import copy
import hashlib
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial, wraps
from typing import Any, NamedTuple

from flagreg.compat.changes import Changes
from flagreg.compat.ops import Args, Kwargs
from flagreg.errors import NotSimulated

Trial = Callable[[Callable[[], None]], None]
"""Makes a tuner's trial launch."""

# A product of wide floats is unrolled, so that compiling takes long for a large tile a warp. The
# larger bound is for operands that fill such a tile.
_QUICK_VOLUMES = (2**14, 2**16)
_LARGE_OPERAND = 2**12
_MOST_RESULTS = 4096
_WIDE = ("torch.float32", "torch.float64")


@dataclass(frozen=True)
class _Draw:
    seed: int
    trial: Trial
    chosen: dict[Any, Any] = field(default_factory=dict)
    """By tuner and tuning key. None leaves the choice to the tuner."""


class Request(NamedTuple):
    """What a configuration is chosen for."""

    kernel: str
    dtype: str
    """That of the kernel's first tensor."""
    sizes: tuple[int, ...]
    """The integers of the tuner's key."""


class Search:
    """One launch of a tuned kernel, for which a configuration is wanted."""

    def __init__(self, tuner: Any, args: Args, kwargs: Kwargs) -> None:
        self._tuner, self._args, self._kwargs = tuner, args, kwargs
        dtype = next(iter(_dtypes(args, kwargs)), "").removeprefix("torch.")
        sizes = (int(value) for value in _key(tuner, args, kwargs) if isinstance(value, int))
        self.request = Request(tuner.base_fn.__name__, dtype, tuple(sizes))

    @cached_property
    def configs(self) -> list[Any]:
        """Those that the tuner would try."""
        return list(_variant(self._tuner, self._args).prune_configs(self._kwargs))

    def settings(self, index: int) -> dict[str, Any]:
        config = self.configs[index]
        return {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}

    def time(self, index: int) -> float:
        """Compiles a configuration, and gives its milliseconds. It overwrites the operands."""
        from triton.testing import do_bench

        variant = _variant(self._tuner, self._args, do_bench=partial(do_bench, warmup=1, rep=5))
        return float(variant._bench(*self._args, config=self.configs[index], **self._kwargs)[0])


Chooser = Callable[[Search], Sequence[int]]
"""Gives the indices of the configurations to try in turn, or none to leave it to the tuner."""


class _Thread(threading.local):
    may_time = True
    runs = 0
    """How many launches have gone through a tuner."""
    guesses = 0
    """How many launches have taken a configuration only because timing was forbidden."""


class _NotTuned(Exception):
    """A tuner has no result for a key."""


thread = _Thread()
drawing: _Draw | None = None
_chooser: Chooser | None = None
epoch = 0
"""Grows whenever tuners may choose otherwise than before."""
on_new_epoch: list[Callable[[], None]] = []
"""Each drops a cache of launches, whose configurations are from the epoch before."""


def _new_epoch() -> None:
    global epoch
    epoch += 1
    for forget in on_new_epoch:
        forget()


def choose(chooser: Chooser | None) -> None:
    """Has a function choose for every tuner. A draw comes before it."""
    global _chooser
    _chooser = chooser
    _new_epoch()


def draw(seed: int | None, trial: Trial = lambda launch: launch()) -> None:
    """Makes tuners take a configuration by the seed, or with None time them again."""
    global drawing
    if seed != (drawing.seed if drawing else None):
        drawing = None if seed is None else _Draw(seed, trial)
        _new_epoch()


@contextmanager
def without_timing() -> Iterator[None]:
    """Makes this thread's tuners guess for a key that they have not tuned, and store nothing."""
    before, thread.may_time = thread.may_time, False
    try:
        yield
    finally:
        thread.may_time = before


def install(changes: Changes) -> None:
    """Lets `choose`, `draw` and `without_timing` act on every kind of tuner imported so far."""
    from triton.runtime import Autotuner

    kinds = [Autotuner]
    for kind in kinds:
        kinds += [each for each in kind.__subclasses__() if each not in kinds]
        if "run" in vars(kind):
            changes.set(kind, "run", _steered(kind.run))
        if "_bench" in vars(kind):
            changes.set(kind, "_bench", _restoring(kind._bench))


def _restoring(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Undoes a trial's writes to memory that its kernel is given twice, as for `out=x`."""

    @wraps(stock)
    def bench(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        from flagreg.compat.triton_launch import tensor_behind

        given = [x for x in map(tensor_behind, _tensors(args, kwargs)) if x is not None]
        starts = Counter(each.data_ptr() for each in given)
        shared = [x.data for x in given if starts[x.data_ptr()] > 1 and 0 not in x.stride()]
        saved = [each.clone() for each in shared]
        try:
            return stock(tuner, *args, **kwargs)
        finally:
            for each, before in zip(shared, saved, strict=True):
                each.copy_(before)

    return bench


def _steered(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread.runs += 1
        if len(tuner.configs) > 1:
            if _chooser and not drawing:
                search = Search(tuner, args, kwargs)
                if configs := [search.configs[index] for index in _chooser(search)]:
                    return _run_first(stock, tuner, args, kwargs, configs)
            if not thread.may_time:
                return _run_untimed(stock, tuner, args, kwargs)
            if drawing and (config := _drawn(drawing, tuner, args, kwargs)):
                return _run_as(stock, tuner, args, kwargs, configs=[config])
            _trim(tuner.cache)
        return stock(tuner, *args, **kwargs)

    return run


def _trim(results: Any) -> None:
    """Drops a tuner's oldest result once it has too many. FlagGems' tuner keeps them on disk."""
    if isinstance(results, dict) and len(results) > _MOST_RESULTS:
        with suppress(RuntimeError):  # another thread has just added one
            results.pop(next(iter(results)), None)


def _variant(tuner: Any, args: Args, **attributes: Any) -> Any:
    """A copy of a tuner, in the state in which `run` calls its other methods."""
    variant = copy.copy(tuner)
    vars(variant).update(attributes, nargs=dict(zip(tuner.arg_names, args, strict=False)))
    return variant


def _run_as(stock: Any, tuner: Any, args: Args, kwargs: Kwargs, **attributes: Any) -> Any:
    """Runs a variant of a tuner. One with a single configuration touches no cache."""
    variant = _variant(tuner, args, **attributes)
    result = stock(variant, *args, **kwargs)
    tuner.best_config = variant.best_config
    return result


def _run_untimed(stock: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    def on_miss(kwargs: Kwargs) -> None:
        raise _NotTuned

    if not drawing:
        with suppress(_NotTuned):  # a tuner prunes only when its cache has no answer
            return _run_as(stock, tuner, args, kwargs, prune_configs=on_miss)
    thread.guesses += 1
    return _run_first(stock, tuner, args, kwargs, _candidates(tuner, args, kwargs))


def _run_first(stock: Any, tuner: Any, args: Args, kwargs: Kwargs, configs: list[Any]) -> Any:
    """Runs the first configuration that the device can."""
    *others, last = configs
    for config in others:
        with suppress(*_unusable()):
            return _run_as(stock, tuner, args, kwargs, configs=[config])
    return _run_as(stock, tuner, args, kwargs, configs=[last])


def _unusable() -> tuple[type[Exception], ...]:
    """The errors for which Triton's tuner passes over a configuration."""
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime import errors

    from_ptxas = getattr(errors, "PTXASError", errors.OutOfResources)  # new in 3.3
    return errors.OutOfResources, CompileTimeAssertionFailure, from_ptxas


def _tensors(args: Args, kwargs: Kwargs) -> list[Any]:
    values = (getattr(value, "base", value) for value in (*args, *kwargs.values()))
    return [value for value in values if hasattr(value, "dtype") and hasattr(value, "shape")]


def _dtypes(args: Args, kwargs: Kwargs) -> list[str]:
    return [str(tensor.dtype) for tensor in _tensors(args, kwargs)]


def _candidates(tuner: Any, args: Args, kwargs: Kwargs) -> list[Any]:
    """The pruned configurations, in the order in which to try them.

    A draw's order ignores the tuning key, so that a kernel is compiled in few configurations.
    """
    configs = _variant(tuner, args).prune_configs(kwargs)
    if not drawing:
        return sorted(configs, key=lambda config: config is not vars(tuner).get("best_config"))
    name = f"{drawing.seed} {tuner.base_fn.__name__}"
    is_wide = next(iter(_dtypes(args, kwargs)), None) in _WIDE
    sizes = [math.prod(tensor.shape) for tensor in _tensors(args, kwargs)[:2]]
    quick = _QUICK_VOLUMES[all(size >= _LARGE_OPERAND for size in sizes)]

    def rank(config: Any) -> tuple[int, bytes]:
        tile = [n for key, n in config.kwargs.items() if key.startswith(("BLOCK", "TILE"))]
        volume = math.prod(filter(None, tile)) // config.num_warps if is_wide else 0
        return max(volume, quick), hashlib.sha256(f"{name} {config}".encode()).digest()

    return sorted(configs, key=rank)


def _is_positional(tuner: Any) -> bool:
    """Whether its keys and hooks go by position, as in Triton 3.1. That always times a trial."""
    return hasattr(tuner, "key_idx")


def _key(tuner: Any, args: Args, kwargs: Kwargs) -> Iterator[Any]:
    named = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
    names = [tuner.arg_names[i] for i in tuner.key_idx] if _is_positional(tuner) else tuner.keys
    return map(named.get, names)


def _drawn(draw: _Draw, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    key = (tuner, *_key(tuner, args, kwargs), *_dtypes(args, kwargs))
    if key not in draw.chosen:
        try:
            draw.chosen[key] = _first_usable(draw.trial, tuner, args, kwargs)
        except NotSimulated:  # the simulator's own choice is the quickest to interpret
            draw.chosen[key] = None
    return draw.chosen[key]


def _first_usable(trial: Trial, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    """Makes a trial launch as tuning would, so that a kernel that must not run twice shows it."""

    def once(launch: Callable[[], None], quantiles: Any) -> list[float]:
        trial(launch)
        return [1.0] * len(quantiles)

    variant, configs = _variant(tuner, args, do_bench=once), _candidates(tuner, args, kwargs)
    bench = partial(variant._bench, *args, **kwargs)
    config = next((each for each in configs if math.isfinite(bench(config=each)[0])), configs[0])
    named = variant.nargs | kwargs | config.all_kwargs()
    variant.pre_hook(args if _is_positional(tuner) else named, reset_only=True)
    return config
