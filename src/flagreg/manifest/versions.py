"""An entry's `versions`: ranges for distributions, and how a version is compared with one."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any

from packaging.specifiers import InvalidSpecifier, Specifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, ConfigDict, Field, StrictStr, model_validator

from flagreg.manifest.base import Model, invalid
from flagreg.text import closest, one_line

INVENTORIED = ("flag_gems", "torch", "triton")
"""The packages whose versions an inventory records. Any other is looked up where flagreg runs."""

_SPELLINGS = {str(canonicalize_name(name)): name for name in INVENTORIED}


def _specifier(value: str) -> str:
    with suppress(InvalidSpecifier):
        if SpecifierSet(value):
            return value
    suggestion = 'write it like "<5.4" or ">=3.3,<3.7"'
    suggestion += "; only == and != take a part after +" * ("+" in value)
    raise invalid(f"`{value}` is not a version range", suggestion)


VersionRange = Annotated[StrictStr, AfterValidator(_specifier)]


def _normal(name: str) -> str:
    """One spelling for all the names that pip takes to be the same."""
    return _SPELLINGS.get(canonical := canonicalize_name(name), canonical)


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Joins the parts of a name such as ruamel.yaml, which TOML reads as nested tables."""
    for key, value in table.items():
        if value and isinstance(value, dict) and _normal(key) not in INVENTORIED:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


class Versions(Model):
    """The versions that an entry applies to, by the name of any installed distribution."""

    model_config = ConfigDict(
        extra="allow", json_schema_extra={"additionalProperties": {"type": ["string", "object"]}}
    )
    __pydantic_extra__: dict[str, VersionRange]

    flag_gems: VersionRange | None = Field(None, alias="flag_gems")
    torch: VersionRange | None = None
    triton: VersionRange | None = None

    @model_validator(mode="before")
    @classmethod
    def _named_once(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        seen: dict[str, str] = {}
        for name, _ in (pairs := list(_flat(table))):
            if not re.fullmatch(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", name, re.ASCII):
                message = f"`{one_line(name, 60)}` is not the name of a distribution"
                raise invalid(message, "write the name that `pip list` shows")
            if _normal(name) in seen:
                message = f"`{seen[_normal(name)]}` and `{name}` are the same distribution"
                raise invalid(message, 'give it one range, like ">=1.2,<2"')
            seen[_normal(name)] = name
        return dict(pairs)

    def ranges(self) -> dict[str, str]:
        """Each range, under the user's spelling unless the package is in every inventory."""
        return {
            _SPELLINGS.get(canonicalize_name(name), name): wanted
            for name, wanted in self
            if wanted is not None
        }

    def specifiers(self) -> dict[str, SpecifierSet]:
        """The ranges in a form that is equal for all spellings."""
        return {_normal(name): SpecifierSet(wanted) for name, wanted in self.ranges().items()}

    def mismatch(self, installed: Mapping[str, str]) -> str | None:
        """Why the entry does not apply to these versions, or None if it does.

        A version that is missing or cannot be read counts as a match, because applying an
        exclusion is the safe mistake.
        """
        for name, wanted in self.ranges().items():
            version = _parsed(installed.get(name))
            if version and not _contains(SpecifierSet(wanted), version):
                return f"needs {name} {wanted}, and this is {installed[name]}"
        return None

    def doubts(self, installed: Mapping[str, str]) -> dict[str, str]:
        """For each range that could not be tested, why not. Empty if the entry lapses anyway."""
        untested = [name for name in self.ranges() if not _parsed(installed.get(name))]
        if not untested or self.mismatch(installed):
            return {}
        return {name: _doubt(name, installed.get(name)) for name in untested}


def _doubt(name: str, stated: str | None) -> str:
    if stated and stated != "unknown":
        return f"the version of {name}, `{one_line(stated, 60)}`, cannot be read"
    return f"the version of {name} was not found"


def likely_meant(name: str) -> str | None:
    """The inventoried package that a name is a slip for. `torch_gcu` is a name of its own."""
    name = canonicalize_name(name)
    alike = (
        known
        for known in _SPELLINGS
        if name != known and len(name) <= len(known) + (1 if name.startswith(known) else 2)
    )
    match = closest(name, alike)
    return match and _SPELLINGS[match]


def _parsed(text: str | None) -> Version | None:
    try:
        return Version(text or "")
    except InvalidVersion:
        return None


def _contains(wanted: SpecifierSet, version: Version) -> bool:
    """A build or a pre-release counts as its release, except for a bound that names one itself."""

    def holds(bound: Specifier) -> bool:
        named = _parsed(bound.version)
        is_exact = named is not None and str(named) != named.base_version
        return bound.contains(version if is_exact else version.base_version, prereleases=True)

    return all(map(holds, wanted))


def _samples(*ranges: SpecifierSet) -> Iterator[Version]:
    """Each bound, and the versions that follow it."""
    yield Version("0")
    for bound in (bound for wanted in ranges for bound in wanted):
        if version := _parsed(bound.version.removesuffix(".*")):
            yield from (version, Version(version.public), Version(version.base_version))
            yield Version(f"{version.base_version}.0.0.0.1")
            shorter = version.base_version.rpartition(".")[0] or "0"  # where ~= ends
            for text in (version.public, version.base_version, shorter):
                yield Version(re.sub(r"\d+$", lambda number: str(int(number[0]) + 1), text))


def satisfiable(name: str, wanted: str) -> bool:
    """Whether any version lies in a range. An inventory's versions have no local part."""
    samples = _samples(bounds := SpecifierSet(wanted))
    return any(_contains(bounds, v) for v in samples if not (v.local and name in INVENTORIED))


@lru_cache(maxsize=1024)
def is_within(narrow: SpecifierSet, wide: SpecifierSet) -> bool:
    """Whether every version in one range is in another."""
    return all(_contains(wide, v) for v in set(_samples(narrow, wide)) if _contains(narrow, v))
