"""Compiles and tunes the kernels of some calls on every core, and fills a folder with them."""

import math
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from flagreg import files
from flagreg.compat import triton_cache
from flagreg.manifest.patches import Choice
from flagreg.review.results.warm import FILE, KERNELS, Index
from flagreg.testing.pool import Pool
from flagreg.testing.rehearsal import Rehearsal, Settings
from flagreg.testing.samples.call_file import Line
from flagreg.text import count, one_line, say
from flagreg.tools.warm import tasks

if TYPE_CHECKING:
    from flagreg.compat.tuners import Request


def check_target(folder: Path) -> None:
    """Raises `ValueError` if a folder cannot be filled, or that could destroy other files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"cannot write to {folder}: {error.strerror}") from None
    if (folder / KERNELS).exists() or (folder / FILE).exists():
        try:
            files.read_json(folder / FILE, Index, "from `flagreg warm`")
        except ValueError as error:
            raise ValueError(f"{folder} has files of another kind: {FILE}: {error}") from None


class Warming(Rehearsal):
    def __init__(self, settings: Settings, lines: Sequence[Line], workers: int) -> None:
        super().__init__(settings)
        self._lines, self._workers = lines, workers

    def tune(self) -> list[Choice]:
        """Finds the tuned launches, compiles their configurations, and times those one by one."""
        launches: dict[Request, tuple[Line, int]] = {}
        with Pool(self._workers) as pool:
            calls = [(line, ()) for line in self._lines]
            what = f"compiling the kernels of {count(len(calls), 'call')}"
            for (line, _), seen in self.each(pool, tasks.run_call, calls, what):
                launches |= {request: (line, total) for request, total in seen.requests.items()}
            ordered = sorted(launches.items(), key=lambda launch: launch[0])
            shares = [
                (line, request, range(first, total, len(pool)))
                for request, (line, total) in ordered
                for first in range(min(total, len(pool)))
            ]
            what = f"compiling the configurations of {count(len(ordered), 'tuned call')}"
            list(self.each(pool, tasks.time_configs, shares, what))
            wholes = [(line, request, range(total)) for request, (line, total) in ordered]
            timed = self.in_turn(pool, tasks.time_configs, wholes, "timing them")
        best = ((item[1], min(times, key=lambda t: t[0])) for item, times in timed if times)
        return [Choice(**r._asdict(), config=c) for r, (t, c) in best if math.isfinite(t)]

    def fill(self, folder: Path, choices: Sequence[Choice]) -> Index:
        """Makes the calls in new processes, and keeps just what those load."""
        with Pool(min(self._workers, 4)) as pool:
            stack = next(
                pool.map(lambda worker, _: worker.call(tasks.describe, self.settings), [None])
            )[1]
            calls, keys = [(line, choices) for line in self._lines], set[str]()
            for _, seen in self.each(pool, tasks.run_call, calls, "collecting the kernels"):
                keys |= seen.keys
            how = tasks.keep_extensions, self.settings, folder
            try:
                list(pool.map(lambda worker, _: worker.call(*how), [None]))
            except OSError as error:
                say(f"the compiled route is left out: {one_line(str(error), 300)}")
        entries = {key: self._keep(key, folder) for key in sorted(keys)}
        index = Index(stack=stack, choices=tuple(choices), entries=entries)
        files.replace(folder / FILE, index.model_dump_json(indent=1).encode())
        for old in (folder / KERNELS).glob("*"):
            if old.name not in entries:
                shutil.rmtree(old, ignore_errors=True)
        return index

    def _keep(self, key: str, folder: Path) -> dict[str, str]:
        assert self.settings.scratch is not None
        (target := folder / KERNELS / key).mkdir(parents=True, exist_ok=True)
        found = list(triton_cache.needed_files(self.settings.scratch / key))
        for path in found:
            files.replace(target / path.name, path.read_bytes())
        return {path.name: files.digest(path) for path in found}
