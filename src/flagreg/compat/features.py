"""What each feature needs of torch and Triton, and the message for a release that lacks it."""

import pkgutil
from typing import Any, NamedTuple

from flagreg.compat import modules
from flagreg.errors import ActivationError
from flagreg.manifest.loading import shipped
from flagreg.manifest.models import Declaration
from flagreg.provenance.location import locate


class Need(NamedTuple):
    name: str
    """`module:attribute`. It is looked for, since vendors' builds differ from their releases."""
    release: str
    """The oldest supported release of its package that has it."""


_TORCH = Need("torch:accelerator.current_device_index", "2.7")

DEVICE = (_TORCH,)
ROUTING = (_TORCH, Need("triton.compiler:CompiledKernel.launch_metadata", "3.1"))
SIMULATOR = (_TORCH, Need("triton.knobs:HookChain", "3.5"))
INDUCTOR = (
    Need("torch._inductor.config:assume_32bit_indexing", "2.11"),
    Need("torch._inductor.compile_fx:_compile_fx_inner", "2.11"),
    Need("torch._inductor.compile_fx:select_decomp_table", "2.11"),
    Need("torch._inductor.graph:fallback_node_due_to_unsupported_type", "2.11"),
    Need("torch._inductor.runtime.triton_heuristics:CachingAutotuner._interpret_args_grid", "2.11"),
)
_SHIPPED_KERNELS = {"gluon_attention": (Need("triton.experimental.gluon:amd", "3.6"),)}


def lacking(feature: str, needs: tuple[Need, ...]) -> str | None:
    """Says which releases a feature needs, if the installed ones are too old."""
    releases = {}
    for name, release in needs:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            package = name.partition(":")[0].partition(".")[0]
            __import__(package)  # one that is broken, and not old, raises its own error
            releases[package] = release
    wanted = " and ".join(f"{package} {release} or newer" for package, release in releases.items())
    found = " and ".join(f"{package} {modules.version(package)}" for package in releases)
    return f"{feature} needs {wanted}, and this is {found}" if releases else None


def lacking_for(kernel: Declaration[Any]) -> str | None:
    """As `lacking`, for a kernel from the vendor/ folder that comes with flagreg."""
    found = locate(kernel)
    if found is None or found.vendor != shipped("vendor"):
        return None
    return lacking(f"vendor/{found.folder.name}", _SHIPPED_KERNELS.get(found.folder.name, ()))


def require(feature: str, needs: tuple[Need, ...]) -> None:
    if why := lacking(feature, needs):
        raise ActivationError(why)
