"""Reads which of FlagGems' functions call which others directly, bypassing the dispatcher."""

import ast
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flagreg.runtime import gems


class CallGraph:
    """References between functions and classes, as their modules' globals stand now."""

    def __init__(self) -> None:
        self._modules = {module.__name__: module for module in gems.loaded_modules()}
        self._definitions: dict[str, dict[str, ast.AST]] = {}
        self._references: dict[Any, list[Any]] = {}

    def reachable(self, start: Any) -> list[Any]:
        """All that `start` refers to, at any depth."""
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
        if module.__name__ not in self._definitions:
            tree = ast.parse(Path(str(module.__file__)).read_bytes())
            named = (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.ClassDef))
            self._definitions[module.__name__] = {n.name: n for n in reversed(list(named))}
        definition = self._definitions[module.__name__].get(caller.__name__)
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
