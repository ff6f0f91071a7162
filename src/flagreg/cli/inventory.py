"""`flagreg inventory`."""

import difflib
import sys
from collections.abc import Callable
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from flagreg.cli.options import ManifestsArgument, OutputOption, emit, fail, warn_of_differences
from flagreg.errors import ActivationError, cause_of
from flagreg.manifest import loading
from flagreg.rules import inventory as inventories
from flagreg.rules.inventory import Inventory
from flagreg.text import inert, one_line

T = TypeVar("T")


def _take(reference: str) -> str:
    """Takes one vendor's inventory, as JSON. The provider needs some device to be imported."""
    from flagreg.sim import Simulator, accelerator_for

    manifest = loading.draft(reference).manifest()
    try:
        # The simulator stands for a device from a runtime, which may have no compiler yet.
        accelerator = accelerator_for(manifest, simulate=bool(manifest.device.runtime))
        if accelerator.start() and (absent := (accelerator := Simulator(manifest)).start()):
            raise ActivationError(absent)
        from flagreg.dispatch.installation import Installation
        from flagreg.providers import snapshot

        where = accelerator.describe()
        print(inert(f"reading {one_line(manifest.name)}'s table on {where}"), file=sys.stderr)
        Installation(manifest, accelerator).load_provider()
        return snapshot.complete(accelerator.provider).dumps()
    except Exception as error:
        message = f"cannot take an inventory for {manifest.name}: {cause_of(error)}"
        raise ActivationError(message) from None


def _composites() -> dict[str, tuple[str, ...] | None]:
    try:
        from flagreg.providers import composites

        return composites.derive()
    except Exception as error:
        raise ActivationError(f"cannot derive what composite ops call: {cause_of(error)}") from None


def _in_new_process(task: Callable[[], T], doing: str) -> T:
    import multiprocessing

    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(task).result()
        except futures.BrokenExecutor:
            fail(f"the process died while it {doing}", 1)


def take_all(references: list[str], *, with_composites: bool) -> Inventory:
    """A process has one device and one FlagGems vendor, so each step gets its own."""
    with futures.ThreadPoolExecutor(1) as beside:
        calls = (
            beside.submit(_in_new_process, _composites, "ran composite ops")
            if with_composites
            else None
        )
        parts = [
            Inventory.model_validate_json(
                _in_new_process(partial(_take, reference), f"imported FlagGems for {reference}")
            )
            for reference in references
        ]
    tables = {backend: table for part in parts for backend, table in part.tables.items()}
    composites = calls.result() if calls else {}
    return parts[0].model_copy(update={"composites": composites, "tables": tables})


def inventory(
    manifests: ManifestsArgument = None,
    output: OutputOption = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Compare with --output, or else with the bundled inventory."),
    ] = False,
) -> None:
    """Write a snapshot of the installed aten ops, and of FlagGems' table for each vendor."""
    references = manifests or list(loading.bundled())
    for reference in references:
        loading.draft(reference).manifest()
    warn_of_differences(references)
    stored = inventories.load(output) if check else None
    live = take_all(references, with_composites=stored is None or bool(stored.composites))
    if stored is None:
        emit(live.dumps(), output)
    else:
        _compare(stored, live, inventories.find(output), whole=not manifests)


def _compare(stored: Inventory, live: Inventory, path: Path, *, whole: bool) -> None:
    if not whole:
        tables = {name: table for name, table in stored.tables.items() if name in live.tables}
        stored = stored.model_copy(update={"tables": tables})
    # These follow from torch's version, and older files lack them.
    kept = {name: getattr(stored, name) for name in ("arguments", "decompositions", "core")}
    live = live.model_copy(update={name: value for name, value in kept.items() if not value})
    if not stored.source:
        tables = {
            name: {key: row.model_copy(update={"digest": None}) for key, row in rows.items()}
            for name, rows in live.tables.items()
        }
        live = live.model_copy(update={"source": None, "tables": tables})
    old, new = (each.dumps().splitlines(keepends=True) for each in (stored, live))
    if old != new:
        sys.stdout.writelines(
            map(inert, difflib.unified_diff(old, new, str(path), "installed", n=0))
        )
        fail(f"{path} has drifted from what is installed", 1)
    print("the inventory matches what is installed")
