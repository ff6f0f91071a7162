"""The manifest under which every kernel that could take a call is within reach."""

from pathlib import Path

import tomlkit

from flagreg.aten.names import family
from flagreg.manifest import loading
from flagreg.manifest.models import SCHEMA_VERSION
from flagreg.manifest.repairs import Remedy
from flagreg.rules.check import Checked
from flagreg.rules.conditions import ALWAYS
from flagreg.rules.repairs import Remedies, overloads

ENTRY = "candidates-of-tune"


def remedies(checked: Checked, name: str) -> tuple[Remedy, ...]:
    """The kernels from vendor/ that can serve an op, or some overload of a family."""
    inventory = checked.inventory
    able = Remedies(inventory, {}, overloads(checked.manifest.aten_kernels, inventory))
    kernels = (Remedy("kernel", kernel) for kernel in _kernels(checked))
    keys = inventory.resolve(name)
    return tuple(each for each in kernels if any(able.repair(each, ALWAYS, key) for key in keys))


def _kernels(checked: Checked) -> dict[str, set[str]]:
    """The families of each kernel. One that autograd sees has no rival to be chosen from."""
    declared = (
        k for k in checked.manifest.aten_kernels if k.spec.ops and not k.spec.differentiable
    )
    return {kernel.name: set(map(family, kernel.spec.ops)) for kernel in declared}


def write_manifest(checked: Checked, folder: Path) -> Path:
    """An overlay that routes as the manifest does, and has a rule that leads to those kernels.

    No call that is recorded or timed meets its condition.
    """
    document = {
        "schema": SCHEMA_VERSION,
        "extends": loading.reference_to(checked.manifest.path, folder),
    }
    if kernels := _kernels(checked):
        entry: dict[str, object] = {
            "id": ENTRY,
            "ops": sorted(set().union(*kernels.values())),
            "repairs": "always",
        }
        entry |= {"when": {"capturing": True}, "instead": [{"kernel": name} for name in kernels]}
        document["exclude"] = [entry | {"reason": "So that they can be timed."}]
    (path := folder / checked.manifest.path.name).write_text(tomlkit.dumps(document), "utf-8")
    return path
