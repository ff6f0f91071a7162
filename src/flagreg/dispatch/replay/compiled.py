"""The compiled route: C++ in front of each Python kernel, which remembers where a call went.

For a signature that it does not know, it calls the Python kernel with a question open. Whichever
step then serves the call takes the question, and answers it.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from flagreg.compat import cuda_launch, ops, route, triton_hooks
from flagreg.compat.changes import Changes
from flagreg.compat.ops import Args, Kwargs, Op, Step
from flagreg.compat.symbolic.program import Number, Program
from flagreg.dispatch import signature
from flagreg.dispatch.replay.families import Families, Family
from flagreg.dispatch.replay.trace import Trace
from flagreg.errors import FlagregWarning
from flagreg.text import one_line


@cache
def load(prebuilt: Path | None) -> Any:
    """The C++ module, which is built if need be. If it cannot be, this says so once."""
    try:
        return route.load(prebuilt)
    except OSError as error:
        warnings.warn(
            "calls are routed in Python, which is slower, because the compiled route cannot be "
            f"built for torch {torch.__version__}: {one_line(str(error), 300)}. It needs a C++20 "
            "compiler ($CXX) and Python's headers. `flagreg build` tries again",
            FlagregWarning,
            stacklevel=2,
        )
        return None


class CompiledRoute:
    """One activation's decisions."""

    def __init__(
        self,
        module: Any,
        device: str,
        capacity: int,
        current_device: Callable[[], int],
        is_capturing: Callable[[], bool],
        changes: Changes,
    ) -> None:
        driver = cuda_launch.driver(device)
        stream_of = triton_hooks.stream_getter()

        def stream(index: int) -> int:
            return -1 if is_capturing() else hash(stream_of(index))

        own = module.Decisions(torch.device(device), capacity, current_device, stream, driver)
        self._decisions = own
        self.clear: Callable[[], None] = own.clear
        self.pause: Callable[[int], None] = own.pause
        self.take: Callable[[int], bool | None] = module.take
        """Takes the open question, if it is about the op with this `id`. Gives whether the
        signature has come before."""
        self.divert: Callable[[bool], None] = module.divert
        self.keep: Callable[[Trace | None], None] = module.keep
        self.divert_family: Callable[[Program], None] = module.divert_family
        self.keep_for_family: Callable[[Trace], None] = module.keep_for_family
        self._family: Callable[[], tuple[int, int, int, list[Number]]] = module.family
        self._entries: dict[tuple[int, int], Step] = {}
        changes.on_undo(self._entries.clear)
        if driver:
            triton_hooks.follow_launch_hooks(changes, own.set_launch_hooks)
        changes.on_undo(own.clear)
        changes.on_undo(lambda: own.pause(1))

    def counts(self) -> dict[str, int]:
        """The `replays` and `questions` so far, and the sizes of its tables."""
        return dict(self._decisions.counts())

    @property
    def replays(self) -> int:
        return self.counts()["replays"]

    @contextmanager
    def paused(self, pauses: int = 1) -> Iterator[None]:
        """Gives every call to Python for a block, and remembers nothing. -1 lifts a pause."""
        self.pause(pauses)
        try:
            yield
        finally:
            self.pause(-pauses)

    def route(self, op: Op, dispatch_key: str, entry: Step, asks_stream: bool) -> Any:
        """What `Registrations.add` takes. It captures the op's present kernel.

        `entry` does what the Python kernel does. With `asks_stream`, a signature has the stream,
        or that a graph is being captured.
        """
        key, names = ops.key_number(dispatch_key), signature.with_numbers(op)
        self._entries[id(op), key] = entry
        has_numbers = [argument.name in names for argument in op.arguments]
        return self._decisions.route(op.name, key, id(op), asks_stream, has_numbers)

    def family(self, op: Op, families: Families) -> tuple[Family, list[Number], Step]:
        """The family and the numbers of the call in question, and the kernel that it entered."""
        key, digest, hits, numbers = self._family()
        (family := families.of(digest, numbers)).hits = hits
        return family, numbers, self._entries.get((id(op), key), _closed)


def _closed(keyset: Any, args: Args, kwargs: Kwargs) -> None:
    """Stands for the kernel of a call that is still in flight when its activation is closed."""
