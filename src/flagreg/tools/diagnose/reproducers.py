"""Writes each culprit's reproducer into the output folder, and tries it."""

import os
import runpy
import shlex
import shutil
import traceback
from collections.abc import Sequence
from pathlib import Path

from flagreg import files, providers
from flagreg.compat.changes import Changes
from flagreg.manifest.models import Provider
from flagreg.testing import pool
from flagreg.testing.reproducer_files import FOLDER, REFERENCE_HAS_RUN, stems
from flagreg.tools.diagnose.findings import Finding

_START_UP = 120


def write(found: Sequence[Finding], folder: Path, again: Sequence[str]) -> None:
    """Writes the new ones. `again` is diagnose's own command, which reproduces a bisection."""
    for stem, finding in zip(stems(each.culprit.op for each in found), found, strict=True):
        culprit, failure = finding.culprit, finding.failure
        if culprit.reproducer:
            continue
        (folder / FOLDER).mkdir(exist_ok=True)
        if failure and failure.reproducer:
            culprit.reproducer, text = f"{stem}.py", failure.reproducer
            if failure.values:
                with files.staged(folder / f"{stem}.pt") as draft:
                    shutil.copyfile(failure.values, draft)
                culprit.values_saved = True
        else:
            ops = ",".join([culprit.op, *culprit.together_with])
            command = shlex.join([*again[:2], "--method", "bisect", "--ops", ops, *again[2:]])
            culprit.reproducer = f"{stem}.sh"
            text = f"cd {shlex.quote(str(Path.cwd()))} || exit\n{command}\n"
        files.replace(folder / culprit.reproducer, text.encode(errors="surrogateescape"))


def _execute(worker: pool.WorkerInfo, script: Path, timeout: float, provider: Provider) -> None:
    """Runs a reproducer. If that fails the worker exits, since its device may have faulted."""
    providers.create(provider).use_cache(Changes(), worker.folder)
    try:
        with pool.deadline(timeout):
            runpy.run_path(str(script), run_name="__main__")
    except Exception:
        traceback.print_exc()
        os._exit(1)


def run(found: Sequence[Finding], folder: Path, timeout: float, provider: Provider) -> None:
    """Runs each reproducer, other than a hang's, and sets its culprit's `reproduces`."""

    def job(worker: pool.Worker, finding: Finding) -> bool | None:
        script = folder.resolve() / str(finding.culprit.reproducer)
        try:
            worker.call(_execute, script, timeout + _START_UP, provider)
        except pool.Died as death:
            return True if REFERENCE_HAS_RUN in death.log and not death.hung else None
        return False

    scripts = [e for e in found if e.failure and e.culprit.symptom != "hang"]
    if scripts:
        with pool.Pool(min(len(scripts), pool.default_workers())) as workers:
            for finding, verdict in workers.map(job, scripts):
                finding.culprit.reproduces = verdict
