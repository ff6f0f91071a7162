"""Decides, without a call, whether a condition can ever hold."""

import math

from flagreg.aten.schema import Argument, Arguments
from flagreg.manifest.conditions import Range, Value, show_value
from flagreg.manifest.dtypes import DTYPE_GROUPS, DTYPES, suggest_dtype
from flagreg.rules.conditions import Absent, Condition, InRange, OneOf
from flagreg.text import closest

_NUMBERS = ("int", "SymInt", "float", "Scalar")
_NEED_AN_OPERAND = ("dtypes", "expanded", "lazy-bits", "span")
_NEED_AN_INPUT = ("all-dtypes", "rank", "numel", "size", "empty")


def contradiction(condition: Condition) -> str | None:
    """Why no call to any op can meet a condition, or None."""
    get = condition.get
    for clause in condition:
        if isinstance(clause, InRange) and clause.value.bounds[1] < max(clause.value.bounds[0], 0):
            return f"no tensor has a {'size' if clause.name else clause.key} of {clause.value}"
        if isinstance(clause, Absent) and not clause.value and get(f"absent.{clause.name}"):
            return f"`{clause.name}` cannot be both given and absent"
    for clause in (clause for clause in condition if isinstance(clause, OneOf)):
        if all(isinstance(c, Range) and c.bounds[0] > c.bounds[1] for c in clause.value):
            return f"the range for `{clause.name}` is empty"
        if get(f"absent.{clause.name}"):
            return f"`{clause.name}` cannot both have a value and be absent"
    if get("contiguous") and get("expanded"):
        return "an expanded operand is not contiguous"
    if get("broadcasting") and get("mixed-shapes") is False:
        return "inputs that broadcast have different shapes"
    if get("empty") is False and get("numel") and get("numel").bounds[1] < 1:
        return "an input with no elements is empty"
    return None


def obstacle(condition: Condition, arguments: Arguments) -> str | None:
    """Why no call with these arguments can meet a condition, or None if one can."""
    get = condition.get
    operands = [argument for argument in arguments if argument.is_tensor]
    inputs = [argument for argument in operands if not argument.is_out]
    if not operands and False in (get("contiguous"), get("aligned")):
        return "has no tensor operand"
    for keys, tensors in ((_NEED_AN_OPERAND, operands), (_NEED_AN_INPUT, inputs)):
        if not tensors and any(map(get, keys)):
            return "has no tensor input (for a factory's dtype, write args.dtype)"
    if any(map(get, ("mixed-dtypes", "mixed-data", "mixed-devices", "mixed-shapes"))) and _single(
        operands
    ):
        return "has fewer than two tensor operands"
    if (get("overlapping") or get("unsafe-cast")) and not any(a.is_written for a in operands):
        return "writes to no operand"
    if get("resized-out") and operands == inputs:
        return "has no `out=`"
    if get("odd-index") and not any(a.is_index or a.is_mask for a in inputs):
        return "has no index or mask"
    options = ("memory_format", "device") if inputs else ("memory_format",)
    if get("tensor-options") and not any(argument.name in options for argument in arguments):
        return "takes no memory format, and makes no tensor like another"
    if (get("broadcasting") or get("broadcast")) and _single(inputs):
        return "has fewer than two tensor inputs"
    if get("scalar") and all(argument.is_list for argument in inputs):
        return "has no tensor input that a number could stand for"
    if _single(inputs) and (reason := _single_input(condition, alone=operands == inputs)):
        return reason
    some, every, mixed = get("dtypes"), get("all-dtypes"), get("mixed-dtypes")
    if some and every and (operands == inputs or mixed is False) and some.isdisjoint(every):
        return "cannot have an operand in `dtypes` while all are in `all-dtypes`"
    if mixed and operands == inputs and every and len(every) < 2:
        return "cannot mix dtypes while all have the same one"
    return _named_arguments(condition, {argument.name: argument for argument in arguments})


def _single(tensors: list[Argument]) -> bool:
    return len(tensors) < 2 and not any(argument.is_list for argument in tensors)


def _single_input(condition: Condition, *, alone: bool) -> str | None:
    empty, numel, rank = map(condition.get, ("empty", "numel", "rank"))
    fewest, most = numel.bounds if numel else (0, math.inf)
    if empty and fewest > 0:
        return "has one input, which cannot be both empty and that large"
    if rank and rank.bounds[1] < 1 and (empty or not fewest <= 1 <= most):
        return "has one input, and a tensor of rank 0 has exactly one element"
    if alone and empty and (condition.get("contiguous") is False or condition.get("expanded")):
        return "has one operand, and an empty tensor is contiguous"
    return None


def _named_arguments(condition: Condition, arguments: dict[str, Argument]) -> str | None:
    for clause in (clause for clause in condition if isinstance(clause, OneOf | Absent | InRange)):
        if not (name := clause.name.partition(".")[0]):
            continue
        if (argument := arguments.get(name)) is None:
            match = closest(name, arguments)
            hint = f"did you mean `{match}`?" if match else f"it has {', '.join(arguments)}"
            return f"has no argument `{name}` ({hint})"
        if isinstance(clause, InRange) and (argument.is_list or not argument.is_tensor):
            return f"does not take one tensor for `{name}`"
        if isinstance(clause, Absent) and not argument.is_optional:
            return f"never has None for `{name}`"
        if isinstance(clause, OneOf) and not any(_fits(c, argument) for c in clause.written):
            kind, first = argument.type + "[]" * argument.is_list, show_value(clause.written[0])
            hint = _value_hint(clause.written[0], argument)
            return f"takes {kind} for `{name}`, which is never {first}" + f" ({hint})" * bool(hint)
    return None


def _value_hint(value: Value, argument: Argument) -> str:
    word = value.lower() if isinstance(value, str) else ""
    if word in ("none", "null") and argument.is_optional:
        return f'for None, write absent = ["{argument.name}"]'
    if argument.is_list:
        return "a list of choices is [[1, 1], [2, 2]]"
    if word and argument.type == "ScalarType":
        return suggest_dtype(word, (*DTYPES, *DTYPE_GROUPS))
    return f"write {word}, with no quotes" if word in ("true", "false") else ""


def _fits(value: Value, argument: Argument) -> bool:
    if argument.is_list or isinstance(value, tuple):
        return argument.is_list and isinstance(value, tuple) and argument.type in _NUMBERS
    if isinstance(value, str):
        is_dtype = value in DTYPES or value in DTYPE_GROUPS
        return argument.type == "str" or (argument.type == "ScalarType" and is_dtype)
    if isinstance(value, bool):
        return argument.type in ("bool", "Scalar")
    if isinstance(value, Range):
        return argument.type in _NUMBERS
    # A tensor argument has a value when a Python number stands for it.
    return argument.type in (*_NUMBERS, "Tensor")
