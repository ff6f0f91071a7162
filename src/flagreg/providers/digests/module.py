"""Splits a module into the statements that give each of its names a value."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from flagreg.providers.digests import syntax
from flagreg.providers.digests.syntax import Chain, Import

EFFECTS = "<effects>"
"""The name of the statements that bind nothing. They may matter to anything in the module."""
STAR = "*"

_Guards = tuple[str | ast.AST, ...]


@dataclass(frozen=True, eq=False)
class Statement:
    """A statement at the top of a module, or one name of an import."""

    code: ast.AST | Import
    guards: _Guards = ()
    """The headers and branches of each `if`, `try` and `with` around it."""

    @cached_property
    def text(self) -> str:
        code = repr(tuple(self.code)) if isinstance(self.code, Import) else self.code
        return syntax.canonical([*self.guards, code])

    @property
    def nodes(self) -> list[ast.AST]:
        return [node for node in (*self.guards, self.code) if isinstance(node, ast.AST)]

    @cached_property
    def uses(self) -> set[Chain | Import]:
        return {use for node in self.nodes for use in syntax.uses(node)}

    @cached_property
    def strings(self) -> list[str]:
        return [text for node in self.nodes for text in syntax.strings(node)]


def statements(source: bytes) -> dict[str, list[Statement]]:
    """For each name, the statements that bind it or may change its value, in order."""
    try:
        found = list(_flattened(ast.parse(source).body, ()))
    except (SyntaxError, ValueError):  # no kernel can import it, but one may try to
        return {EFFECTS: [Statement(ast.Constant(source))]}
    own = {name for node, _ in found for name in _bound(node)}
    names = defaultdict[str, list[Statement]](list)
    for node, guards in found:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name, target in syntax.imported(node):
                names[name].append(Statement(target, guards))
            continue
        statement, bound, changed = Statement(node, guards), _bound(node), _changed(node)
        is_definition = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        is_contained = is_definition or (changed <= own and bool(bound or changed))
        for name in bound | (changed & own) | (set() if is_contained else {EFFECTS}):
            names[name].append(statement)
    return dict(names)


def _flattened(body: Sequence[ast.stmt], guards: _Guards) -> Iterator[tuple[ast.stmt, _Guards]]:
    """Every branch counts, whichever of them this machine takes."""
    for node in body:
        if isinstance(node, ast.If):
            if ast.unparse(node.test) != "__name__ == '__main__'":
                yield from _flattened(node.body, (*guards, "if", node.test))
            yield from _flattened(node.orelse, (*guards, "else", node.test))
        elif isinstance(node, ast.Try):
            # Whether the later parts run depends on all of the first.
            tried = (*guards, "try", *(each for each in node.body if not syntax.is_inert(each)))
            yield from _flattened(node.body, tried)
            for handler in node.handlers:
                yield from _flattened(handler.body, (*tried, "except", handler.type or ""))
            yield from _flattened(node.orelse, (*tried, "else"))
            yield from _flattened(node.finalbody, (*tried, "finally"))
        elif isinstance(node, ast.With):
            yield ast.With(node.items, []), guards
            yield from _flattened(node.body, (*guards, "with", *node.items))
        elif not syntax.is_inert(node):
            yield node, guards


def _bound(node: ast.AST) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Load) else {node.id}
    if isinstance(node, ast.Import | ast.ImportFrom | ast.comprehension):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in _bound(child)}


def _changed(node: ast.stmt) -> set[str]:
    """The names whose values a statement may alter, as `x.y = 1` and `@x.register` do."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {*_globals(node), *map(_root, (*node.decorator_list, *getattr(node, "bases", ())))}
    changed = set()
    for inner in ast.walk(node):
        if isinstance(inner, ast.Attribute | ast.Subscript) and not isinstance(inner.ctx, ast.Load):
            changed.add(_root(inner))
        elif isinstance(inner, ast.Expr):
            # A method changes its object. A function may change anything.
            is_method = isinstance(getattr(inner.value, "func", None), ast.Attribute)
            changed.add(_root(inner.value) if is_method else "")
    return changed


def _globals(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Global):
        yield from node.names
    for field in ("body", "orelse", "handlers", "finalbody", "cases"):
        for inner in getattr(node, field, ()):
            yield from _globals(inner)


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""
