"""Writes each culprit's reproducer into the output folder, and tries it."""

import os
import re
import runpy
import shlex
import shutil
import traceback
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from flagreg.verify import pool
from flagreg.verify.diagnose.case import Exhibit
from flagreg.verify.results import REFERENCE_HAS_RUN

FOLDER = "reproducers"
_OURS = re.compile(r"\w+\.\w+-\d+\.(py|pt|sh)")
_START_UP = 120


def clear(folder: Path) -> None:
    """Delete what an earlier diagnosis left."""
    for path in folder.glob(f"{FOLDER}/*"):
        if _OURS.fullmatch(path.name):
            path.unlink()


def write(exhibits: Sequence[Exhibit], folder: Path, again: Sequence[str]) -> None:
    """`again` is diagnose's own command line, which reproduces what bisection found."""
    numbers: Counter[str] = Counter()
    for exhibit in exhibits:
        culprit, failure = exhibit.culprit, exhibit.failure
        numbers[culprit.op] += 1
        stem = f"{FOLDER}/{culprit.op}-{numbers[culprit.op]}"
        if culprit.reproducer:
            continue
        (folder / FOLDER).mkdir(exist_ok=True)
        if failure and failure.reproducer:
            culprit.reproducer, text = f"{stem}.py", failure.reproducer
            if failure.values:
                shutil.copyfile(failure.values, folder / f"{stem}.pt")
                culprit.values_saved = True
        else:
            ops = ",".join([culprit.op, *culprit.together_with])
            command = shlex.join([*again[:2], "--method", "bisect", "--ops", ops, *again[2:]])
            culprit.reproducer = f"{stem}.sh"
            text = f"cd {shlex.quote(str(Path.cwd()))} || exit\n{command}\n"
        (folder / culprit.reproducer).write_text(text, "utf-8", "surrogateescape")


def _execute(seat: pool.Seat, script: Path, timeout: float) -> None:
    """A worker whose reproducer fails is not used again: its device may have faulted."""
    os.environ.setdefault("FLAGGEMS_CACHE_DIR", str(seat.folder))
    try:
        with pool.deadline(timeout):
            runpy.run_path(str(script), run_name="__main__")
    except Exception:
        traceback.print_exc()
        os._exit(1)


def try_out(exhibits: Sequence[Exhibit], folder: Path, timeout: float, workers: int) -> None:
    """Sets `reproduces`. That of a hang is not waited for."""

    def job(worker: pool.Worker, exhibit: Exhibit) -> bool | None:
        script = folder.resolve() / str(exhibit.culprit.reproducer)
        try:
            worker.call(_execute, script, timeout + _START_UP)
        except pool.Died as death:
            return True if REFERENCE_HAS_RUN in death.log and not death.hung else None
        return False

    scripts = [e for e in exhibits if e.failure and e.culprit.symptom != "hang"]
    if scripts:
        with pool.Pool(min(len(scripts), workers)) as workforce:
            for exhibit, verdict in workforce.map(job, scripts):
                exhibit.culprit.reproduces = verdict
