"""`flagreg lock`."""

from typing import Annotated

import typer

from flagreg.cli import tools
from flagreg.cli.options import InventoryOption, ManifestArgument, answer_for, fail, load
from flagreg.rules import acceptance
from flagreg.text import count, inert


def lock(
    manifest: ManifestArgument,
    ops: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Accept only the kernels of these aten ops or families."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Accept every kernel, though the manifest has a lock.")
    ] = False,
    note: Annotated[
        str, typer.Option(metavar="TEXT", help="How they were reviewed, for the lock to record.")
    ] = "flagreg lock, which tests nothing",
    inventory: InventoryOption = None,
) -> None:
    """Record kernels as reviewed, without testing them. `verify --accept` tests them first."""
    checked = load(manifest, inventory)
    policy, provider = checked.manifest, checked.manifest.provider
    answer_for([checked])
    if ops and everything:
        fail("give --ops or --all, not both", 2)
    if policy.lock and not (ops or everything):
        fail(
            f"{policy.name} has a lock. Test what it lacks with `flagreg verify --unreviewed "
            "--accept`, or accept kernels untested with --ops or --all",
            2,
        )
    try:
        build = acceptance.Build.of(checked.inventory, provider.name, provider.backend)
    except ValueError as error:
        fail(f"{error}; write one with `flagreg inventory`", 2)
    names, wanted = tools.chosen_ops(ops, checked)
    usable = {key for key, route in checked.table.routes.items() if not route.unusable}
    for name in names:
        if usable.isdisjoint(checked.inventory.resolve(name)):
            fail(f"`{name}` has no {provider.title} kernel to accept", 2)
    if not (keys := build.unreviewed(usable if wanted is None else usable & wanted, policy)):
        print("the lock holds these kernels already")
        return
    path = acceptance.accept(policy, build, keys, note)
    print(inert(f"added {count(len(keys), 'kernel')} to {path}"))
