"""Keeps a manifest in force in a program that calls `enable`, `only_enable` or `use_gems` itself.

Each of them makes a registrar. While a manifest is active, that registers nothing, and only says
which ops the program wants. Its kernels are registered once no manifest is active.
"""

import warnings
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from flagreg.aten.names import to_key
from flagreg.compat import libraries
from flagreg.compat.changes import Changes
from flagreg.errors import ActivationError

_registrars: list[Any] = []
"""Those whose library is still open."""
_listeners: list[Callable[[], None]] = []


def take_over(flag_gems: Any, changes: Changes, on_change: Callable[[], None], why: str) -> None:
    """Withdraws FlagGems' own registrations, and holds back later ones.

    Raises `ActivationError`, with `why`, if that would remove other kernels too.
    """
    if (latest := _latest(flag_gems)) and latest not in _registrars:
        _remember(latest)
    default = flag_gems.aten_lib
    # Only the latest registrar is kept, but an earlier one's kernels stay in the default library.
    earlier = libraries.names(default) - _names(default)
    rows = [row for row in flag_gems._FULL_CONFIG if row[0] in earlier]
    used = {each.lib for each in _registrars} | ({default} if rows else set())
    for library in used:
        own = _names(library) | {row[0] for row in rows if library is default}
        if not libraries.names(library) <= own:
            raise ActivationError(why)
    for library in used:
        libraries.empty(library)

    register = flag_gems.registrar.for_each

    @wraps(register)
    def hold_back(registrar: Any) -> None:
        if registrar.lib is None:
            register(registrar)
            return
        # The program may read these through `all_registered_ops` and `all_registered_keys`.
        registrar.all_keys += [row[0] for row in registrar.config]
        registrar.all_ops += [row[1].__name__ for row in registrar.config]
        _remember(registrar)
        _notify()

    changes.on_undo(partial(_release, register))
    changes.set(flag_gems.registrar, "for_each", hold_back)
    if rows:
        flag_gems.registrar(rows, lib=default)
    _listeners.append(on_change)
    changes.on_undo(_listeners.clear)


def left_out(flag_gems: Any) -> set[str]:
    """The keys that no call has asked for, and those that any call has named as unused."""
    wanted = {name for each in _registrars for name in each.all_keys}
    unused = {
        name
        for each in _registrars
        for name in set(each.exclude_ops) - set(each.get_vendor_unused_op())
    }
    return {
        to_key(name)
        for name, function, *_ in (flag_gems._FULL_CONFIG if _registrars else ())
        if name not in wanted or not unused.isdisjoint((name, function.__name__))
    }


def has_registered(flag_gems: Any) -> bool:
    return bool(_latest(flag_gems) or libraries.names(flag_gems.aten_lib))


def _latest(flag_gems: Any) -> Any:
    registrar = getattr(flag_gems, "current_work_registrar", None)  # `use_gems` deletes the name
    return registrar if registrar and registrar.lib and libraries.is_open(registrar.lib) else None


def _names(library: Any) -> set[str]:
    return {name for each in _registrars if each.lib is library for name in each.all_keys}


def _remember(registrar: Any) -> None:
    if all(each.lib is not registrar.lib for each in _registrars):
        libraries.after_closing(registrar.lib, partial(_forget, registrar.lib))
    _registrars.append(registrar)


def _forget(library: Any) -> None:
    _registrars[:] = [each for each in _registrars if each.lib is not library]
    _notify()


def _notify() -> None:
    for listener in _listeners:
        listener()


def _release(register: Callable[[Any], None]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for registrar in _registrars:
            # Two calls may have asked for one op, which an older torch's library refuses.
            rows, done = registrar.config, libraries.names(registrar.lib)
            lists = registrar.all_ops, registrar.all_keys
            registrar.config = [row for row in rows if row[0] not in done]
            registrar.all_ops, registrar.all_keys = [], []
            register(registrar)
            registrar.config, (registrar.all_ops, registrar.all_keys) = rows, lists
