"""`flagreg.workspace`."""

from flagreg.device.workspaces import Workspace
from flagreg.dispatch import vendored
from flagreg.errors import WorkspaceError
from flagreg.text import choose_from

__all__ = ["Workspace", "workspace"]


def workspace(name: str) -> Workspace:
    """The [workspace.NAME] of the active manifest."""
    registry = vendored.active
    if name in registry.workspaces:
        return registry.workspaces[name]
    if registry.manifest is None:
        raise WorkspaceError(f"no manifest is active, so there is no workspace `{name}`")
    hint = choose_from(name, list(registry.workspaces)) if registry.workspaces else "it has none"
    raise WorkspaceError(f"{registry.manifest} has no workspace `{name}`; {hint}")
