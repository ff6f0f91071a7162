"""What a workspace needs from a device: its streams, the life of its graphs, and memory."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from flagreg.errors import WorkspaceError
from flagreg.runtime import triton_hooks


def capture_test(host: object) -> Callable[[], bool]:
    """Whether the current stream is capturing. On a device without graphs it never is."""
    return getattr(host, "is_current_stream_capturing", bool)


class Graphs:
    """For a device of which we know only what PyTorch and Triton tell."""

    def __init__(self, name: str) -> None:
        self.name, self.host = name, getattr(torch, name)
        self.capturing = capture_test(self.host)

    def stream(self, index: int) -> Hashable:
        return triton_hooks.stream_getter()(index)

    def allocate(self, nbytes: int, device: torch.device) -> Tensor:
        """Bytes that last as long as the tensor does. This may be called under capture."""
        return torch.empty(nbytes, dtype=torch.uint8, device=device)

    def capture(self, index: int) -> Hashable:
        """Identifies the capture that is under way, among all that the process ever makes."""
        raise self._untraceable()

    def watch(self, index: int) -> Callable[[], bool]:
        """Tests whether the graph being captured has been destroyed, and has finished running."""
        raise self._untraceable()

    def _untraceable(self) -> WorkspaceError:
        return WorkspaceError(
            f"this {self.name} stack cannot tell when a graph is destroyed, which the `per-graph` "
            'policy needs; set capture.policy = "keep-alive"'
        )
