"""The tasks that the parent gives a worker. torch is imported by the first of them."""

import os
import pickle
import traceback
import warnings
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from flagreg.check import check
from flagreg.errors import ActivationError
from flagreg.runtime.stack import Stack
from flagreg.sim import Simulator
from flagreg.text import one_line
from flagreg.verify import pool
from flagreg.verify.journal import Journal, Report
from flagreg.verify.results import OpResult, Platform
from flagreg.verify.settings import Settings

if TYPE_CHECKING:
    from flagreg.verify.samples.bases import Bases
    from flagreg.verify.worker.rig import Rig

_SECONDS_TO_RECORD = 300


def _rig(seat: pool.Seat, settings: Settings) -> "Rig":
    shared = settings.manifest, settings.simulate, settings.defects
    rig = _start(seat, *shared, settings.exclusions, settings.autotune)
    rig.propose(settings.proposed or ())
    return rig


@cache
def _start(
    seat: pool.Seat,
    path: Path,
    simulate: bool,
    defects: tuple[str, ...],
    exclusions: bool,
    autotune: bool,
) -> "Rig":
    warnings.simplefilter("ignore")
    # Processes that share a tuning database crash on its lock, and ours must not reach the user's.
    os.environ["FLAGGEMS_CACHE_DIR"] = str(seat.folder)
    for name in ("FLAGGEMS_DB_URL", "TRITON_CACHE_AUTOTUNING"):
        os.environ.pop(name, None)
    manifest = check(path).manifest
    stack = Simulator(manifest, defects) if simulate else Stack(manifest.device)
    try:
        if absent := stack.missing() or stack.connect():
            raise ActivationError(absent + "; add --simulate to use the simulator" * (not simulate))
        from flagreg.runtime import triton_hooks
        from flagreg.verify.worker.rig import Rig

        if not (simulate or autotune):
            triton_hooks.settle_for_first_config()
        return Rig(manifest if exclusions else manifest.without_exclusions(), stack, seat.number)
    except Exception as error:
        cause = error if isinstance(error, ActivationError) else f"{type(error).__name__}: {error}"
        raise ActivationError(f"cannot verify {manifest.name}: {cause}") from None


def survey(seat: pool.Seat, settings: Settings) -> tuple[Platform, list[str], str | None]:
    """Where the tests will run, the ops that FlagGems could serve there, and any warning."""
    rig = _rig(seat, settings)
    keys = [key for key, route in rig.plan.routes.items() if route.routed]
    from flagreg.verify.device import platform

    return platform(rig), keys, rig.warning


def examine(
    seat: pool.Seat, settings: Settings, key: str, folder: Path, settled: Collection[str]
) -> None:
    """Test an op, and leave the report in its journal. `settled` exclusions are not retested."""
    rig, journal = _rig(seat, settings), Journal(folder, key)
    try:
        report = _report(seat, settings, key, rig, journal, settled)
    except ActivationError:
        raise
    except Exception as error:  # a fault of verify's own must not cost the other ops their results
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = one_line(f"{type(error).__name__}: {error}", 200)
        note = f"verify itself raised {cause} ({Path(place.filename).name}:{place.lineno})"
        journal.write(incident=f"{key}: {note}")
        report = Report(result=OpResult(status="untested", note=note))
    journal.write(report=report)


def _report(
    seat: pool.Seat,
    settings: Settings,
    key: str,
    rig: "Rig",
    journal: Journal,
    settled: Collection[str],
) -> Report:
    from flagreg.verify.samples import recipes
    from flagreg.verify.worker import retests
    from flagreg.verify.worker.bench import Bench
    from flagreg.verify.worker.examination import Examination

    scale = recipes.SIMULATOR if settings.simulate else recipes.HARDWARE
    cookbook = recipes.Cookbook(key, _bases(seat, key, settings.seed), settings.seed, scale)
    bench = Bench(rig, journal, seat, settings)
    examination = Examination(bench, cookbook, settings)
    report = examination.run()
    for entry in rig.policy.claims.get(key, ()) if settings.proposed is None else ():
        if entry.label in settled:
            report.retests[entry.label] = retests.cannot(
                "left out: it killed a worker for another op"
            )
            continue
        report.retests[entry.label], trial = retests.retest(examination, entry)
        report.fatal += (entry.label,) if trial and trial.died else ()
    return report


def _bases(seat: pool.Seat, key: str, seed: int) -> "Bases":
    """Kept in the pool's folder, so that a worker which replaces a dead one starts quickly."""
    from flagreg.verify.samples import bases

    path = seat.folder.parent / f"{key}-{seed}.pickle"
    if not path.exists():
        with pool.deadline(_SECONDS_TO_RECORD):
            path.write_bytes(pickle.dumps(bases.collect(key, seed)))
    found: Bases = pickle.loads(path.read_bytes())
    return found
