"""`Activation`, and which of several is in effect. torch is imported only if the device exists."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flagreg.device.accelerator import Accelerator
from flagreg.errors import ActivationError, FlagregWarning, UnreviewedError, cause_of
from flagreg.manifest.models import Manifest
from flagreg.review.results import usage
from flagreg.text import inert, one_line

if TYPE_CHECKING:
    import torch

    from flagreg.dispatch.accounting import Totals
    from flagreg.dispatch.installation import Installation
    from flagreg.dispatch.uncompiled import Uncompiled
    from flagreg.review.usage.summary import Summary

    Installed = Installation | Uncompiled

_lock = threading.RLock()
_open: list["Activation"] = []
"""Only the last is in effect. When it closes, the one before it resumes."""
_installed: "Installed | None" = None


class Activation:
    """The result of `flagreg.activate`. It lasts until `close`, or the end of its `with` block."""

    def __init__(self, name: str, installation: "Installed | None", reason: str | None) -> None:
        self._name, self._installation, self._reason = name, installation, reason
        self._start = self._read()
        self._end: Totals | None = None

    @property
    def active(self) -> bool:
        """Whether activation succeeded, and has not been closed."""
        return self._reason is None

    @property
    def reason(self) -> str | None:
        """Why it is not active."""
        return self._reason

    @property
    def device(self) -> "torch.device":
        """Where to put tensors: the manifest's device, or the CPU if activation did not succeed."""
        import torch

        return torch.device(
            self._installation.accelerator.device.name if self._installation else "cpu"
        )

    @property
    def patches(self) -> dict[str, tuple[str, ...]]:
        """What each patch changed, by its id or name."""
        return dict(self._installation.patches) if self._installation else {}

    def stats(self) -> dict[str, dict[str, int]]:
        """Calls to each op: `kernel`, `diverted`, and `fallback` and `vendored` if there were any.

        Without `record=True`, only fallbacks are counted.
        """
        return self._installation.usage.stats(self._counts()) if self._installation else {}

    def usage(self) -> dict[str, Any]:
        """Each computing call, by op, reason and line, and whether it left the device.

        Raises:
            ValueError: the manifest was activated without `record=True`.
        """
        if self._installation is None:
            return usage.merge([])
        if not self._installation.usage.record:
            raise ValueError("calls are counted only with record=True")
        from flagreg.dispatch import accounting

        return accounting.as_data(self._counts())

    def report(self) -> str:
        """Which ops ran where, and why, as text."""
        if self._installation is None:
            return inert(f"{one_line(self._name)} is inactive: {self._reason}")
        return inert(str(self._summary()))

    def _summary(self) -> "Summary":
        assert self._installation is not None
        return self._installation.usage.summary(self._installation.table, self._counts())

    def audit(self) -> list[str]:
        """Each way in which the dispatcher differs from the plan now. Empty when they agree."""
        with _lock:
            if not self.active or self._installation is None:
                return [f"the activation is not active: {self._reason}"]
            if self._installation is not _installed:
                return ["a later activation is in effect"]
            return self._installation.audit()

    def close(self) -> None:
        """Undoes every registration, and every patch that can be undone.

        Raises:
            BadValueError: a kernel was given a bad value, and nothing has waited for it since.
        """
        with _lock:
            if self not in _open:
                return
            _open.remove(self)
            self._reason, self._end = "closed", self._read()
            _switch(_open[-1]._installation if _open else None)
        if self._installation:
            self._installation.raise_bad_value()

    def _read(self) -> "Totals":
        return self._installation.usage.calls.read() if self._installation else Counter()

    def _counts(self) -> "Totals":
        return (self._read() if self._end is None else self._end) - self._start

    def _restart_counts(self) -> None:
        self._start = self._read()

    def __enter__(self) -> "Activation":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "active" if self.active else f"inactive: {self._reason}"
        return f"<Activation of {self._name}, {state}>"


def _switch(wanted: "Installed | None") -> None:
    global _installed
    if wanted is _installed:
        return
    if _installed is not None:
        current, _installed = _installed, None
        current.remove()
    if wanted is not None:
        wanted.install()
        _installed = wanted


def _installation(
    manifest: Manifest, accelerator: Accelerator, if_present: Callable[[], None], *, record: bool
) -> "Installed":
    if accelerator.no_compiler:
        from flagreg.dispatch.uncompiled import Uncompiled

        return Uncompiled(manifest, accelerator, record=record)
    if_present()
    from flagreg.dispatch.installation import Installation

    return Installation(manifest, accelerator, record=record)


def _start(
    manifest: Manifest, accelerator: Accelerator, if_present: Callable[[], None], *, record: bool
) -> Activation:
    if absent := accelerator.start():
        return Activation(manifest.name, None, absent)
    installation, before = (
        _installation(manifest, accelerator, if_present, record=record),
        _installed,
    )
    if before is not None and before.same_as(installation):
        installation = before
    try:
        _switch(installation)
        if installation is not before:
            for message in filter(None, (installation.warning, installation.unreviewed_notice())):
                warnings.warn(inert(message), FlagregWarning, stacklevel=4)
    except BaseException:
        _switch(before)
        raise
    _open.append(Activation(manifest.name, installation, None))
    return _open[-1]


def start(
    manifest: Manifest,
    accelerator: Accelerator,
    if_present: Callable[[], None],
    *,
    record: bool,
    strict: bool,
) -> Activation:
    """Applies a manifest. `if_present` runs first, once the device has been found."""
    with _lock:
        try:
            activation = _start(manifest, accelerator, if_present, record=record)
        except Exception as error:
            reason = one_line(cause_of(error))
            message = inert(f"cannot activate {manifest.name}: {reason}")
            if strict or isinstance(error, UnreviewedError):
                raise ActivationError(message) from error
            warnings.warn(message, FlagregWarning, stacklevel=3)
            return Activation(manifest.name, None, reason)
    if strict and not activation.active:
        raise ActivationError(f"cannot activate {manifest.name}: {activation.reason}")
    return activation
