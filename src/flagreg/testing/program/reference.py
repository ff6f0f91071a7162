"""A call that a program has made, and how to run it without the provider."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from flagreg.compat.ops import Args, Kernel, Kwargs, Op
from flagreg.dispatch.cpu import run_on_cpu
from flagreg.testing.calls import Call


class NoReference(NotImplementedError):
    """Neither the device nor the CPU has another kernel for a call."""


class _Thread(threading.local):
    reference_only = False
    """Whether every routed call of this thread goes to the reference."""


thread = _Thread()
on_cpu: set[str] = set()
"""The keys that have needed the CPU."""


@contextmanager
def only(enabled: bool = True) -> Iterator[None]:
    """Sends this thread's routed calls to the reference for a block, or with False lets them by."""
    before, thread.reference_only = thread.reference_only, enabled
    try:
        yield
    finally:
        thread.reference_only = before


@dataclass(slots=True)
class LiveCall:
    op: Op
    kernel: Kernel
    previous: Kernel
    args: Args
    kwargs: Kwargs

    def bind(self) -> Call:
        """The call, on the program's own tensors."""
        return Call.bind(self.op, self.args, self.kwargs)

    def run_kernel(self) -> Any:
        return self.kernel(*self.args, **self.kwargs)

    def run_reference(self) -> Any:
        """Runs the call on the previous kernel, or else on the CPU."""
        try:
            return self.previous(*self.args, **self.kwargs)
        except NotImplementedError:
            pass
        try:
            with only():
                result = run_on_cpu(self.op, self.args, self.kwargs)
        except NotImplementedError as error:
            raise NoReference(*error.args) from None
        on_cpu.add(self.op.key)
        return result
