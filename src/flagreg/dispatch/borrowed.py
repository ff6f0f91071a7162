"""Kernels that the host has registered as its own, and that are the provider's.

A manifest's entries are about those kernels, whoever registered them. So the op is routed as if the
host had none, and its previous kernel is what PyTorch would have done then.
"""

import os
import sys
from collections.abc import Collection
from functools import partial
from pathlib import Path

from flagreg.aten.names import to_key
from flagreg.compat import ops, python_kernels
from flagreg.compat.composites import composite_key
from flagreg.compat.numbers import with_numbers
from flagreg.compat.ops import Op, Step
from flagreg.dispatch.accounting import Calls
from flagreg.dispatch.cpu import run_on_cpu
from flagreg.providers import Provider
from flagreg.review.lists import conf


def find(provider: Provider, keys: Collection[str], backend: str) -> frozenset[str]:
    """Those of the provider's keys for which the host's kernel is the provider's."""
    if backend != "PrivateUse1":  # PyTorch's own backends borrow nothing
        return frozenset()
    hosts = [op for op in ops.registered_at(backend) if op.key in keys and not op.is_view]
    found = python_kernels.reaching(hosts, backend, provider.package, f"{provider.root}{os.sep}")
    return frozenset(found | _torch_fl_routes().intersection(op.key for op in hosts))


def _torch_fl_routes() -> set[str]:
    """Torch-FL's kernels are C++, and a file says which of them call FlagGems."""
    chosen = getattr(sys.modules.get("torch_fl"), "backend_config_path", None)
    path = chosen() if chosen else os.environ.get("FLAGOS_BACKEND_CONFIG")
    if not (path and Path(path).is_file()):
        return set()
    return set(map(to_key, conf.on_flaggems(Path(path), os.environ)))


def previous(op: Op, calls: Calls) -> Step:
    """The op's composite kernel, or else the CPU's."""
    if key := composite_key(op):
        return lambda _, args, kwargs: with_numbers(partial(op.run_kernel, key, *args, **kwargs))
    return calls.counted(op, "host", "cpu", lambda _, args, kwargs: run_on_cpu(op, args, kwargs))
