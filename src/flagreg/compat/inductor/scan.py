"""Finds what a generated kernel asks of a compiler, and the nodes of the graph to blame for it."""

import re
from typing import Any

import torch
import triton.language as tl
from torch._inductor.utils import Placeholder
from torch.fx import Node
from triton.runtime.jit import MockTensor

from flagreg.compat import triton_ir
from flagreg.compat.inductor import Policy
from flagreg.compat.inductor.kernel import load

_PLACE = re.compile(
    r"(tmp\d+) = (tl\.full\(\[[1, ]*\], -?\d{1,9}, tl\.int64\)"
    r"|(?:(?:[xyz]|r\d_|ks|tmp)\d+|[-+*/% ()\d])+(?:\.to\(tl\.int(?:32|64)\))?)"
)
"""A small constant, or arithmetic on a kernel's counters and sizes."""
_BLOCK = 16
_NUMBERS = {"i32": 2, "i64": 2**40}


def with_narrow_places(source: str) -> str:
    """Compares places in 32 bits. Inductor would use 64, although no tensor here is that large."""
    places, lines = set[str](), source.splitlines(keepends=True)
    for number, line in enumerate(lines):
        if (found := _PLACE.fullmatch(line.strip())) and {
            *re.findall(r"tmp\d+", found[2])
        } <= places:
            places.add(found[1])
            lines[number] = line.replace("tl.int64", "tl.int32")
    return "".join(lines)


def refused(source: str, meta: dict[str, Any], policy: Policy, *, owns_backend: bool) -> set[str]:
    """The features that a kernel uses, and the chip's compiler lacks."""
    device = policy.device
    found = (
        {"atomics"}
        if policy.is_foreign and not device.atomics and "tl.atomic_" in source
        else set()
    )
    if not device.compiler_cannot and device.libdevice is None:
        return found
    for placeholder in (Placeholder.KERNEL_NAME, Placeholder.DESCRIPTIVE_NAME):
        source = source.replace(str(placeholder), "scanned")
    function = load("scanned", source, with_heuristics=False)
    # Our launcher leaves the type of a size to its value, and no value is beyond 32 bits.
    numbers = _NUMBERS | ({"i64": 2} if owns_backend and not policy.has_int64 else {})

    def example(name: str) -> Any:
        if (kind := meta["signature"].get(name, "constexpr")) == "constexpr":
            return meta["constants"].get(name, _BLOCK)
        if kind.startswith("*"):
            return MockTensor(tl.str_to_ty(kind[1:], None))
        return numbers.get(kind, 1.0)

    uses = triton_ir.uses(function, {name: example(name) for name in function.arg_names})
    return found | set(filter(device.lacks, uses))


def blamed(nodes: list[Node], features: set[str]) -> list[Node]:
    """The likeliest causes among a kernel's nodes, so that the rest can still be fused."""
    calls = [node for node in nodes if isinstance(node.target, torch._ops.OpOverload)]
    computing = [node for node in calls if not node.target.is_view]  # type: ignore[union-attr]
    functions = {feature.partition(".")[2] for feature in features}
    named = [node for node in computing if _name(node) in functions]
    return named or [node for node in computing if not _is_plain(node)] or computing or calls


def _name(node: Node) -> str:
    return str(node.target).split(".")[1]


def _is_plain(node: Node) -> bool:
    plain = "sum amax amin mean var_mean full scalar_tensor clone convert_element_type fma"
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or _name(node) in plain.split()
