"""Reads which of FlagGems' functions call which others directly, bypassing the dispatcher."""

import ast
import importlib.util
import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any


@cache
def _definitions(file: str) -> dict[str, ast.AST]:
    """The first function or class of each name in a file."""
    nodes = ast.walk(ast.parse(Path(file).read_bytes()))
    named = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return {node.name: node for node in reversed(named)}


class CallGraph:
    """References between functions and classes, as their modules' globals stand now."""

    def __init__(self, modules: Iterable[ModuleType]) -> None:
        self._modules = {module.__name__: module for module in modules}
        self._references: dict[Any, list[Any]] = {}

    def reachable(self, start: Any) -> list[Any]:
        """Every function and class that `start` refers to, at any depth."""
        found: dict[Any, None] = {}
        pending = [start]
        while pending:
            for target in self.references(pending.pop()):
                if target not in found:
                    found[target] = None
                    pending.append(target)
        return list(found)

    def references(self, caller: Any) -> list[Any]:
        if caller not in self._references:
            self._references[caller] = [t for t in self._read(caller) if self._is_node(t)]
        return self._references[caller]

    def _is_node(self, value: Any) -> bool:
        defined = inspect.isfunction(value) or inspect.isclass(value)
        return defined and value.__module__ in self._modules

    def _read(self, caller: Any) -> Iterator[Any]:
        if not self._is_node(caller):
            return
        module = self._modules[caller.__module__]
        definition = _definitions(str(module.__file__)).get(caller.__name__)
        nodes = list(ast.walk(definition)) if definition else []
        local = {n.arg for n in nodes if isinstance(n, ast.arg)}
        local |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}

        def resolve(node: ast.AST) -> Any:
            if isinstance(node, ast.Name) and node.id not in local:
                return vars(module).get(node.id)
            if isinstance(node, ast.Attribute) and inspect.ismodule(owner := resolve(node.value)):
                return vars(owner).get(node.attr)
            return None

        for node in nodes:
            if isinstance(node, ast.ImportFrom):
                name = "." * node.level + (node.module or "")
                try:
                    source = sys.modules[importlib.util.resolve_name(name, module.__package__)]
                except (ImportError, KeyError):
                    continue
                yield from (vars(source).get(alias.name) for alias in node.names)
            else:
                yield resolve(node)
