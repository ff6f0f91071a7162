"""Launches a new kernel through CUDA's driver, until Triton's launcher for it has been built.

Up to Triton 3.6 each list of parameter types has its own launcher in C. Building those took half of
a first step on an H100, and most kernels are replayed before they need one.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import triton

from flagreg.compat import cuda_launch, triton_hooks
from flagreg.compat.changes import Changes
from flagreg.compat.triton_launch import Launch

_BEFORE_THE_ARGUMENTS = 4
"""After the function, a launcher takes two kinds of metadata and two hooks."""
_WORTH_BUILDING = 64
"""After how many launches from Python a launcher is built, in the background."""

_builders = ThreadPoolExecutor(4, "flagreg-launcher")


class _Launcher:
    def __init__(self, build: Callable[..., Any], src: Any, metadata: Any) -> None:
        self._build, self._src, self._metadata, self._launches = build, src, metadata, 0
        self._built: Future[Any] | None = None
        self._launch: Callable[..., None] = self._until_built

    def __call__(self, *arguments: Any) -> None:
        self._launch(*arguments)

    def _until_built(self, x: int, y: int, z: int, stream: int, function: int, *rest: Any) -> None:
        self._launches += 1
        if self._launches == _WORTH_BUILDING:
            with suppress(RuntimeError):  # no thread starts once Python is exiting
                self._built = _builders.submit(self._build, self._src, self._metadata)
        built = self._built
        if not ((built and built.done()) or triton_hooks.launch_hooks_test()()):
            kernel = SimpleNamespace(src=self._src, metadata=self._metadata, function=function)
            if cuda_launch.run(Launch(kernel, (x, y, z), stream, rest[_BEFORE_THE_ARGUMENTS:])):
                return
        self._launch = built.result() if built else self._build(self._src, self._metadata)
        self._launch(x, y, z, stream, function, *rest)


def install(changes: Changes, applies: Callable[[], bool]) -> None:
    """Defers the launchers that are asked for while `applies` holds. Others' code may keep one."""
    driver = triton.runtime.driver.active
    stock = driver.launcher_cls

    def launcher(src: Any, metadata: Any) -> Any:
        return _Launcher(stock, src, metadata) if applies() else stock(src, metadata)

    changes.set(driver, "launcher_cls", launcher, "builds launchers in the background")
