"""The operations that a vendored kernel can implement, and the aten calls that map onto them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from flagreg.aten.schema import Argument, Arguments, from_rows

if TYPE_CHECKING:
    from torch import Tensor

Converted = tuple[tuple[Any, ...], Callable[["Tensor"], "Tensor"]] | None
"""An aten call's arguments as an interface takes them, and what gives the result the form that its
caller expects. None if the call has no such form."""


@dataclass(frozen=True, eq=False)
class Interface:
    key: str
    arguments: Arguments
    """The tensors come first."""
    operands: dict[str, dict[str, str]]
    """Each tensor's axes: the letter that layouts use, and the name of the dimension."""
    result_shape: Callable[..., tuple[int, ...]]
    contract: dict[str, Any] = field(default_factory=dict)
    """Limits, as an envelope has them, without which a call has no meaning."""
    routes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The aten names that can be routed here, and the overloads through which their calls pass."""
    converters: dict[str, Callable[..., Converted]] = field(default_factory=dict)
    """By overload."""
    composites: tuple[str, ...] = ()
    """Those of the overloads that decompose into the others."""
    route_limits: tuple[str, ...] = ()
    """What the converters require of a call, in words."""
    routes_gradients: bool = False
    """Whether a route is above autograd, so that the kernel has to give the gradients."""

    @property
    def dims(self) -> list[str]:
        return list(dict.fromkeys(dim for axes in self.operands.values() for dim in axes.values()))

    def getter(self, argument: Argument) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        position = self.arguments.index(argument)
        return lambda args, kwargs: args[position]


def _sdpa(
    q: "Tensor",
    k: "Tensor",
    v: "Tensor",
    attn_mask: "Tensor | None" = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Converted:
    if attn_mask is not None or dropout_p or not q.ndim == k.ndim == v.ndim == 4:
        return None
    if (q.shape[1] != k.shape[1] and not enable_gqa) or k.shape != v.shape:
        return None
    if is_causal and k.shape[2] > q.shape[2]:  # it aligns the top left, so no query sees the rest
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else scale
    if q.stride(1) >= q.stride(2):
        return (q, k, v, is_causal, scale, "bhsd"), _same
    # PyTorch's kernels lay the result out as the queries are, and callers take views of it.
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return (q, k, v, is_causal, scale, "bshd"), methodcaller("transpose", 1, 2)


def _same(result: "Tensor") -> "Tensor":
    return result


_SDPA = "scaled_dot_product_attention"
_KEYS = {"b": "B", "s": "Skv", "h": "Hkv", "d": "D"}
ATTENTION = Interface(
    "attention",
    from_rows(
        *((name, "Tensor") for name in "qkv"),
        ("causal", "bool"),
        ("scale", "float", "optional"),
        ("layout", "str"),
    ),
    operands={"q": {"b": "B", "s": "Sq", "h": "Hq", "d": "D"}, "k": _KEYS, "v": _KEYS},
    result_shape=lambda q, *rest: q.shape,
    contract={"dims": {"Hq": {"multiple-of": "Hkv"}}},
    routes={_SDPA: (f"{_SDPA}.default",)},
    converters={f"{_SDPA}.default": _sdpa},
    route_limits=("attn_mask is None", "dropout_p is 0", "Hq is Hkv, or enable_gqa is true"),
    routes_gradients=True,
)


def _mm(x: "Tensor", right: "Tensor", bias: "Tensor | None" = None) -> Converted:
    if not x.ndim == right.ndim == 2:
        return None
    return (x, right.t(), bias), _same


def _addmm(
    bias: "Tensor", x: "Tensor", right: "Tensor", *, beta: float = 1, alpha: float = 1
) -> Converted:
    return _mm(x, right, bias) if alpha == beta == 1 else None


def _linear(x: "Tensor", weight: "Tensor", bias: "Tensor | None" = None) -> Converted:
    if x.ndim < 2 or not x.is_contiguous():
        return None
    return (x.flatten(0, -2), weight, bias), methodcaller(
        "view", LINEAR.result_shape(x, weight, bias)
    )


LINEAR = Interface(
    "linear",
    from_rows(("x", "Tensor"), ("weight", "Tensor"), ("bias", "Tensor", "optional")),
    operands={"x": {"m": "M", "k": "K"}, "weight": {"n": "N", "k": "K"}, "bias": {"n": "N"}},
    result_shape=lambda x, weight, bias: (*x.shape[:-1], *weight.shape[:-1]),
    routes={
        "linear": ("linear.default", "mm.default", "addmm.default"),
        "mm": ("mm.default",),
        "addmm": ("addmm.default",),
    },
    converters={"mm.default": _mm, "addmm.default": _addmm, "linear.default": _linear},
    composites=("linear.default",),
)
INTERFACES = {interface.key: interface for interface in (ATTENTION, LINEAR)}
