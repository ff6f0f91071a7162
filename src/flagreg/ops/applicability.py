"""Whether a condition can ever hold for calls to a given overload."""

from flagreg.manifest.conditions import DTYPE_GROUPS, DTYPES, Range, Value, When, show_value
from flagreg.ops.signature import Argument, Signature
from flagreg.text import closest

_NUMBERS = ("int", "SymInt", "float", "Scalar")
_NEED_AN_OPERAND = ("dtypes", "expanded")
_NEED_AN_INPUT = ("all_dtypes", "rank", "numel", "empty")


def obstacle(when: When, signature: Signature) -> str | None:
    """Why no call with this signature can meet the conditions, or None if one can."""
    operands = [argument for argument in signature if argument.is_tensor]
    inputs = [argument for argument in operands if not argument.is_out]
    if not operands and False in (when.contiguous, when.aligned):
        return "has no tensor operand"
    for names, tensors in ((_NEED_AN_OPERAND, operands), (_NEED_AN_INPUT, inputs)):
        if not tensors and any(getattr(when, name) for name in names):
            return "has no tensor input (for a factory's dtype, write args.dtype)"
    if (when.mixed_dtypes or when.mixed_devices or when.mixed_shapes) and _single(operands):
        return "has fewer than two tensor operands"
    if when.broadcasting and _single(inputs):
        return "has fewer than two tensor inputs"
    if when.scalar and all(argument.is_list for argument in inputs):
        return "has no tensor input that a number could stand for"
    if _single(inputs) and (reason := _single_input(when, alone=operands == inputs)):
        return reason
    if when.dtypes and when.all_dtypes and (operands == inputs or when.mixed_dtypes is False):
        clauses = when.clauses()
        if clauses["dtypes"].isdisjoint(clauses["all_dtypes"]):
            return "cannot have an operand in `dtypes` while all are in `all-dtypes`"
    if when.mixed_dtypes and operands == inputs and len(when.clauses().get("all_dtypes", "..")) < 2:
        return "cannot mix dtypes while all have the same one"
    return _arguments(when, {argument.name: argument for argument in signature})


def _single(tensors: list[Argument]) -> bool:
    return len(tensors) < 2 and not any(argument.is_list for argument in tensors)


def _single_input(when: When, *, alone: bool) -> str | None:
    fewest, most = when.numel.bounds if when.numel else (0, float("inf"))
    if when.empty and fewest > 0:
        return "has one input, which cannot be both empty and that large"
    if when.rank and when.rank.bounds[1] < 1 and (when.empty or not fewest <= 1 <= most):
        return "has one input, and a tensor of rank 0 has exactly one element"
    if alone and when.empty and (when.contiguous is False or when.expanded):
        return "has one operand, and an empty tensor is contiguous"
    return None


def _arguments(when: When, arguments: dict[str, Argument]) -> str | None:
    for name in (*when.args, *when.absent):
        if name not in arguments:
            match = closest(name, arguments)
            hint = f"did you mean `{match}`?" if match else f"it has {', '.join(arguments)}"
            return f"has no argument `{name}` ({hint})"
    for name in when.absent:
        if not arguments[name].is_optional:
            return f"never has None for `{name}`"
    for name, choices in when.args.items():
        argument = arguments[name]
        if not any(_fits(choice, argument) for choice in choices):
            kind = argument.type + "[]" * argument.is_list
            hint = " (a list of choices is [[1, 1], [2, 2]])" if argument.is_list else ""
            return f"takes {kind} for `{name}`, which is never {show_value(choices[0])}{hint}"
    return None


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
