"""The tasks that the parent gives a worker. torch is imported by the first of them."""

import pickle
import traceback
import warnings
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from flagreg.compat.changes import Changes
from flagreg.errors import ActivationError, cause_of
from flagreg.review.results.verify import OpResult, Platform, Unaided
from flagreg.rules.check import check
from flagreg.rules.table import Route
from flagreg.sim import accelerator_for
from flagreg.testing import pool
from flagreg.text import closest, one_line
from flagreg.tools.verify.journal import OpJournal, Report
from flagreg.tools.verify.settings import Settings

if TYPE_CHECKING:
    from flagreg.testing.samples.bases import Bases
    from flagreg.testing.samples.generator import Recorded
    from flagreg.tools.verify.worker.observer import TrialObserver

_SECONDS_TO_RECORD = 300
_installed: dict[Settings, "TrialObserver"] = {}


class Survey(NamedTuple):
    platform: Platform
    keys: list[str]
    """The ops that can be tested."""
    aten: dict[str, Unaided | Literal["routed"]]
    warning: str | None


def _observer(worker: pool.WorkerInfo, settings: Settings) -> "TrialObserver":
    setup = replace(settings, seed=0, depth=1, proposed=None, compile=False)
    if setup not in _installed:
        while _installed:  # a remedy is tested under a manifest of its own
            _installed.popitem()[1].close()
        _installed[setup] = _start(worker, setup)
    observer = _installed[setup]
    # A new draw for each op. `mul_` shares its kernel with `mul`, and needs its own trial launch.
    observer.accelerator.draw_configs(None)
    observer.accelerator.draw_configs(None if settings.autotune else settings.seed)
    observer.candidates = settings.proposed or {}
    return observer


def _start(worker: pool.WorkerInfo, settings: Settings) -> "TrialObserver":
    warnings.simplefilter("ignore")
    manifest = check(settings.manifest).manifest
    manifest = manifest if settings.exclusions else manifest.without_exclusions()
    accelerator, changes = accelerator_for(manifest, settings.simulate, settings.defects), Changes()
    # Processes that share a tuning database crash on its lock, and ours must not reach the user's.
    accelerator.provider.use_cache(changes, worker.folder)
    changes.environment("TRITON_CACHE_AUTOTUNING", None)
    try:
        if absent := accelerator.start():
            hint = "; add --simulate to use the simulator" * (not settings.simulate)
            raise ActivationError(absent + hint)
        from flagreg.tools.verify.worker.observer import TrialObserver

        return TrialObserver(manifest, accelerator, worker.number)
    except Exception as error:
        raise ActivationError(f"cannot verify {manifest.name}: {cause_of(error)}") from None


def survey(worker: pool.WorkerInfo, settings: Settings) -> Survey:
    """Starts a worker."""
    observer = _observer(worker, settings)
    from flagreg.compat import ops
    from flagreg.testing.device import platform
    from flagreg.testing.samples.variations import KINDS
    from flagreg.tools.verify.worker.op_test import ENLARGED

    known = sorted({*KINDS, *ENLARGED})
    for kind in (kind for kind in settings.kinds if kind not in known):
        hint = f"did you mean `{near}`?" if (near := closest(kind, known)) else ", ".join(known)
        raise ActivationError(f"--kinds: there is no kind `{kind}` ({hint})")

    keys = [key for key in observer.routes if observer.can_test(key)]
    if settings.compile:  # a graph has only functional forms
        keys = [key for key in keys if not ops.op(key).mutates]
    keys.sort(key=lambda key: not _may_stall(observer.routes[key]))  # or they are the run's tail
    aten: dict[str, Unaided | Literal["routed"]] = {**observer.unaided}
    aten |= {key: "routed" for key, r in observer.routes.items() if r.routed or r.is_repaired}
    return Survey(platform(observer.accelerator), keys, aten, observer.warning)


def _may_stall(route: Route) -> bool:
    """Whether an op's retests are likely to hang or kill a worker."""
    hangs = any(rule.entry.spec.symptom == "hang" for rule in route.all_exclusions)
    return hangs or route.status == "excluded"


def test_op(
    worker: pool.WorkerInfo, settings: Settings, key: str, folder: Path, settled: Collection[str]
) -> None:
    """Tests an op, and leaves the report in its journal. `settled` exclusions are not retested."""
    observer, journal = _observer(worker, settings), OpJournal(folder, key)
    try:
        report = _report(worker, settings, key, observer, journal, settled)
    except ActivationError:
        raise
    except Exception as error:  # a fault of verify's own must not cost the other ops their results
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = one_line(f"{type(error).__name__}: {error}", 200)
        note = f"verify itself raised {cause} ({Path(place.filename).name}:{place.lineno})"
        journal.add(incident=f"{key}: {note}")
        report = Report(result=OpResult(status="untested", note=note))
    journal.add(report=report)


def _report(
    worker: pool.WorkerInfo,
    settings: Settings,
    key: str,
    observer: "TrialObserver",
    journal: OpJournal,
    settled: Collection[str],
) -> Report:
    from flagreg.testing.samples import generator
    from flagreg.tools.verify.worker import retests
    from flagreg.tools.verify.worker.compiled import CompiledRunner
    from flagreg.tools.verify.worker.op_test import OpTest
    from flagreg.tools.verify.worker.trials import TrialRunner

    scale = generator.SIMULATOR if settings.simulate else generator.HARDWARE
    scale = replace(scale, grid_limits=observer.manifest.device.grid_limits or ())
    bases, recorded = _recorded(worker, key, settings)
    samples = generator.SampleGenerator(key, bases, settings.seed, scale, recorded)
    runner = (CompiledRunner if settings.compile else TrialRunner)(
        observer, journal, worker, settings
    )
    test = OpTest(runner, samples, settings)
    report = test.run()
    route = observer.routes[key]
    is_retested = settings.proposed is None and route.kernel_path and not settings.kinds
    for rule in route.all_exclusions if is_retested else ():
        entry = rule.entry
        if entry.label in settled:
            report.retests[entry.label] = retests.cannot(
                "left out: it killed a worker for another op"
            )
            continue
        report.retests[entry.label], trial = retests.retest(test, rule)
        report.fatal += (entry.label,) if trial and trial.died else ()
    return report


def _recorded(worker: pool.WorkerInfo, key: str, settings: Settings) -> "tuple[Bases, Recorded]":
    """An op's calls. OpInfo's are kept in the pool's folder, so that a new worker has them."""
    from flagreg.testing.samples import bases, recorded

    seed = settings.seed
    models = recorded.calls([recorded.BUNDLED], key, seed)
    program = recorded.calls(settings.calls, key, seed)
    path = worker.folder.parent / f"{key}-{seed}.pickle"
    if not path.exists():
        with pool.deadline(_SECONDS_TO_RECORD):
            found = bases.collect(key, seed, models), bases.error_inputs(key)
            path.write_bytes(pickle.dumps(found))
    chosen, errors = pickle.loads(path.read_bytes())
    return chosen, {"program": program, "model": models, "error-input": errors}
