"""aten's overloads, as torch's dispatcher knows them."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch

from flagreg.aten import forms, names
from flagreg.aten.schema import Argument, Arguments
from flagreg.compat import backports, torch_runtime
from flagreg.compat.numbers import NUMBERS, with_numbers

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Kernel = Callable[..., Any]
"""Takes an op's arguments."""
Step = Callable[[Any, Args, Kwargs], Any]
"""Takes a call's dispatch key set, and its arguments. Unpacking them at each step would be slow."""

# The types that torch prints in another way than a schema does.
_TYPE_NAMES = {"NumberType": "Scalar", "SymIntType": "SymInt"}
# No overload of these has the pointwise tag, though the comparisons that they stand for do.
_UNTAGGED_ALIASES = ("greater", "greater_equal", "less", "less_equal", "not_equal")

stand_ins: set[tuple[str, str]] = set()
"""The ops and dispatch keys whose kernel only stands in for one, and counts its own calls."""


@dataclass(frozen=True)
class Op:
    """One overload."""

    key: str
    overload: Any

    @property
    def name(self) -> tuple[str, str]:
        """As the dispatcher has it, such as `aten::add` and `Tensor`."""
        return self.overload._schema.name, self.overload._schema.overload_name

    @cached_property
    def arguments(self) -> Arguments:
        return _parsed(self.overload._schema)

    @cached_property
    def mutates(self) -> bool:
        """Whether a call may write to an operand. Batch norm's schema hides that it does."""
        return bool(torch._C._SchemaInfo(self.overload._schema).is_mutable())

    @cached_property
    def written(self) -> Arguments:
        info = torch._C._SchemaInfo(self.overload._schema)
        return tuple(a for a in self.arguments if a.is_tensor and info.is_mutable(a.name))

    @property
    def is_view(self) -> bool:
        """Whether the result may share an operand's memory, with nothing computed."""
        return self.overload.is_view or torch.Tag.inplace_view in self.overload.tags

    @cached_property
    def is_pointwise(self) -> bool:
        """Whether any overload of its family has the tag, which many lack."""
        if names.family(self.key) in _UNTAGGED_ALIASES:
            return True
        return any(torch.Tag.pointwise in other.overload.tags for other in relatives(self.key))

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.overload.tags

    @property
    def takes_numbers(self) -> bool:
        """Whether Python's operators may hand this op a number in place of a tensor."""
        return torch._C._should_allow_numbers_as_tensors(self.key.partition(".")[0])

    def _declared(self, argument: Argument) -> Any:
        return self.overload._schema.arguments[self.arguments.index(argument)]

    def is_required(self, argument: Argument) -> bool:
        return not self._declared(argument).has_default_value()

    def getter(self, argument: Argument) -> Callable[[Args, Kwargs], Any]:
        """Returns what reads an argument from a call. The dispatcher leaves defaults out."""
        name, position = argument.name, argument.position
        default = self._declared(argument).default_value
        if position is None:
            return lambda args, kwargs: kwargs.get(name, default)
        return lambda args, kwargs: args[position] if position < len(args) else default

    def bind(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """A call's arguments by name, without the defaults that the dispatcher left out."""
        return {a.name: value for a, value in zip(self.arguments, args, strict=False)} | kwargs

    def with_defaults(self, values: Kwargs) -> Kwargs:
        declared = self.overload._schema.arguments
        return {a.name: values.get(a.name, a.default_value) for a in declared}

    def unbind(self, values: Kwargs) -> tuple[Args, Kwargs]:
        """The inverse of `bind`."""
        given = [a for a in self.arguments if a.name in values]
        count = max((a.position + 1 for a in given if a.position is not None), default=0)
        args = tuple(self.with_defaults(values).values())[:count]
        return args, {a.name: values[a.name] for a in given if a.position is None}

    @cached_property
    def returns(self) -> list[str]:
        """The type of each result."""
        return [str(result.type) for result in self.overload._schema.returns]

    @property
    def is_core(self) -> bool:
        return torch.Tag.core in self.overload.tags

    def has_kernel(self, dispatch_key: str) -> bool:
        """Whether a kernel is registered under this very key, rather than inherited."""
        found = torch._C._dispatch_has_kernel_for_dispatch_key(self.overload.name(), dispatch_key)
        return found and (self.key, dispatch_key) not in stand_ins

    def owner(self, dispatch_key: str) -> str:
        """Where the kernel that serves a key was registered, and what kind it is."""
        table = torch._C._dispatch_dump_table(self.overload.name())
        line = re.search(rf"^{_spelling(dispatch_key)}: (.*)", table, re.MULTILINE)
        return line[1] if line else "no kernel"

    def decomposes_at(self, dispatch_key: str) -> bool:
        """Whether a key is served by the op's CompositeImplicitAutograd kernel."""
        composite = self.has_kernel("CompositeImplicitAutograd")
        return composite and self.owner(dispatch_key).endswith("[math kernel]")

    def falls_back_at(self, dispatch_key: str) -> bool:
        """Whether a key is served by the backend's fallback, which goes through the CPU."""
        return self.owner(dispatch_key).endswith("[backend fallback]")

    def previous(self, dispatch_key: str) -> Step:
        """The kernel that serves a key now, to call once it has been displaced."""
        if (handle := backports.get_kernel(self.overload, dispatch_key)) is None:
            return partial(_no_kernel, self.key, dispatch_key)
        call = handle.call_boxed
        tensors = [a for a in self.arguments if a.is_tensor and not (a.is_list or a.is_optional)]
        slots = [a.position for a in tensors if a.position is not None]

        is_below_modes, count_modes = (
            torch_runtime.is_below_modes(dispatch_key),
            torch_runtime.modes,
        )

        def previous(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            # While a mode is on the stack, torch calls the newest Python kernel of an op and a key
            # in place of any older one. That would be flagreg's own.
            if is_below_modes and count_modes():
                with torch_runtime.outside_modes():
                    return previous(keyset, args, kwargs)
            for slot in slots:
                if type(args[slot]) in NUMBERS:
                    return with_numbers(partial(call, keyset, *args, **kwargs))
            return call(keyset, *args, **kwargs)

        return previous

    def dispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        """Dispatches a call afresh, with its arguments as a Python kernel received them."""
        boxed = partial(torch._C._dispatch_call_boxed, self.overload._handle, *args, **kwargs)
        return with_numbers(boxed)

    def redispatch(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        return with_numbers(partial(self.overload.redispatch, keyset, *args, **kwargs))

    def decompose(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a composite op's kernel, with its arguments as a Python kernel received them."""
        return with_numbers(partial(self.run_kernel, "CompositeImplicitAutograd", *args, **kwargs))

    def run_kernel(self, dispatch_key: str, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the kernel of one key, such as a composite's, whatever the call would reach."""
        return self.overload._op_dk(getattr(torch._C.DispatchKey, dispatch_key), *args, **kwargs)


def as_kernel(step: Step, keyset: Any) -> Kernel:
    return lambda *args, **kwargs: step(keyset, args, kwargs)


class NoPreviousKernel(NotImplementedError):
    """A call was diverted, and the device has no other kernel for its op."""


def _no_kernel(key: str, dispatch_key: str, *call: Any) -> Any:
    raise NoPreviousKernel(f"{key} had no {dispatch_key} kernel before activation to divert to")


def key_number(dispatch_key: str) -> int:
    return int(torch._C._dispatch_key_parse(dispatch_key).value)


@cache
def _spelling(dispatch_key: str) -> str:
    """A key as the dispatcher prints it."""
    return str(torch._C._dispatch_key_name(torch._C._dispatch_key_parse(dispatch_key)))


@cache
def op(key: str) -> Op:
    name, _, overload = key.partition(".")
    return Op(key, getattr(getattr(torch.ops.aten, name), overload))


@cache
def op_of(overload: Any) -> Op:
    return Op(names.to_key(overload.name()), overload)


def _keys() -> list[str]:
    everything = torch._C._dispatch_get_all_op_names()
    return sorted(names.to_key(name) for name in everything if name.startswith("aten::"))


def registered_at(dispatch_key: str) -> list[Op]:
    """The aten overloads that have a kernel under this very key."""
    found = torch._C._dispatch_get_registrations_for_dispatch_key(dispatch_key)
    keys = (names.to_key(name) for name in found if name.startswith("aten::"))
    return list(_existing(key for key in keys if (key, dispatch_key) not in stand_ins))


def _existing(keys: Iterable[str]) -> Iterator[Op]:
    for key in keys:
        with suppress(AttributeError):
            yield op(key)


def _schema(key: str) -> Any:
    name, _, overload = names.qualified(key).partition(".")
    return torch._C._dispatch_find_schema_or_throw(name, overload).schema()


@cache
def _schema_text(key: str) -> str:
    text = str(_schema(key))
    return text[text.index("(") :]


def schemas() -> dict[str, str]:
    """Every aten overload that the dispatcher knows, with its schema from the bracket on."""
    return {key: _schema_text(key) for key in _keys()}


@cache
def arguments(key: str) -> Arguments:
    return _parsed(_schema(key))


def _parsed(schema: Any) -> Arguments:
    def parse(position: int, argument: Any) -> Argument:
        kind, containers = argument.real_type, []
        while kind.kind() in ("OptionalType", "ListType"):
            containers.append(kind.kind())
            kind = kind.getElementType()
        return Argument(
            argument.name,
            _TYPE_NAMES.get(kind.kind()) or str(kind),
            position=None if argument.kwarg_only else position,
            is_list="ListType" in containers,
            is_optional=containers[:1] == ["OptionalType"],
            is_written=bool(argument.alias_info and argument.alias_info.is_write),
        )

    return tuple(parse(*numbered) for numbered in enumerate(schema.arguments))


@cache
def relatives(key: str) -> tuple[Op, ...]:
    """The overloads in a key's family, itself included."""
    return tuple(map(op, _families()[names.family(key)]))


@cache
def siblings(key: str) -> list[str]:
    """The functional overloads from which a key's result follows, the nearest first."""
    return forms.siblings(key, _families()[names.family(key)], arguments)


def everything() -> Iterator[Op]:
    """Every overload that `torch.ops.aten` has."""
    return _existing(key for keys in _families().values() for key in keys)


@cache
def _families() -> dict[str, list[str]]:
    families: dict[str, list[str]] = {}
    for key in sorted(_keys(), key=names.qualified):
        families.setdefault(names.family(key), []).append(key)
    return families
