"""The operations that a vendored kernel can implement: their arguments and their dimensions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from flagreg.manifest.kernels import Limits
from flagreg.ops.signature import Argument, Signature, parse


@dataclass(frozen=True, eq=False)
class Interface:
    key: str
    parameters: str
    """As in a schema, with the tensors first."""
    operands: dict[str, dict[str, str]]
    """Each tensor's axes: the letter that layouts use, and the name of the dimension."""
    contract: dict[str, Any] = field(default_factory=dict)
    """Limits, as an envelope has them, without which a call has no meaning."""
    routes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The aten names that can be routed here, and the overloads through which their calls pass."""
    composites: tuple[str, ...] = ()
    """Those of the overloads that decompose into the others."""

    @cached_property
    def signature(self) -> Signature:
        return parse(f"({self.parameters}) -> Tensor")

    @property
    def dims(self) -> list[str]:
        return list(dict.fromkeys(dim for axes in self.operands.values() for dim in axes.values()))

    @property
    def limits(self) -> Limits:
        return Limits.model_validate(self.contract)

    def getter(self, argument: Argument) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        position = self.signature.index(argument)
        return lambda args, kwargs: args[position]


_KEYS = {"b": "B", "s": "Skv", "h": "Hkv", "d": "D"}
ATTENTION = Interface(
    "attention",
    "Tensor q, Tensor k, Tensor v, bool causal, float? scale, str layout",
    {"q": {"b": "B", "s": "Sq", "h": "Hq", "d": "D"}, "k": _KEYS, "v": _KEYS},
    contract={"dims": {"Hq": {"multiple-of": "Hkv"}}},
)
LINEAR = Interface(
    "linear",
    "Tensor x, Tensor weight, Tensor? bias",
    {"x": {"m": "M", "k": "K"}, "weight": {"n": "N", "k": "K"}, "bias": {"n": "N"}},
    routes={
        "linear": ("linear.default", "mm.default", "addmm.default"),
        "mm": ("mm.default",),
        "addmm": ("addmm.default",),
    },
    composites=("linear.default",),
)
INTERFACES = {interface.key: interface for interface in (ATTENTION, LINEAR)}
