"""One call to an aten overload, held on the CPU so that it can be varied and run many times."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagreg.aten.schema import Argument
from flagreg.compat import ops
from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.compat.torch_runtime import negative_view
from flagreg.dispatch import refusals
from flagreg.dispatch.operands import span
from flagreg.text import one_line

ALIGNMENT = 16


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def misalignment(tensor: Tensor) -> int:
    """How many elements past an aligned address a tensor starts."""
    return int(tensor.storage_offset()) % max(ALIGNMENT // tensor.element_size(), 1)


def with_bits_of(tensor: Tensor, like: Tensor) -> Tensor:
    """A view with each lazy bit flipped that `like` has set."""
    tensor = tensor.conj() if like.is_conj() else tensor
    return negative_view(tensor) if like.is_neg() else tensor


def cells(tensor: Tensor) -> Tensor:
    """The memory that a tensor spans, with the gaps between its elements and no lazy bit."""
    return with_bits_of(tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,)), tensor)


def laid_out(memory: Tensor, like: Tensor, offset: int = 0) -> Tensor:
    """Views memory with another tensor's shape, strides, alignment and lazy bits."""
    view = memory.as_strided(like.shape, like.stride(), offset + misalignment(like))
    return with_bits_of(view, like)


def _blank(like: Tensor, device: str, spare: int = 0) -> Tensor:
    length = misalignment(like) + span(like.shape, like.stride()) + spare
    return torch.empty(length, dtype=like.dtype, device=device)


def snapshot(tensor: Tensor) -> Tensor:
    """A copy on the CPU, with the same layout."""
    memory = _blank(tensor, "cpu").zero_()
    memory[misalignment(tensor) :] = cells(tensor.detach()).cpu()
    return laid_out(memory, tensor)


class Alias(NamedTuple):
    """An input that lies in the memory of an operand which the op writes."""

    place: str
    owner: str
    shift: int
    """In elements. At 0, the two are the same view."""


@dataclass(frozen=True, eq=False)
class Call:
    key: str
    arguments: dict[str, Any]
    """By their names in the schema. Those left out take their defaults."""
    on_cpu: frozenset[str] = frozenset()
    """The places of the operands that stay on the CPU when the others go to the device."""
    alias: Alias | None = None
    captured: bool = False
    """Whether it is captured in a graph, and runs when that is replayed."""

    @staticmethod
    def bind(op: Op, args: Args, kwargs: Kwargs) -> "Call":
        """Names the arguments of a call that a kernel received. Its tensors are not copied."""
        named = dict(zip((a.name for a in op.arguments), args, strict=False)) | kwargs
        operands = Call(op.key, named).operands
        return Call(op.key, named, frozenset(at for at, t in operands.items() if t.is_cpu))

    @property
    def op(self) -> Op:
        return ops.op(self.key)

    @cached_property
    def operands(self) -> dict[str, Tensor]:
        """The tensors by place, which is a name such as `self` or `tensors[1]`."""
        found = {}
        for name, value in self.arguments.items():
            if isinstance(value, Tensor):
                found[name] = value
            elif isinstance(value, list | tuple):
                found |= {f"{name}[{n}]": t for n, t in enumerate(value) if isinstance(t, Tensor)}
        return found

    @cached_property
    def inputs(self) -> dict[str, Tensor]:
        return {at: t for at, t in self.operands.items() if not self.argument(at).is_out}

    @cached_property
    def data(self) -> dict[str, Tensor]:
        """The inputs other than indices."""
        inputs = self.inputs.items()
        return {
            at: t for at, t in inputs if t.is_floating_point() or not self.argument(at).is_index
        }

    @property
    def dtype(self) -> str | None:
        """The name of the first data's dtype, or of the one that a factory is asked for."""
        found = next((t.dtype for t in self.data.values()), self.arguments.get("dtype"))
        return dtype_name(found) if found else None

    def argument(self, place: str) -> Argument:
        name = place.partition("[")[0]
        return next(argument for argument in self.op.arguments if argument.name == name)

    def writes(self, place: str) -> bool:
        return self.argument(place) in self.op.written

    def value(self, name: str, default: Any = None) -> Any:
        """An argument's value, given or by default. `default` is for an op that lacks it."""
        found = [argument for argument in self.op.arguments if argument.name == name]
        return self.arguments.get(name, self.op.getter(found[0])((), {})) if found else default

    def having(self, changes: Mapping[str, Any]) -> "Call":
        """A copy with other values for some arguments or places."""
        arguments = dict(self.arguments)
        for place, value in changes.items():
            name, _, index = place.partition("[")
            if index:
                arguments[name] = list(arguments[name])
                arguments[name][int(index[:-1])] = value
            else:
                arguments[name] = value
        return replace(self, arguments=arguments)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Call":
        return self.having({place: function(tensor) for place, tensor in self.operands.items()})

    def cast(self, convert: Callable[[torch.dtype], torch.dtype]) -> "Call":
        """A copy with other dtypes, for its data and in its arguments."""
        indices = self.inputs.keys() - self.data.keys()
        tensors = {
            at: t.to(convert(t.dtype)) for at, t in self.operands.items() if at not in indices
        }
        named = {k: convert(v) for k, v in self.arguments.items() if isinstance(v, torch.dtype)}
        return self.having(tensors | named)

    def bound_for(self, device: torch.device | str) -> "Call":
        """A copy with this as its `device` argument, if it needs one."""
        takes = any(argument.name == "device" for argument in self.op.arguments)
        needs = self.arguments.get("device") is not None or not self.operands
        return self.having({"device": torch.device(device)}) if takes and needs else self

    def outline(self) -> "Call":
        """The call with no data, for conditions to be tested on."""
        memory = {
            at: _blank(t, "cpu" if at in self.on_cpu else "meta", spare=ALIGNMENT)
            for at, t in self.operands.items()
        }
        return self.placed_in(memory)

    def placed_in(self, memory: Mapping[str, Tensor], offset: int = 0) -> "Call":
        """A copy whose operands are views of these flat tensors."""
        views = {at: laid_out(memory[at], t, offset) for at, t in self.operands.items()}
        if self.alias:
            place, owner, shift = self.alias
            views[place] = laid_out(memory[owner], self.operands[owner], offset + shift)
        return self.having(views)

    def split(self) -> tuple[Args, Kwargs]:
        """Positional and keyword arguments, as a kernel receives them."""
        positional = [a.name for a in self.op.arguments if a.position is not None]
        while positional and positional[-1] not in self.arguments:
            positional.pop()
        keywords = {name: v for name, v in self.arguments.items() if name not in positional}
        return tuple(map(self.value, positional)), keywords

    def run(self) -> Any:
        """Dispatches the call on its operands as they are."""
        args, kwargs = self.split()
        return self.op.dispatch(*args, **kwargs)

    def run_on_meta(self) -> Any:
        return refusals.run_on_meta(self.op, *self.bound_for("meta").split())

    def run_on_copies(self) -> Any:
        return self.mapped(torch.clone).bound_for("cpu").run()

    @property
    def brief(self) -> str:
        """The call as one line of bounded length. A program may pass thousands of operands."""
        return one_line(str(self), 2000)

    def __str__(self) -> str:
        def show(place: str, tensor: Tensor) -> str:
            text = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
            if not tensor.is_contiguous():
                text += f" strides {list(tensor.stride())}"
            if misalignment(tensor):
                text += f" offset {misalignment(tensor)}"
            text += " conjugate" * tensor.is_conj() + " negative" * tensor.is_neg()
            if self.alias and self.alias.place == place:
                text += f" at {self.alias.owner} + {self.alias.shift}"
            return text + " on the CPU" * (place in self.on_cpu)

        named = {at: Verbatim(show(at, t)) for at, t in self.operands.items()}
        if self.arguments.get("generator") is not None:
            named["generator"] = Verbatim("Generator()")
        shown = self.having(named).arguments
        parts = [
            f"{k}={v!r}" for k, v in shown.items() if k not in ("device", "layout", "pin_memory")
        ]
        return f"{self.key}({', '.join(parts)})" + " in a graph" * self.captured


class Verbatim(str):
    """Stands for an operand in a call that is printed, and shows with no quotes."""

    __slots__ = ()
    __repr__ = str.__str__
