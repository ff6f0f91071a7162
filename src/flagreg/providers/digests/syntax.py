"""Reads one statement: its form without comments or layout, and the names that it uses."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

Chain = tuple[str, ...]
"""A name and the attributes after it, as in `runtime.device.name`."""

_LAYOUT = frozenset({"ctx", "kind", "type_comment"})


class Import(NamedTuple):
    """What an import binds a name to."""

    level: int
    module: str
    chain: Chain = ()


def canonical(node: object) -> str:
    """Spells a syntax tree alike on every Python, without its docstrings.

    `ast.dump` and `ast.unparse` both change between versions.
    """
    if isinstance(node, list):
        return f"[{','.join(canonical(item) for item in node if not is_inert(item))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return _formatted(node)
    if not isinstance(node, ast.AST):
        return ascii(node)
    # Each new Python adds fields, which are empty in code that does not use them.
    fields = sorted((k, v) for k, v in ast.iter_fields(node) if k not in _LAYOUT)
    given = (f"{name}={canonical(value)}" for name, value in fields if value not in (None, []))
    return f"{type(node).__name__}({','.join(given)})"


def is_inert(node: object) -> bool:
    """Whether a statement does nothing: a docstring, `...` or `pass`."""
    is_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_constant or isinstance(node, ast.Pass)


def _formatted(node: ast.JoinedStr) -> str:
    # Python 3.12 splits an f-string's text in other places, and adds empty parts.
    text, fields = "", []
    for part in node.values:
        if isinstance(part, ast.Constant):
            text += str(part.value)
        else:
            fields.append(f"{len(text)}:{canonical(part)}")
    return "+".join([ascii(text), *fields])


def imported(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Import]]:
    """Each name that an import binds. It is `*` for all of a module's."""
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            yield alias.asname or alias.name, Import(node.level, node.module or "", (alias.name,))
        else:
            package = alias.name.partition(".")[0]
            yield alias.asname or package, Import(0, alias.name if alias.asname else package)


def chain_of(node: ast.AST) -> Chain:
    """The chain that an expression spells. It is empty for any other expression."""
    if isinstance(node, ast.Attribute):
        return (*owner, node.attr) if (owner := chain_of(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


def uses(node: ast.AST, local: Mapping[str, list[Import]] = {}) -> Iterator[Chain | Import]:
    """The module's names that some code uses, and what it imports inside functions."""
    if chain := chain_of(node):
        if chain[0] not in local:
            yield chain
        for target in local.get(chain[0], ()):
            yield target._replace(chain=target.chain + chain[1:])
        return
    body: list[ast.AST] = []
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        body += node.body if isinstance(node.body, list) else [node.body]
        inner = {**local, **_locals(node.args, body)}
        for statement in body:
            yield from uses(statement, inner)
    elif isinstance(node, ast.ClassDef):
        imports = (n for n in _same_scope(node.body) if isinstance(n, ast.Import | ast.ImportFrom))
        yield from (target for each in imports for _, target in imported(each))
    for child in ast.iter_child_nodes(node):
        if child not in body:
            yield from uses(child, local)


def _locals(arguments: ast.arguments, body: list[ast.AST]) -> dict[str, list[Import]]:
    """A function's own names, each with the imports that bind it."""
    parameters = (n.arg for n in ast.iter_child_nodes(arguments) if isinstance(n, ast.arg))
    names: dict[str, list[Import]] = {name: [] for name in parameters}
    shared: set[str] = set()
    for node in _same_scope(body):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.setdefault(node.id, [])
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for name, target in imported(node):
                names.setdefault(name, []).append(target)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            shared.update(node.names)
    return {name: targets for name, targets in names.items() if targets or name not in shared}


def _same_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    scopes = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.comprehension
    pending = list(nodes)
    while pending:
        if not isinstance(node := pending.pop(), scopes):
            yield node
            pending += ast.iter_child_nodes(node)


def strings(node: ast.AST) -> Iterator[str]:
    """The string literals in some code, but for docstrings. An f-string has `*` for each field."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(str(p.value) if isinstance(p, ast.Constant) else "*" for p in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not is_inert(node):
        for child in ast.iter_child_nodes(node):
            yield from strings(child)
