"""The op inventory: aten's overloads, and the provider's table for each vendor."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any

from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, ConfigDict, Field, field_validator

from flagreg import files
from flagreg.aten import forms, names
from flagreg.aten.schema import Arguments, from_rows
from flagreg.errors import ManifestError, Problem
from flagreg.manifest import checkout
from flagreg.manifest.models import GENERIC_VENDOR, NO_PROVIDER, VENDORS
from flagreg.rules import installed, migration
from flagreg.text import closest, one_line

FORMAT = 1
BUNDLED = Path(__file__).parents[1] / "ops" / "inventory.json"
"""It must not move: `diff --base` reads it at the same path in an earlier commit."""
_PACKAGE = "flag_gems"


class Row(BaseModel):
    """One row of the provider's table."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kernel: str
    """The function, as `module:name`."""
    vendor: bool = False
    """Whether the function is the vendor's own, rather than generic."""
    unused: str | None = None
    """Why the provider itself would not register the row."""
    extra_keys: tuple[str, ...] = ()
    """Dispatch keys that the row wants as well as the device's."""
    calls: tuple[str, ...] = ()
    """The functions of other rows that this one calls directly, bypassing the dispatcher."""
    digest: str | None = None
    """Of the function's source, and of the provider's code that it reaches."""

    @property
    def function(self) -> str:
        return self.kernel.rpartition(":")[2]


Rows = dict[str, Row]
_StoredArgument = Annotated[tuple[str, ...], Field(min_length=2)]


class Inventory(BaseModel):
    """What was installed when `flagreg inventory` ran."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = FORMAT
    versions: dict[str, str]
    source: str | None = None
    """The fingerprint of the provider's files."""
    aten: dict[str, str]
    """Each key's schema, without its name."""
    arguments: dict[str, tuple[_StoredArgument, ...]] = {}
    """Each key's arguments, as torch parsed them."""
    composites: dict[str, tuple[str, ...] | None] = {}
    """The keys that each composite op calls, or None where they could not be derived."""
    decompositions: dict[str, str] = {}
    """The function that torch's decomposition table has for each key."""
    core: tuple[str, ...] = ()
    """The keys that torch tags as Core ATen."""
    tables: dict[str, Rows] = Field(min_length=1)
    """The provider's rows by key, for each `vendor/arch`."""

    @field_validator("aten")
    @classmethod
    def _schemas(cls, aten: dict[str, str]) -> dict[str, str]:
        for key, schema in aten.items():
            if not schema.startswith("(") or ") -> " not in schema:
                raise ValueError(f"{key} has no schema")
        return aten

    @cached_property
    def _families(self) -> dict[str, list[str]]:
        families: dict[str, list[str]] = {}
        for key in self.aten:
            families.setdefault(names.family(key), []).append(key)
        return families

    @cached_property
    def _bare_names(self) -> frozenset[str]:
        return frozenset(key.partition(".")[0] for key in self.aten)

    @property
    def composite_calls(self) -> dict[str, tuple[str, ...] | None]:
        """`composites`, or the bundled inventory's for a file that was written without them."""
        return self.composites or _bundled(BUNDLED).composites

    def can_decompose(self, key: str) -> bool:
        """Whether torch can run an overload as other ops."""
        return key in (self.decompositions or _bundled(BUNDLED).decompositions) or (
            key in self.composite_calls
        )

    def siblings(self, key: str) -> list[str]:
        """The functional overloads from which a key's result follows, the nearest first."""
        return forms.siblings(key, self.resolve(names.family(key)), self.arguments_of)

    def resolve(self, name: str) -> list[str]:
        """The keys that a name in a manifest stands for. Empty if it is no aten name."""
        if "." in name:
            return [name] if name in self.aten else []
        known = name in self._bare_names or name in self._families
        return self._families[names.family(name)] if known else []

    def arguments_of(self, key: str) -> Arguments:
        if key in self.arguments:
            return from_rows(*self.arguments[key])
        return migration.arguments(self.aten[key])

    def is_out_form(self, key: str) -> bool:
        return any(argument.is_out for argument in self.arguments_of(key))

    def table(self, backend: str) -> Rows:
        """A vendor's rows. For a vendor that is not in the inventory, the generic ones."""
        if backend in self.tables or backend == NO_PROVIDER:
            return self.tables.get(backend, {})
        if backend.partition("/")[0] not in VENDORS and GENERIC_VENDOR in self.tables:
            return self.tables[GENERIC_VENDOR]
        rows = next(iter(self.tables.values()))
        return {key: Row(kernel=f"flag_gems:{row.function}") for key, row in rows.items()}

    def implemented_by(self, function: str, backend: str) -> list[str]:
        """The keys whose FlagGems function has this name."""
        rows = self.table(backend).items()
        return [key for key, row in rows if row.function == function and key in self.aten]

    def names_for(self, keys: Collection[str], backend: str) -> dict[str, str]:
        """How a manifest best names each key: by its family, if all its kernels are meant."""
        table, meant = self.table(backend), set(keys)

        def name(key: str) -> str:
            rows = [other for other in self.resolve(names.family(key)) if other in table]
            return names.family(key) if len(rows) > 1 and meant.issuperset(rows) else key

        return {key: name(key) for key in keys}

    def diagnose(self, name: str, backend: str) -> tuple[str, str]:
        """Says what is wrong with a name that does not resolve, and suggests a fix."""
        shown = one_line(name, 80)
        if keys := self.implemented_by(name, backend):
            message = f"`{shown}` is a FlagGems function, not an aten op"
            return message, f"write {' or '.join(f'`{key}`' for key in keys)}"
        message = f"unknown op `{shown}`"
        if name != name.strip() or not name.isascii():
            message = f"unknown op {name[:80]!a}"
        if "," in name:
            return message, "give each op its own pair of quotes"
        if "*" in name:
            return message, "there are no wildcards: a bare name covers all of an op's overloads"
        cleaned = re.sub(r"^(\w+\.)*(aten(::|\.)|functional\.)|^(torch|F)\.", "", name.strip())
        base, _, overload = cleaned.partition(".")
        if self.resolve(cleaned):
            return message, f"write `{cleaned}`"
        if base in self._bare_names and overload:
            keys = [key for key in self.resolve(base) if key.startswith(f"{base}.")]
            return message, f"write `{base}` for the family, or one of: {', '.join(keys)}"
        if match := closest(base, self._bare_names):
            return message, f"did you mean `{match}`?"
        return message, "use an aten name; `flagreg plan` lists those that FlagGems implements"

    def dumps(self) -> str:
        """Writes JSON with one op to a line, so that an upgrade gives a readable diff."""

        def render(value: Any, depth: int) -> str:
            if not isinstance(value, dict) or depth == 3:
                return json.dumps(value)
            indent = " " * (depth + 1)
            items = [f"{indent}{json.dumps(k)}: {render(v, depth + 1)}" for k, v in value.items()]
            return "{\n" + ",\n".join(items) + "\n" + " " * depth + "}"

        return render({"format": self.format} | self.model_dump(exclude_defaults=True), 0) + "\n"


def load(path: Path | None = None) -> Inventory:
    """Reads a file, or the bundled inventory of a version. Raises `ManifestError`.

    By default it is the bundled one that suits the installed FlagGems.
    """
    path = find(path)
    return _bundled(path) if path.parent == BUNDLED.parent else _read(path)


def find(path: Path | None = None) -> Path:
    """The file that `load` reads."""
    later = _later_releases()
    if path is None:
        root = installed.root(_PACKAGE)
        with suppress(InvalidVersion):
            version = Version(Version((root and version_of(root)) or "").base_version)
            suitable = [name for name in later if Version(name) <= version]
            return _in_use(later[max(suitable, key=Version)] if suitable else BUNDLED)
        return _in_use(BUNDLED)
    if is_version(path):
        name = path.name
        known = {_bundled(BUNDLED).versions[_PACKAGE]: BUNDLED} | later
        if name not in known:
            fix = f"use {' or '.join(known)}, or a file from `flagreg inventory`"
            raise ManifestError([Problem(path, None, "", "no such inventory is bundled", fix)])
        return known[name]
    return path


def _in_use(bundled: Path) -> Path:
    """A bundled inventory, or its copy in the checkout that stands in for the installed files."""
    root = checkout.in_use.get()
    copy = root and root / "src" / "flagreg" / "ops" / bundled.name
    return copy if copy and copy.is_file() else bundled


def is_version(path: Path) -> bool:
    """Whether a user has given a version in place of a file."""
    return re.fullmatch(r"\d+(\.\d+)+", path.name) is not None and not path.exists()


def version_of(root: Path) -> str | None:
    """An installed library's version. A source tree that states none is known by its files."""
    if stated := installed.version(root):
        return stated
    releases = _later_releases().items()
    return next((v for v, p in releases if _bundled(p).source == installed.fingerprint(root)), None)


def _later_releases() -> dict[str, Path]:
    paths = sorted(BUNDLED.parent.glob(f"{_PACKAGE}-*.json"))
    return {path.stem.partition("-")[2]: path for path in paths}


@cache
def _bundled(path: Path) -> Inventory:
    return _read(path)


def _read(path: Path) -> Inventory:
    try:
        return files.read_json(path, Inventory, "an inventory")
    except ValueError as error:
        is_newer = isinstance(error, files.NewerFormat)
        fix = "upgrade flagreg" if is_newer else "write it again with `flagreg inventory`"
        problem = Problem(path, None, "", f"cannot read the inventory: {error}", fix)
        raise ManifestError([problem]) from None
