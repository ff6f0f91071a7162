"""Runs one case on the device and on the CPU, and compares the two."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flagreg.compat.ops import Args, Kwargs, op_of
from flagreg.compat.torch_runtime import DispatchMode
from flagreg.tools.verify.modules.cases import Case, Values

_RELATIVE = 1e-4
"""Of a tensor's largest element."""
_RELATIVE_IN_HALF = 2.0**-5
_CANCELLED = 1e-5
"""Of the case's largest value. A gradient that should be 0 is the rounding error of larger ones."""
_TIMES_THE_CPUS = 8
_NUDGE = 2.0**-22


def _moved(device: torch.device | str, dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)


def _nudged(tensor: Tensor) -> Tensor:
    """Moves each float by about two roundings."""
    if not tensor.is_floating_point():
        return tensor.clone()
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return tensor * (1 + _NUDGE * noise)


def on(case: Case, device: torch.device | str, dtype: torch.dtype, seed: int = 0) -> Values:
    torch.manual_seed(seed)
    return {name: _plain(t) for name, t in case.run(partial(_moved, device, dtype)).items()}


def _plain(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.to_dense() if tensor.is_sparse else tensor


class _Precision(DispatchMode):
    """Notes whether any op computes in half precision, as Muon's do whatever they are given."""

    is_half = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        result = op_of(func).dispatch(*args, **(kwargs or {}))
        self.is_half |= getattr(result, "dtype", None) in (torch.float16, torch.bfloat16)
        return result


@dataclass(frozen=True)
class Reference:
    values: Values
    others: list[Values]
    """In float64, and from inputs that are a little off. They show how exact a result can be."""
    is_random: bool
    is_half: bool

    @classmethod
    def of(cls, case: Case) -> "Reference":
        """Raises if the CPU cannot run the case."""
        values, again = (on(case, "cpu", torch.float32, seed) for seed in (0, 1))
        others, precision = [], _Precision()
        with suppress(RuntimeError):  # some kernels have no float64, or need exact inputs
            with precision:
                others.append(on(case, "cpu", torch.float64))
            others.append({name: _plain(t) for name, t in case.run(_nudged).items()})
        same = (torch.allclose(t, again[name], 0, 0, equal_nan=True) for name, t in values.items())
        return cls(values, others, is_random=not all(same), is_half=precision.is_half)

    def mismatch(self, found: Values) -> str | None:
        """What is wrong. Of a case that draws random numbers, only forms can be compared."""
        if odd := found.keys() ^ self.values.keys():
            return f"{min(odd)} is {'unexpected' if min(odd) in found else 'missing'}"
        largest = max(map(_largest, self.values.values()), default=0.0)
        for name, right in self.values.items():
            if (ours := found[name]).shape != right.shape or ours.dtype != right.dtype:
                return f"{name} is {ours.dtype}{[*ours.shape]}, not {right.dtype}{[*right.shape]}"
            if not torch.equal(ours.isfinite(), right.isfinite()):
                return f"{name} is infinite or NaN in other places than on the CPU"
            if self.is_random:
                continue
            spreads = (_largest(each[name].double() - right.double()) for each in self.others)
            allowed = _TIMES_THE_CPUS * max(spreads, default=0.0)
            relative = _RELATIVE_IN_HALF if self.is_half else _RELATIVE
            allowed += relative * _largest(right) + _CANCELLED * largest
            error = _largest(ours.double() - right.double())
            if error > allowed * right.is_floating_point():
                return f"{name} is off by {error:.3g}, among elements up to {_largest(right):.3g}"
        return None


def _largest(tensor: Tensor) -> float:
    finite = tensor[tensor.isfinite()].double().abs()
    return float(finite.max()) if finite.numel() else 0.0
