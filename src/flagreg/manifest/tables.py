"""Merges the named tables, such as [kernel.OP.NAME], along a chain of files."""

from collections.abc import Iterator, Sequence
from typing import Any

from flagreg.aten.interfaces import INTERFACES
from flagreg.errors import Problem
from flagreg.manifest.base import Model, is_id
from flagreg.manifest.kernels import BUILT_IN, Kernel
from flagreg.manifest.models import Declaration
from flagreg.manifest.source import Source
from flagreg.manifest.validation import validate_section
from flagreg.text import choose_from

_Path = tuple[str, ...]


def kernels(
    sources: Sequence[Source], problems: list[Problem], *, whole: bool
) -> list[Declaration[Any]]:
    declared = []
    for source in sources:
        for op in _children(source, ("kernel",), "[kernel.attention.NAME]", problems):
            if op[-1] not in INTERFACES:
                message = f"no kernel can implement `{op[-1]}`"
                problems.append(source.problem(op, message, choose_from(op[-1], list(INTERFACES))))
                continue
            for path in _children(source, op, f"[kernel.{op[-1]}.NAME]", problems):
                if path[-1] == BUILT_IN:
                    message = f"`{BUILT_IN}` is the name of PyTorch's own backend"
                    problems.append(source.problem(path, message, "choose another name"))
                else:
                    declared.append((path, source))
    return list(_merge(declared, Kernel, problems, whole=whole))


def named(
    sources: Sequence[Source], problems: list[Problem], key: str, model: type[Model], *, whole: bool
) -> list[Declaration[Any]]:
    declared = [
        (path, source)
        for source in sources
        for path in _children(source, (key,), f"[{key}.NAME]", problems)
    ]
    return list(_merge(declared, model, problems, whole=whole))


def _children(source: Source, path: _Path, form: str, problems: list[Problem]) -> Iterator[_Path]:
    """Yields the named tables inside a table, and reports anything else in it."""
    table = source.get(path, {})
    if not isinstance(table, dict):
        problems.append(source.problem(path, f"`{path[-1]}` must hold tables", f"write {form}"))
        return
    for name, value in table.items():
        if not isinstance(value, dict):
            message, suggestion = f"`{name}` must be one named table", f"write {form}"
        elif not is_id(name):
            message, suggestion = f"`{name}` is not a valid name", 'write it like "split-k"'
        else:
            yield (*path, name)
            continue
        problems.append(source.problem((*path, name), message, suggestion))


def _merge(
    declared: list[tuple[_Path, Source]],
    model: type[Model],
    problems: list[Problem],
    *,
    whole: bool,
) -> Iterator[Declaration[Any]]:
    chains: dict[_Path, list[Source]] = {}
    for path, source in declared:
        chains.setdefault(path, []).append(source)
    for path, chain in chains.items():
        merged: Any = {}
        spec, broken = None, False
        for source in chain:
            own = source.get(path)
            # A route's reason speaks for its shapes, so one is replaced whole.
            merged = _overlaid(merged, own) | {key: own[key] for key in own.keys() & {"route"}}
            final = whole and source is chain[-1] and not broken
            spec, found = validate_section(source, path, model, merged, final=final)
            problems += found
            broken = broken or bool(found)
        if spec is not None:
            yield Declaration(spec, path, tuple(chain))


def _overlaid(base: Any, own: Any) -> Any:
    """Merges tables key by key, so that an overlay can change one bound and keep the rest."""
    bounds = {"min", "max", "multiple-of"}
    if isinstance(base, dict) and type(own) is int and bounds.issuperset(base):
        own = {"min": own, "max": own}
    elif type(base) is int and isinstance(own, dict) and bounds.issuperset(own):
        base = {"min": base, "max": base}
    if not (isinstance(base, dict) and isinstance(own, dict)):
        return own
    return base | {key: _overlaid(base.get(key), value) for key, value in own.items()}
