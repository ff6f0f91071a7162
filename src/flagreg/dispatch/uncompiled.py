"""What is in effect on a device that has no Triton compiler: nothing is routed, and calls count.

It imports nothing of Triton's, which may not be installed.
"""

from dataclasses import replace

from flagreg.compat import inductor
from flagreg.compat.changes import Changes
from flagreg.device.accelerator import Accelerator
from flagreg.dispatch.usage import Usage
from flagreg.manifest.models import Manifest
from flagreg.rules import inventory, precautions
from flagreg.rules.table import build_table


class Uncompiled:
    """It stands where an `Installation` would."""

    warning = None

    def __init__(self, manifest: Manifest, accelerator: Accelerator, *, record: bool) -> None:
        self.accelerator, self.usage = accelerator, Usage(accelerator, record=record)
        self.usage.calls.why = (precautions.NO_COMPILER,)
        self.patches: dict[str, tuple[str, ...]] = {}
        bare = replace(manifest.without_exclusions(), patches=()).without_provider()
        self.table = build_table(bare, inventory.load())
        self._changes = Changes()

    def same_as(self, other: object) -> bool:
        return False

    def install(self) -> None:
        self.accelerator.count_stand_ins(self.usage.calls, self._changes)
        self.accelerator.offer_collectives(self._changes)
        inductor.keep_eager(self.accelerator.device, self._changes)

    def remove(self) -> None:
        self._changes.undo()

    def unreviewed_notice(self) -> None:
        return None

    def audit(self) -> list[str]:
        return []

    def raise_bad_value(self) -> None:
        """The CPU has raised each at once."""
