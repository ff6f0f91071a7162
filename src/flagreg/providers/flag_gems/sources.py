"""What FlagGems' kernels reach by other means than a name in Python.

That is the vendor's overrides and descriptor, tuning and heuristics, data files, and the imports of
generated code.
"""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from flagreg.providers.digests import syntax
from flagreg.providers.digests.graph import Reached, Reference, SourceGraph
from flagreg.providers.digests.module import EFFECTS, Statement
from flagreg.providers.digests.syntax import Chain, Import

_HEURISTICS = "HEURISTICS_CONFIGS"
_GENERATED_IMPORT = re.compile(r"from\s+(flag_gems[\w.]*)\s+import\b(.*)")
_GENERATED_NAME = re.compile(r"(?<!from )\bflag_gems((?:\.\w+)+)")


class FlagGemsSources(SourceGraph):
    def __init__(self, root: Path, backend: str) -> None:
        vendor, _, arch = backend.partition("/")
        self._backends = root / "runtime" / "backend"
        self._vendor = self._backends / f"_{vendor}"
        self._arch = [self._vendor / arch] if arch else []
        # FlagGems puts these on sys.path.
        super().__init__(root, [self._backends, self._vendor, *self._arch])
        # Where it looks for configurations, in order. NVIDIA's are the default.
        self._levels = [*self._arch, self._vendor, self._backends / "_nvidia"]
        self._yaml: Callable[[Path], Any] = cache(_read_yaml)
        self._indirect: Callable[[Path, Statement], list[Reached]] = cache(
            lambda module, statement: list(self._through_strings(module, statement))
        )

    def digest(self, starts: Iterable[Reference]) -> str:
        # The descriptor says whether the device has float64, and which libdevice it uses.
        setup = [Reference(folder, (EFFECTS,)) for folder in self._arch]
        return super().digest([*starts, Reference(self._vendor, ("vendor_info",)), *setup])

    def imports(self, module: Path, target: Import) -> Iterator[Reached]:
        """Adds the vendor's versions, which FlagGems' exports and `rebind-sub-ops` substitute."""
        for found in super().imports(module, target):
            yield found
            if isinstance(found, Reference) and self._is_generic(found.module):
                yield from self._overrides(found.chain)

    def _is_generic(self, module: Path) -> bool:
        return self.label(module).partition("/")[0] in (".", "ops", "fused")

    def _overrides(self, chain: Chain) -> Iterator[Reference]:
        packages = [self._vendor / "ops", self._vendor / "fused", *(a / "ops" for a in self._arch)]
        return (Reference(p, chain) for p in packages if chain and self.defines(p, chain[0]))

    def uses(self, module: Path, statement: Statement, rest: Chain = ()) -> Iterator[Reached]:
        yield from super().uses(module, statement, rest)
        # The loaders name every op's configurations, and each op should get only its own.
        if module.parent not in (self._backends.parent, self._backends):
            yield from self._indirect(module, statement)

    def _through_strings(self, module: Path, statement: Statement) -> Iterator[Reached]:
        for name in self._asked_for("get_tuned_config", module, statement):
            yield from self._tuning(name)
        for name in self._asked_for("get_heuristic_config", module, statement):
            yield from self._heuristics(name)
        for text in statement.strings:
            yield from self._generated(module, text, statement)
            if re.fullmatch(r"[\w*./-]+\.ya?ml", text):
                yield from self._data_files(text.rpartition("/")[2])

    def _asked_for(self, function: str, module: Path, statement: Statement) -> Iterator[str]:
        """The names that a statement, or the code that it generates, passes to a function."""
        if function not in statement.text:
            return
        is_computed = any(function in text for text in statement.strings)
        for node in (inner for outer in statement.nodes for inner in ast.walk(outer)):
            if isinstance(node, ast.Call) and syntax.chain_of(node.func)[-1:] == (function,):
                if node.args and isinstance(node.args[0], ast.Constant):
                    yield str(node.args[0].value)
                else:
                    is_computed = True
        if is_computed:
            yield from _words(s for found in self.statements(module).values() for s in found)

    def _tuning(self, name: str) -> Iterator[str]:
        for folder in self._levels:
            if name in (configs := self._yaml(folder / "tune_configs.yaml") or {}):
                yield f"tuning of {name}: {configs[name]!a}"
                return

    def _heuristics(self, name: str) -> Iterator[Reached]:
        for folder in self._levels:
            module, is_found = folder / "heuristics_config_utils", False
            for statement in self.statements(module).get(_HEURISTICS, ()):
                entries = _entries(statement, name)
                is_found |= any(entry is not statement for entry in entries)
                for entry in entries:
                    yield f"{self.label(module)} for {name}: {entry.text}"
                    yield from super().uses(module, entry)
            if is_found and folder not in self._arch:
                return
            if folder in self._arch:  # FlagGems reads an architecture's from its package
                yield Reference(folder, (_HEURISTICS,))

    def _generated(self, module: Path, text: str, statement: Statement) -> Iterator[Reached]:
        for package, listed in _GENERATED_IMPORT.findall(text):
            # A list in brackets goes on in other strings.
            names = _words([statement]) if "(" in listed else re.findall(r"\w+", listed)
            for name in names:
                yield from self.imports(module, Import(0, package, (name,)))
        if "import" in text or "(" in text:
            for attributes in _GENERATED_NAME.findall(text):
                yield from self.imports(
                    module, Import(0, "flag_gems", (*attributes.split(".")[1:],))
                )

    def _data_files(self, pattern: str) -> Iterator[str]:
        for path in self.root.rglob(re.sub(r"\*+", "*", pattern)):
            if path.is_relative_to(self._vendor) or not path.is_relative_to(self._backends):
                yield f"{self.label(path)}: {self._yaml(path)!a}"


def _entries(statement: Statement, name: str) -> list[Statement]:
    """A dictionary's entries for a name, or the whole statement if it is not that simple."""
    table = statement.code.value if isinstance(statement.code, ast.Assign) else None
    if not isinstance(table, ast.Dict):
        return [statement]
    keys = [key.value for key in table.keys if isinstance(key, ast.Constant)]
    if len(keys) < len(table.keys):
        return [statement]
    pairs = zip(keys, table.values, strict=True)
    return [Statement(value, statement.guards) for key, value in pairs if key == name]


def _words(statements: Iterable[Statement]) -> set[str]:
    return set(re.findall(r"\w+", " ".join(text for s in statements for text in s.strings)))


def _read_yaml(path: Path) -> Any:
    import yaml  # type: ignore[import-untyped]  # FlagGems' own parser, so it sees what we do

    return yaml.safe_load(path.read_bytes()) if path.is_file() else None
