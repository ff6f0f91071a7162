"""Activates in one process under `flagreg run`, and leaves its report for the parent."""

import os
import pkgutil
import sys
import warnings

from flagreg import providers
from flagreg.api import Activation, activate
from flagreg.compat import torch_runtime
from flagreg.compat.changes import Changes
from flagreg.errors import ActivationError, FlagregWarning, ManifestError
from flagreg.launch import exits, reports
from flagreg.launch.settings import Settings
from flagreg.manifest.models import Provider
from flagreg.text import printable

_started = _waiting = False


def start(settings: Settings, *, now: bool) -> bool:
    """Activate, or arrange to. Returns whether it has happened."""
    global _waiting
    if _waiting and not now:  # asking again from inside CUDA's initialisation would deadlock
        return _started
    if settings["wait_for_cuda"] and not now and torch_runtime.may_have_gpu():
        _waiting = True
        # Importing FlagGems initialises CUDA. The program may still mean to fork, or to set
        # CUDA_VISIBLE_DEVICES, so that has to be its own doing.
        torch_runtime.after_cuda_starts(lambda: _activate(settings))
    else:
        _activate(settings)
    return _started


def _activate(settings: Settings) -> None:
    global _started
    if _started:
        return
    _started = True
    if not settings["simulate"]:
        provider = providers.create(Provider(**settings["provider"]))
        provider.use_rank_cache(Changes(), os.environ.get("LOCAL_RANK"))
    reports.write()
    if setup := settings.get("setup"):
        pkgutil.resolve_name(setup)()
    try:
        with warnings.catch_warnings():
            # The parent has shown the manifest's warnings, and a failure is announced below.
            warnings.filterwarnings("ignore", r"cannot activate |.*: warning: ", FlagregWarning)
            if allow_absent := settings.get("allow_absent"):  # a broken stack warns, unlike that
                warnings.filterwarnings("error", "cannot activate ", FlagregWarning)
            activation = activate(
                settings["manifest"],
                simulate=settings["simulate"],
                record=settings["record"],
                strict=settings["strict"] and not allow_absent,
                exclusions=settings["exclusions"],
                defects=settings["defects"],
            )
    except (ActivationError, FlagregWarning, ManifestError) as error:
        reports.write(failure=str(error))
        sys.exit(printable(f"flagreg: {error}"))
    if not activation.active:
        print(f"flagreg: {activation.report()}", file=sys.stderr)
        reports.write(inactive=activation.report())
        return
    reports.write(applied=True)
    if settings["record"]:
        _report_at_exit(activation)


def _report_at_exit(activation: Activation) -> None:
    owner = os.getpid()

    def report() -> None:
        # A forked worker that ran no op, such as a data loader, has nothing to say.
        calls = activation.usage()
        if os.getpid() == owner or calls["calls"] or activation.stats():
            reports.write(applied=True, summary=activation._summary(), usage=calls)

    os.register_at_fork(after_in_child=activation._restart_counts)
    exits.before_leaving(report)
