"""`flagreg.activate`: where a manifest meets a stack."""

import os
import warnings
from collections.abc import Collection

from flagreg.check import check
from flagreg.errors import FlagregWarning
from flagreg.runtime.activation import Activation, start
from flagreg.runtime.stack import Stack
from flagreg.sim import Simulator

__all__ = ["Activation", "activate"]


def activate(
    manifest: str | os.PathLike[str],
    *,
    simulate: bool = False,
    record: bool = False,
    strict: bool = False,
    exclusions: bool = True,
    defects: Collection[str] = (),
) -> Activation:
    """Apply a manifest's patches, and register its FlagGems kernels with the dispatcher.

    Args:
        manifest: a bundled name, such as `"gcu300"`, or a path.
        simulate: use the simulator in place of the vendor's device and driver.
        record: count calls, for `Activation.stats` and `Activation.report`.
        strict: raise, rather than return an inactive `Activation`.
        exclusions: with False, register every op and divert nothing, as stock FlagGems does.
        defects: the simulator's defect models to turn on.

    Raises:
        ManifestError: the manifest is invalid.
        ActivationError: with `strict`, the vendor's stack is absent or broken.
    """
    if defects and not simulate:
        raise ValueError("defect models belong to the simulator: pass simulate=True")
    checked = check(manifest)
    for problem in checked.problems:
        if problem.severity in ("warning", "unrecorded"):
            warnings.warn(str(problem), FlagregWarning, stacklevel=2)
    policy = checked.manifest if exclusions else checked.manifest.without_exclusions()
    stack = Simulator(policy, defects) if simulate else Stack(policy.device)
    return start(policy, stack, record=record, strict=strict)
