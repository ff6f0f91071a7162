"""FlagGems' launch path: its cache of compiled kernels, and its generated pointwise kernels."""

import ast
import inspect
import sys
import textwrap
import threading
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakValueDictionary

from flagreg.compat import modules
from flagreg.compat.changes import Changes

_LIBENTRY = "flag_gems.utils.libentry"
_POINTWISE = "flag_gems.utils.pointwise_dynamic"
_DESCRIPTOR = "TensorDescriptor"
_CAPACITY = 1024
_PLAIN = frozenset({int, float, bool, str, type(None)})


def _find(module: str, name: str) -> Any:
    if (found := getattr(sys.modules.get(module), name, None)) is None:
        raise modules.missing(f"{module}.{name}")
    return found


def relaunch_problem() -> str | None:
    """Why FlagGems' cached relaunch will pass the wrong arguments to this Triton's kernels."""
    source = textwrap.dedent(inspect.getsource(_find(_LIBENTRY, "LibEntry").run))
    version = _find(_LIBENTRY, "major_version"), _find(_LIBENTRY, "minor_version")
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare(
                ops=[*_, ast.LtE()], comparators=[*others, ast.Constant(int(newest))]
            ) if ast.unparse([node.left, *others][-1]) == "minor_version" and version > (3, newest):
                return (
                    f"FlagGems passes the wrong arguments to Triton {modules.version('triton')} "
                    f"when it launches a kernel again; it supports Triton up to 3.{newest}"
                )
    return None


def block_pointer_problem() -> str | None:
    """Why FlagGems' generated pointwise kernels will not compile with this Triton."""
    from flagreg.compat import triton_ir

    config = _find("flag_gems.utils.codegen_config_utils", "get_codegen_config")()
    if triton_ir.has_block_pointers() or not config.prefer_block_pointer:
        return None
    return (
        f"FlagGems' pointwise kernels use block pointers, which Triton {modules.version('triton')} "
        "no longer has in that form; install triton<3.8"
    )


def _forget(entry: Any) -> None:
    # Another thread may be reading the old tables.
    entry.kernel_cache = tuple({} for _ in entry.kernel_cache)
    if hasattr(entry, "_cpu_cache"):
        entry._cpu_cache = {}


def guard_cache(changes: Changes) -> None:
    """Keeps each kernel's table of launches small, and each hit in it right.

    FlagGems keys the table by exact sizes, never shrinks it, and leaves things out of the key that
    Triton compiles in. So after `x * True` it would run `x * 10` on a kernel for one bit, and on an
    AMD GPU it would read a table of 3 GiB with the 32-bit offsets that served a small one.
    """
    from flagreg.compat import specialisation, triton_launch, tuners

    entry = _find(_LIBENTRY, "LibEntry")
    run, key, tuning = entry.run, entry.key, tuners.thread
    launch = threading.local()
    of_pointers = cache(specialisation.of_pointers)  # not yet, since it starts the driver

    def describe(argument: Any) -> object:
        if (kind := type(argument)) in _PLAIN:
            return kind
        if hasattr(argument, "data_ptr"):
            return of_pointers()(argument)
        if isinstance(argument, tuple):
            return tuple(map(describe, argument))
        if triton_launch.is_descriptor(argument):
            return argument.base.dtype, getattr(argument, "round_f32_to_tf32", None)
        return kind

    @wraps(run)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "flagreg_epoch", 0) != tuners.epoch:
            self.flagreg_epoch = tuners.epoch
            _forget(self)
        if _size(self) > self.flagreg_capacity:
            _forget(self)
        # `key` gets descriptors without their dtypes.
        launch.descriptors = tuple(describe(a) for a in args if type(a).__name__ == _DESCRIPTOR)
        guesses = tuning.guesses
        try:
            return run(self, *args, **kwargs)
        finally:
            if tuning.guesses != guesses:  # the configuration was only good enough for a capture
                _forget(self)

    @wraps(key)
    def whole_key(self: Any, specialised: Any, others: Any, constants: Any) -> Any:
        return (
            key(self, specialised, others, constants),
            getattr(launch, "descriptors", ()),
            *map(describe, specialised),
            *map(type, (*others, *constants)),
        )

    changes.set(entry, "run", guarded)
    changes.set(entry, "key", whole_key)
    bound_cache(changes, _CAPACITY)
    # It holds an object for each tuning key. They only point at the database, and are made anew.
    changes.set(_find(_LIBENTRY, "libcache"), "benchmark_cache_pool", WeakValueDictionary())


def _size(entry: Any) -> int:
    return sum(map(len, entry.kernel_cache)) + len(getattr(entry, "_cpu_cache", ()))


def bound_cache(changes: Changes, most: int) -> None:
    """Sets how many launches of each kernel are remembered, once `guard_cache` is in place."""
    entry = _find(_LIBENTRY, "LibEntry")
    changes.set(entry, "flagreg_capacity", most, f"at most {most} launches of each kernel")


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
