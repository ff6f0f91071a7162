"""What each of the program's processes runs, just before it activates the manifest."""

import os
import pkgutil
import resource
import time
from functools import cache
from pathlib import Path

from flagreg.launch import exits
from flagreg.launch.settings import FOLDER_VARIABLE
from flagreg.runtime.installation import Installation
from flagreg.runtime.router import Router
from flagreg.verify.program import orders as ordering
from flagreg.verify.program.interposer import Interposer
from flagreg.verify.program.logbook import Logbook
from flagreg.verify.program.orders import Orders


def install() -> None:
    folder = Path(os.environ[FOLDER_VARIABLE])
    orders = Orders.model_validate_json((folder / ordering.FILE).read_bytes())
    logbook = Logbook(folder)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a GPU process takes minutes to dump

    @cache
    def interposer(installation: Installation) -> Interposer:
        kind: type[Interposer] = pkgutil.resolve_name(str(orders.interposer))
        return kind(installation, orders, logbook)

    def interpose(installation: Installation, router: Router) -> Router:
        logbook.began = logbook.began or time.monotonic()
        return interposer(installation).wrap(router) if orders.interposer else router

    Installation.interposer = interpose
    os.register_at_fork(after_in_child=logbook.start)
    # A process that exits, or is told to, has not been killed by the kernel that it is in.
    exits.before_leaving(logbook.close)
