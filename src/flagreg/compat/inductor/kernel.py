"""Reads a kernel that Inductor has generated, and launches it as any Triton kernel is launched."""

import itertools
import re
from contextlib import nullcontext
from typing import Any

from torch._inductor.codecache import PyCodeCache

from flagreg.cache import Cache
from flagreg.compat.inductor import Policy

_HEURISTICS = re.compile(r"(?ms)^@triton_heuristics\..*?^(?=@triton\.jit)")
_WIDE = {"i64": "tl.int64", "fp64": "tl.float64"}
_AXES = range(3)


def load(name: str, source: str, *, with_heuristics: bool = True) -> Any:
    """The kernel's autotuner, which has compiled nothing, or else its plain Triton function."""
    source = source.replace("triton_helpers.set_driver_to_gpu()", "")  # it would replace ours
    return getattr(
        PyCodeCache.load(source if with_heuristics else _HEURISTICS.sub("", source)), name
    )


class GeneratedKernel:
    """It takes the first configuration of Inductor's heuristics, and times none.

    A grid that is beyond the chip's limits is launched in parts, each told where it starts.
    """

    def __init__(self, name: str, source: str, policy: Policy) -> None:
        self._name, self._counting, self._tuner = name, policy.counting, load(name, source)
        self._config, meta = self._tuner.configs[0], self._tuner.triton_meta
        self._limits = None if self._tuner.custom_kernel else policy.device.grid_limits
        self._grids = Cache[tuple[int, ...], tuple[int, ...]]()
        self._options = self._config.kwargs | {
            "num_warps": self._config.num_warps,
            "num_stages": self._config.num_stages,
            "enable_fp_fusion": meta.get("enable_fp_fusion", True),
        }
        self._function = self._tuner.fn
        if not self._tuner.custom_kernel:
            wide = {k: _WIDE[t] for k, t in meta["signature"].items() if t in _WIDE}
            source = _rewritten(name, source, wide if policy.has_int64 else {}, bool(self._limits))
            self._function = load(name, source, with_heuristics=False)
        given = self._options.keys() | self._tuner.inductor_meta.get("declared_constexpr_names", ())
        self._parameters = [each for each in meta["signature"] if each not in given]
        self._options |= {k: v for k, v in meta["constants"].items() if k not in self._parameters}

    def run(self, *args: Any, stream: object = None) -> None:
        sizes = tuple(each for each in args if type(each) is int)
        if (grid := self._grids.get(sizes)) is None:
            grid = self._grids[sizes] = self._tuner._interpret_args_grid(args, self._config)[1]
        arguments = self._options | dict(zip(self._parameters, args, strict=False))
        with self._counting(self._name, args) if self._counting else nullcontext():
            if self._limits:
                self._run_in_parts(grid, (*self._limits, 1, 1)[:3], arguments)
            else:
                self._function[grid](**arguments)

    def _run_in_parts(self, grid: Any, limits: tuple[int, ...], arguments: dict[str, Any]) -> None:
        arguments |= {f"programs{axis}": grid[axis] for axis in _AXES}
        for firsts in itertools.product(*(range(0, grid[axis], limits[axis]) for axis in _AXES)):
            part = tuple(min(grid[axis] - firsts[axis], limits[axis]) for axis in _AXES)
            self._function[part](**arguments, **{f"first{axis}": firsts[axis] for axis in _AXES})


def _rewritten(name: str, source: str, types: dict[str, str], in_parts: bool) -> str:
    """Gives wide numbers their types, which a launch would otherwise take from their values."""
    head, parameters, body = re.split(rf"(?m)^def {name}\((.*)\):$", source)
    names = [f"{each}: {types[each]}" if each in types else each for each in parameters.split(", ")]
    if in_parts:
        names += [f"{what}{axis}" for what in ("first", "programs") for axis in _AXES]
        body = re.sub(r"tl\.program_id\((\d)\)", r"(\g<0> + first\1)", body)
        body = re.sub(r"tl\.num_programs\((\d)\)", r"programs\1", body)
    return f"{head}def {name}({', '.join(names)}):{body}"
