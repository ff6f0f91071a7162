"""What the workers of `flagreg warm` do. torch is imported only in them."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flagreg.compat import triton_cache
from flagreg.compat.changes import Changes
from flagreg.errors import ActivationError, cause_of
from flagreg.manifest.patches import Choice
from flagreg.rules.check import check
from flagreg.sim import accelerator_for
from flagreg.testing import pool
from flagreg.testing.samples.call_file import Line

if TYPE_CHECKING:
    from flagreg.compat.tuners import Request, Search
    from flagreg.dispatch.installation import Installation
    from flagreg.testing.calls import Call

_SECONDS_FOR_A_TASK = 1800


@dataclass(frozen=True)
class Settings:
    manifest: str
    simulate: bool
    scratch: Path
    """Triton's cache, for all the workers."""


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
    from flagreg.device import warm_cache

    warnings.simplefilter("ignore")
    os.environ.pop(warm_cache.VARIABLE, None)
    triton_cache.use_folder(settings.scratch)
    manifest, changes = check(settings.manifest).manifest, Changes()
    accelerator = accelerator_for(manifest, settings.simulate)
    accelerator.provider.use_cache(changes, worker.folder)
    try:
        if absent := accelerator.start():
            raise ActivationError(absent)
        from flagreg.dispatch.installation import Installation

        triton_cache.on_lookup(changes, _keys.add)
        # Counting keeps the compiled route out, which would only be waited for.
        (installation := Installation(manifest, accelerator, record=True)).install()
    except Exception as error:
        raise ActivationError(f"cannot warm {manifest.name}: {cause_of(error)}") from None
    return installation


@lru_cache(2)
def _built(text: str) -> "Call":
    from flagreg.testing.samples import recorded

    return recorded.build(Line.model_validate_json(text), 0)


def _run(installation: "Installation", line: Line) -> None:
    import torch

    from flagreg.testing.comparison.outcome import Placed

    host = installation.accelerator.host
    with pool.deadline(_SECONDS_FOR_A_TASK):
        device = torch.device(installation.accelerator.device.name, host.current_device())
        Placed(_built(str(line)), device).call.run()
        host.synchronize()


def describe(worker: pool.WorkerInfo, settings: Settings) -> tuple[dict[str, str], bool]:
    """The stack, and whether the manifest wants the compiled route."""
    from flagreg.device import warm_cache

    installation = _installed(worker, settings)
    replay = installation.replay_cache
    return warm_cache.stack(installation.accelerator), bool(replay and replay.compiles)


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


def build_route(worker: pool.WorkerInfo | None, folder: Path | None) -> Path:
    """Builds the compiled route, and copies it to a folder. Raises `OSError`."""
    from flagreg.compat import route

    route.load(retry=True)
    if folder:
        route.extension().copy_to(folder)
    return route.extension(folder).path
