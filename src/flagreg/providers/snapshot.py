"""Takes an inventory of this process: torch's aten ops, and a loaded provider's kernels."""

from collections.abc import Iterable, Mapping

from flagreg.aten.schema import Arguments
from flagreg.compat import decompositions, ops
from flagreg.manifest.models import Manifest
from flagreg.providers.base import Function, Implementation, Provider, name_of
from flagreg.providers.digests.kernels import build, computed
from flagreg.rules import installed
from flagreg.rules.inventory import Inventory, Row


class _Live(Inventory):
    """Asks torch for the arguments of the few ops that a manifest needs them for."""

    def arguments_of(self, key: str) -> Arguments:
        return ops.arguments(key)


def live(
    provider: Provider, kernels: Mapping[str, Implementation], manifest: Manifest
) -> Inventory:
    """What an activation builds its rule table from. Stock kernels need no digests."""
    found = build(provider, kernels, manifest.lock).digests if manifest.is_guarded else {}
    rows = {key: _row(kernel, found.get(key)) for key, kernel in kernels.items()}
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
    found = computed(provider, kernels)
    rows = {
        key: _row(k, found[key], calls.get(k.function, ())) for key, k in sorted(kernels.items())
    }
    return Inventory(
        versions=provider.versions(),
        source=installed.fingerprint(provider.root),
        aten=aten,
        arguments={key: tuple(argument.row() for argument in ops.arguments(key)) for key in aten},
        decompositions=decompositions.names(),
        core=tuple(sorted(op.key for op in ops.everything() if op.is_core)),
        tables={provider.spec.backend: rows},
    )


def _row(kernel: Implementation, digest: str | None, calls: Iterable[Function] = ()) -> Row:
    return Row(
        kernel=name_of(kernel.function),
        vendor=kernel.is_vendors,
        unused=kernel.unused,
        extra_keys=kernel.extra_keys,
        calls=tuple(sorted(map(name_of, calls))),
        digest=digest,
    )
