"""Launches a new kernel through CUDA's driver while Triton's launcher for it is being built.

Up to Triton 3.6 each list of parameter types has its own launcher in C. Building those took half of
a first step on an H100.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import triton

from flagreg.compat import cuda_launch, triton_hooks
from flagreg.compat.changes import Changes
from flagreg.compat.triton_launch import Launch

_BEFORE_THE_ARGUMENTS = 4
"""After the function, a launcher takes two kinds of metadata and two hooks."""

_builders = ThreadPoolExecutor(4, "flagreg-launcher")


class _Launcher:
    def __init__(self, build: Callable[..., Any], src: Any, metadata: Any) -> None:
        self._built = _builders.submit(build, src, metadata)
        self._src, self._metadata = src, metadata
        self._launch: Callable[..., None] = self._while_building

    def __call__(self, *arguments: Any) -> None:
        self._launch(*arguments)

    def _while_building(
        self, x: int, y: int, z: int, stream: int, function: int, *rest: Any
    ) -> None:
        if not (self._built.done() or triton_hooks.launch_hooks_test()()):
            kernel = SimpleNamespace(src=self._src, metadata=self._metadata, function=function)
            if cuda_launch.run(Launch(kernel, (x, y, z), stream, rest[_BEFORE_THE_ARGUMENTS:])):
                return
        self._launch = self._built.result()
        self._launch(x, y, z, stream, function, *rest)


def install(changes: Changes, applies: Callable[[], bool]) -> None:
    """Defers the launchers that are asked for while `applies` holds. Others' code may keep one."""
    driver = triton.runtime.driver.active
    stock = driver.launcher_cls

    def launcher(src: Any, metadata: Any) -> Any:
        if applies():
            with suppress(RuntimeError):  # no thread starts once Python is exiting
                return _Launcher(stock, src, metadata)
        return stock(src, metadata)

    changes.set(driver, "launcher_cls", launcher, "builds launchers in the background")
