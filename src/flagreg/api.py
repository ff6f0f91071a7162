"""`flagreg.activate`: checks a manifest, and applies it to a device or to the simulator."""

import os
import warnings
from collections.abc import Collection
from dataclasses import replace

from flagreg.dispatch.activation import Activation, start
from flagreg.errors import FlagregWarning
from flagreg.rules.check import check
from flagreg.sim import accelerator_for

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
    """Applies a manifest's patches, and registers its provider's kernels with the dispatcher.

    Args:
        manifest: a bundled name, such as `"gcu300"`, or a path.
        simulate: use the simulator in place of the vendor's device and driver.
        record: count calls, for `Activation.stats`, `usage` and `report`.
        strict: raise, rather than return an inactive `Activation`.
        exclusions: with False, register every op and divert nothing, as stock FlagGems does.
        defects: the simulator's defect models to turn on.

    Raises:
        ManifestError: the manifest is invalid.
        ActivationError: with `strict`, the vendor's software is absent or broken. Also if
            kernels are unreviewed, and the manifest's `provider.unreviewed` is `"error"`.
    """
    if defects and not simulate:
        raise ValueError("defect models belong to the simulator: pass simulate=True")
    checked = check(manifest)
    for problem in checked.problems:
        if problem.severity != "redundant":
            # Here it stops nothing, and `flagreg run` shows a warning once for all its processes.
            is_ineffective = problem.severity == "ineffective"
            shown = replace(problem, severity="warning") if is_ineffective else problem
            warnings.warn(str(shown), FlagregWarning, stacklevel=2)
    policy = checked.manifest if exclusions else checked.manifest.without_exclusions()
    accelerator = accelerator_for(policy, simulate, defects)
    return start(policy, accelerator, _define_ops, record=record, strict=strict)


def _define_ops() -> None:
    from flagreg.kernels import attention, linear  # noqa: F401 (activation looks for their ops)
