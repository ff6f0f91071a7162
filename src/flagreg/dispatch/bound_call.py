"""A call to a vendored kernel, with its operands' axes named. It describes what breaks a limit."""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from flagreg.aten.interfaces import Interface
from flagreg.compat import torch_runtime
from flagreg.compat.ops import Args
from flagreg.device.accelerator import Accelerator
from flagreg.rules.conditions import Absent, Clause, DTypes, Flag, InRange, OneOf
from flagreg.rules.envelope import Alignment, AnyOrder, Bound, ForwardOnly, Layouts

_RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "min": operator.ge,
    "max": operator.le,
    "equal": operator.eq,
    "multiple_of": lambda value, of: not (value % of if of else value),
}


class _Operand(NamedTuple):
    name: str
    tensor: Tensor
    axes: dict[str, str]
    """In the tensor's order, each axis's letter and the name of its dimension."""


class BoundCall:
    def __init__(self, interface: Interface, args: Args, accelerator: Accelerator) -> None:
        self.args, self._accelerator = args, accelerator
        self._named = named = dict(zip((a.name for a in interface.arguments), args, strict=True))
        self._operands = [
            _Operand(name, named[name], {axis: axes[axis] for axis in named.get("layout", axes)})
            for name, axes in interface.operands.items()
            if named[name] is not None
        ]
        # Only the operands of the right rank have dimensions to speak of.
        self._shaped = [each for each in self._operands if each.tensor.ndim == len(each.axes)]
        self._sizes: dict[str, int] = {}
        for _, tensor, axes in self._shaped:
            self._sizes = dict(zip(axes.values(), tensor.shape, strict=True)) | self._sizes

    def malformations(self) -> Iterator[str]:
        """Describes what no kernel could accept: wrong devices, ranks, or sizes that disagree."""
        wanted, device = self._accelerator.device, self._operands[0].tensor.device
        if device.type != wanted.name or any(o.tensor.device != device for o in self._operands):
            places = _each(self._operands, lambda tensor: f"on {tensor.device}")
            yield f"the operands must be on one {wanted.name} device: {places}"
        elif wanted.arch and (arch := self._accelerator.architecture(device.index)) != wanted.arch:
            yield f"the GPU must be {wanted.arch}: {device} is {arch}"
        for name, tensor, axes in self._operands:
            if tensor.ndim != len(axes):
                dims = ", ".join(axes.values())
                yield f"{name} must have the axes {dims}: it is {_shape(tensor)}"
        for dim, size in self._sizes.items():
            found = {name: tensor.shape[axis] for name, tensor, axis in self._along(dim)}
            if any(other != size for other in found.values()):
                sizes = ", ".join(f"{other} in {name}" for name, other in found.items())
                yield f"the operands must agree on {dim}: it is {sizes}"

    def describe(self, clause: Clause) -> str:
        """Says what the call has in place of what a clause asks for.

        For the clauses that only envelopes have, it is empty if the call meets them.
        """
        operands = self._operands
        match clause:
            case Bound():
                return self._out_of_bounds(clause)
            case Layouts(_, orders):
                wrong = [o for o in self._shaped if not any(_is_stored_as(x, o) for x in orders)]
                return _each(wrong, _layout)
            case Alignment(_, nbytes):
                wrong = [o for o in operands if not _is_aligned(o.tensor, nbytes)]
                past = "{}, {} bytes past a boundary".format
                return _each(wrong, lambda t: past(_layout(t), _address(t) % nbytes))
            case ForwardOnly():
                wrong = [o for o in operands if torch_runtime.needs_gradient([o.tensor])]
                return _each(wrong, lambda tensor: "being differentiated")
            case AnyOrder():
                return "they are" * torch.are_deterministic_algorithms_enabled()
            case InRange("all-ranks", allowed):
                lowest, highest = allowed.bounds
                return _each(
                    [o for o in operands if not lowest <= o.tensor.ndim <= highest], _shape
                )
            case OneOf() | Absent():
                value = self._named[clause.name]
                return (
                    f"{clause.name} is {'a tensor' if isinstance(value, Tensor) else repr(value)}"
                )
            case Flag("capturing", wanted):
                return "none is" if wanted else "one is"
            case DTypes() | Flag("mixed-dtypes"):
                return _each(operands, lambda tensor: str(tensor.dtype).removeprefix("torch."))
        return _each(operands, _layout)

    def _along(self, dim: str) -> Iterator[tuple[str, Tensor, int]]:
        for name, tensor, axes in self._shaped:
            if dim in axes.values():
                yield name, tensor, list(axes.values()).index(dim)

    def _out_of_bounds(self, clause: Bound) -> str:
        dim, term, meets = clause.name, clause.value, _RELATIONS[clause.relation]
        bound = self._sizes.get(term) if isinstance(term, str) else term
        if bound is None or dim not in self._sizes:
            return ""  # an operand has the wrong rank, which is reported
        values = {dim: self._sizes[dim]}
        if clause.is_stride:
            values = {f"{name}'s": t.stride(n) for name, t, n in self._along(dim) if t.shape[n] > 1}
        found = [f"{name} is {value}" for name, value in values.items() if not meets(value, bound)]
        if found and isinstance(term, str):
            found.append(f"{term} is {bound}")
        return " and ".join(found)


def _each(operands: list[_Operand], describe: Callable[[Tensor], str]) -> str:
    return ", ".join(f"{name} is {describe(tensor)}" for name, tensor, _ in operands)


def _shape(tensor: Tensor) -> str:
    return f"of shape {tuple(tensor.shape)}"


def _layout(tensor: Tensor) -> str:
    return f"{_shape(tensor)} with strides {tensor.stride()}"


def _is_stored_as(order: str, operand: _Operand) -> bool:
    """Whether the last axis has stride 1, and each other steps over those after it."""
    _, tensor, axes = operand
    if sorted(order) != sorted(axes):
        return False
    extent = 1
    for letter in reversed(order) if tensor.numel() else ():
        axis = list(axes).index(letter)
        size, stride = tensor.shape[axis], tensor.stride(axis)
        if size > 1:
            if stride < extent or (letter == order[-1] and stride != 1):
                return False
            extent += (size - 1) * stride
    return True


def _address(tensor: Tensor) -> int:
    if torch.compiler.is_compiling():  # it has none yet, and its storage will be aligned
        return int(tensor.storage_offset()) * tensor.element_size()
    return tensor.data_ptr()


def _is_aligned(tensor: Tensor, nbytes: int) -> bool:
    outer = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    steps = [stride * tensor.element_size() for size, stride in outer if size > 1]
    return not (tensor.numel() and any(step % nbytes for step in (_address(tensor), *steps)))
