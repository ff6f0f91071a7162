"""Takes an inventory of this process: torch's aten ops, and a loaded provider's kernels."""

from collections.abc import Iterable, Mapping

from flagreg.aten.schema import Arguments
from flagreg.compat import decompositions, ops
from flagreg.providers.base import Function, Implementation, Provider
from flagreg.rules.inventory import Inventory, Row


class _Live(Inventory):
    """Asks torch for the arguments of the few ops that a manifest needs them for."""

    def arguments_of(self, key: str) -> Arguments:
        return ops.arguments(key)


def live(provider: Provider, kernels: Mapping[str, Implementation]) -> Inventory:
    """What an activation builds its rule table from."""
    rows = {key: _row(kernel) for key, kernel in kernels.items()}
    tables = {provider.spec.backend: rows}
    return _Live(
        versions=provider.versions(),
        aten=ops.schemas(),
        decompositions=decompositions.names(),
        tables=tables,
    )


def complete(provider: Provider) -> Inventory:
    """What `flagreg inventory` writes. It adds every op's arguments, and the calls between rows."""
    kernels, aten = provider.kernels(), ops.schemas()
    calls = provider.direct_calls(kernel.function for kernel in kernels.values())
    rows = {key: _row(k, calls.get(k.function, ())) for key, k in sorted(kernels.items())}
    return Inventory(
        versions=provider.versions(),
        aten=aten,
        arguments={key: tuple(argument.row() for argument in ops.arguments(key)) for key in aten},
        decompositions=decompositions.names(),
        tables={provider.spec.backend: rows},
    )


def _row(kernel: Implementation, calls: Iterable[Function] = ()) -> Row:
    return Row(
        kernel=_name(kernel.function),
        vendor=kernel.is_vendors,
        unused=kernel.unused,
        extra_keys=kernel.extra_keys,
        calls=tuple(sorted(map(_name, calls))),
    )


def _name(function: Function) -> str:
    return f"{function.__module__}:{function.__name__}"
