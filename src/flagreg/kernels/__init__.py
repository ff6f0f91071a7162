"""The public operations that vendored kernels serve, and the workspaces that those use."""

from flagreg.errors import WorkspaceError
from flagreg.kernels.attention_op import attention
from flagreg.kernels.linear_op import linear
from flagreg.runtime import vendored
from flagreg.runtime.workspaces import Workspace
from flagreg.text import choose_from

__all__ = ["Workspace", "attention", "linear", "workspace"]


def workspace(name: str) -> Workspace:
    """The [workspace.NAME] of the active manifest."""
    registry = vendored.active
    if name in registry.workspaces:
        return registry.workspaces[name]
    if registry.manifest is None:
        raise WorkspaceError(f"no manifest is active, so there is no workspace `{name}`")
    hint = choose_from(name, list(registry.workspaces)) if registry.workspaces else "it has none"
    raise WorkspaceError(f"{registry.manifest} has no workspace `{name}`; {hint}")
