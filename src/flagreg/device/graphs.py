"""What a workspace needs from a device: its streams, the life of its graphs, and memory."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import cuda_runtime, triton_hooks
from flagreg.errors import WorkspaceError


class Graphs:
    """Graph capture on a device of which only what PyTorch and Triton tell is known."""

    def __init__(self, name: str, host: Any, capturing: Callable[[], bool]) -> None:
        self.name, self.host, self.capturing = name, host, capturing

    def stream(self, index: int) -> Hashable:
        return triton_hooks.stream_getter()(index)

    def allocate(self, nbytes: int, device: torch.device) -> Tensor:
        """Allocates bytes that last as long as the tensor does. It works under capture too."""
        return torch.empty(nbytes, dtype=torch.uint8, device=device)

    def capture(self, index: int) -> Hashable:
        """Identifies the capture that is under way, among all that the process ever makes."""
        raise self._untraceable()

    def watch(self, index: int) -> Callable[[], bool]:
        """Returns a test of whether the graph being captured is destroyed, and has finished."""
        raise self._untraceable()

    def _untraceable(self) -> WorkspaceError:
        return WorkspaceError(
            f"this {self.name} runtime cannot tell when a graph is destroyed, which the "
            '`per-graph` policy needs; set capture.policy = "keep-alive"'
        )


class CudaGraphs(Graphs):
    """Graph capture on CUDA and HIP."""

    def allocate(self, nbytes: int, device: torch.device) -> Tensor:
        try:
            return cuda_runtime.allocate(nbytes, device)
        except WorkspaceError:
            if self.capturing():
                raise
            torch.cuda.empty_cache()
            return cuda_runtime.allocate(nbytes, device)

    def capture(self, index: int) -> int:
        return cuda_runtime.current_capture(index)[0]

    def watch(self, index: int) -> Callable[[], bool]:
        return cuda_runtime.watch(cuda_runtime.current_capture(index)[1])
