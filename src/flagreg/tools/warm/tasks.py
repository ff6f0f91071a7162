"""What the workers of `flagreg warm` do. torch is imported only in them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flagreg.compat import triton_cache
from flagreg.compat.changes import Changes
from flagreg.manifest.patches import Choice
from flagreg.testing import pool, rehearsal
from flagreg.testing.rehearsal import Settings
from flagreg.testing.samples.call_file import Line

if TYPE_CHECKING:
    from flagreg.compat.tuners import Request, Search
    from flagreg.dispatch.installation import Installation


@dataclass
class Seen:
    """What one call asked for."""

    requests: "dict[Request, int]" = field(default_factory=dict)
    """Each tuned launch, and how many configurations it has."""
    keys: set[str] = field(default_factory=set)
    """The entries of Triton's cache that this worker has needed so far."""


_keys: set[str] = set()


@cache
def _installed(worker: pool.WorkerInfo, settings: Settings) -> "Installation":
    def prepare(*arguments: Any) -> "Installation":
        from flagreg.dispatch.installation import Installation

        triton_cache.on_lookup(Changes(), _keys.add)
        # Counting keeps the compiled route out, which would only be waited for.
        return Installation(*arguments, record=True)

    return rehearsal.install(worker, settings, prepare)


def _run(installation: "Installation", line: Line) -> None:
    with rehearsal.on_device(installation.accelerator, line) as build:
        build().run()


def describe(worker: pool.WorkerInfo, settings: Settings) -> dict[str, str]:
    """The stack."""
    from flagreg.device import warm_cache

    return warm_cache.stack(_installed(worker, settings).accelerator)


def run_call(
    worker: pool.WorkerInfo, settings: Settings, line: Line, choices: Sequence[Choice]
) -> Seen:
    """Makes a call as a program with these choices would, and so compiles its kernels."""
    installation, seen = _installed(worker, settings), Seen(keys=_keys)
    from flagreg.compat import tuners
    from flagreg.device.patches import tuning

    choose = tuning.chooser(choices, always=True)

    def noting(search: "Search") -> Sequence[int]:
        seen.requests[search.request] = len(search.configs)
        return choose(search)

    tuners.choose(noting)
    _run(installation, line)
    return seen


def time_configs(
    worker: pool.WorkerInfo, settings: Settings, line: Line, request: "Request", indices: range
) -> list[tuple[float, dict[str, Any]]]:
    """Compiles and times some configurations of one launch of a call."""
    installation, found = _installed(worker, settings), list[tuple[float, dict[str, Any]]]()
    from flagreg.compat import tuners

    def timing(search: "Search") -> Sequence[int]:
        if search.request == request and not found:
            found.extend((search.time(index), search.settings(index)) for index in indices)
        return range(len(search.configs))

    tuners.choose(timing)
    _run(installation, line)
    return found


def keep_extensions(worker: pool.WorkerInfo, settings: Settings, folder: Path) -> None:
    """Builds the C++ that the manifest uses, and copies it to a folder. Raises `OSError`."""
    from flagreg.compat import device, route

    installation = _installed(worker, settings)
    patch, accelerator = installation.fast_launch, installation.accelerator
    wanted = [device.extension()] * bool(
        accelerator.device.runtime and not accelerator.is_simulated
    )
    for extension in wanted + [route.extension()] * bool(patch and patch.is_compiled):
        extension.ready(retry=True)
        extension.copy_to(folder)
