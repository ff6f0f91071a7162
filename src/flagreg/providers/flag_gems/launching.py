"""FlagGems' launch path: its cache of compiled kernels, and its generated pointwise kernels."""

import ast
import inspect
import sys
import textwrap
from functools import partial, wraps
from typing import Any

from flagreg.compat import modules
from flagreg.compat.changes import Changes
from flagreg.providers.base import PointwiseWrapper

_LIBENTRY = "flag_gems.utils.libentry"
_POINTWISE = "flag_gems.utils.pointwise_dynamic"


def _find(module: str, name: str) -> Any:
    if (found := getattr(sys.modules.get(module), name, None)) is None:
        raise modules.missing(f"{module}.{name}")
    return found


def triton_problem() -> str | None:
    """Why FlagGems' cached relaunch will pass the wrong arguments to this Triton's kernels."""
    source = textwrap.dedent(inspect.getsource(_find(_LIBENTRY, "LibEntry").run))
    version = _find(_LIBENTRY, "major_version"), _find(_LIBENTRY, "minor_version")
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare(
                ops=[*_, ast.LtE()], comparators=[*others, ast.Constant(int(newest))]
            ) if ast.unparse([node.left, *others][-1]) == "minor_version" and version > (3, newest):
                return (
                    f"expect FlagGems to fail on Triton {modules.version('triton')}: "
                    f"its cached relaunch supports Triton up to 3.{newest}"
                )
    return None


def _forget(entry: Any) -> None:
    # Another thread may be reading the old tables.
    entry.kernel_cache = tuple({} for _ in entry.kernel_cache)


def follow_tuners(changes: Changes) -> None:
    """Empties a kernel's table of launches after a guessed configuration, or in a new epoch."""
    from flagreg.compat import tuners

    entry = _find(_LIBENTRY, "LibEntry")
    run, thread = entry.run, tuners.thread

    @wraps(run)
    def following(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "flagreg_epoch", 0) != tuners.epoch:
            self.flagreg_epoch = tuners.epoch
            _forget(self)
        guesses = thread.guesses
        try:
            return run(self, *args, **kwargs)
        finally:
            if thread.guesses != guesses:
                _forget(self)

    changes.set(entry, "run", following)


def separate_bools(changes: Changes) -> None:
    """Keys each kernel's launches by the types of their numbers.

    FlagGems takes a bool for an int32, so after `x * True` it runs `x * 10` on the kernel that was
    compiled for one bit, and gives 0.
    """
    entry = _find(_LIBENTRY, "LibEntry")
    key = entry.key

    @wraps(key)
    def typed(self: Any, specialised: Any, others: Any, constants: Any) -> Any:
        return *key(self, specialised, others, constants), *map(type, others)

    changes.set(entry, "key", typed)


def bound_caches(changes: Changes, most: int) -> None:
    """Bounds each kernel's table of launches, which is keyed by exact sizes and never shrinks."""
    entry = _find(_LIBENTRY, "LibEntry")
    key = entry.key

    # Each launch asks for its key before it reads the table, and `run` would cost more to wrap.
    @wraps(key)
    def bounded(self: Any, specialised: Any, others: Any, constants: Any) -> Any:
        if sum(map(len, self.kernel_cache)) > most:
            _forget(self)
        return key(self, specialised, others, constants)

    changes.set(entry, "key", bounded, f"remembers at most {most} launches of each kernel")


def use_tile(changes: Changes, tile: int) -> None:
    """Sets the tile of generated kernels. Their files are shared, so the text stays as it is."""
    function = _find(_POINTWISE, "PointwiseDynamicFunction")
    stock, name = function.instantiate, "heuristics_for_tile_size"
    divide = _find("flag_gems.utils.shape_utils", name)

    def tile_sizes(most: int, *shape: int) -> Any:
        return divide(tile, *shape)

    @wraps(stock)
    def instantiate(self: Any, *args: Any, **kwargs: Any) -> Any:
        names = (wrapper := stock(self, *args, **kwargs)).__globals__
        if names.get(name) is divide:
            names[name] = tile_sizes
            changes.on_undo(partial(names.update, {name: divide}))
        return wrapper

    changes.set(function, "instantiate", instantiate, f"takes tiles of {tile} elements")


def wrap_pointwise(changes: Changes, wrap: PointwiseWrapper) -> None:
    """Wraps each call of a generated kernel. A vendor's own generator is left alone."""
    function = _find(_POINTWISE, "PointwiseDynamicFunction")
    how = "repeats a known launch with other numbers"
    changes.set(
        function, "__call__", wrap(function.__call__, lambda own: own.config.max_grid_size[0]), how
    )
