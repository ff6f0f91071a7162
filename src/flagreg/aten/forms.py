"""Relates the overloads of a family: in-place, `out=` and Scalar forms have a plainer sibling."""

from collections.abc import Callable, Iterable

from flagreg.aten.schema import Arguments


def siblings(
    key: str, family: Iterable[str], arguments_of: Callable[[str], Arguments]
) -> list[str]:
    """The functional overloads from which a key's result follows, the nearest first."""

    def inputs(of: str) -> list[tuple[str, str, bool]]:
        return [(a.name, a.type, a.is_list) for a in arguments_of(of) if not a.is_out]

    own = arguments_of(key)
    # Batch norm updates its running statistics, which no sibling's result would give.
    if any(argument.is_written and argument.position for argument in own):
        return []
    forms = [inputs(key)]
    # Only the first number can become a tensor: `alpha` is a number in every form of `add`.
    number = next((argument for argument in own if argument.type == "Scalar"), None)
    if number and not (number.is_list or number.is_optional):
        forms.append([(n, "Tensor" if n == number.name else t, many) for n, t, many in forms[0]])
    others = [k for k in family if k != key and not any(a.is_written for a in arguments_of(k))]
    return [other for form in forms for other in others if inputs(other) == form]
