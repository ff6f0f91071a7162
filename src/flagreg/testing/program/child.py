"""Installs the observer in each of the program's processes, before activation."""

import os
import pkgutil
import resource
import time
from functools import cache
from pathlib import Path

from flagreg.dispatch.installation import Installation
from flagreg.dispatch.observer import Observer
from flagreg.launch import exits
from flagreg.launch.settings import FOLDER_VARIABLE
from flagreg.testing.program.options import FILE, RunOptions
from flagreg.testing.program.records import Recorder


def install() -> None:
    folder = Path(os.environ[FOLDER_VARIABLE])
    options = RunOptions.model_validate_json((folder / FILE).read_bytes())
    recorder = Recorder(folder)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a GPU process takes minutes to dump

    @cache
    def find_observer(installation: Installation) -> Observer | None:
        recorder.began = recorder.began or time.monotonic()
        kind = options.observer and pkgutil.resolve_name(options.observer)
        return kind(installation, options, recorder) if kind else None

    Installation.find_observer = find_observer
    os.register_at_fork(after_in_child=recorder.start)
    # A process that exits, or is told to, has not been killed by the kernel that it is in.
    exits.before_leaving(recorder.close)
