"""Tells which kind of list a file or a string is, and reads it."""

import re
from pathlib import Path

from flagreg.manifest.source import refusal
from flagreg.review.lists import conf, yaml_lists
from flagreg.review.lists.comments import Commented
from flagreg.review.lists.listing import Item, Listing
from flagreg.text import one_line, printable

MAX_CHARACTERS = 2**20

_VARIABLE = re.compile(r"^(?:export +)?([A-Z][A-Z0-9_]*)=", re.MULTILINE)
_CONF = re.compile(r"^[ \t]*(?:include[ \t]+[^\s:]|[a-z_][\w.]*[ \t]*=)", re.MULTILINE)
_YAML = re.compile(r"^[ \t]*(?:- |[{]|[\w\"'-]+:(?:\s|$))", re.MULTILINE)


def read(path: Path, text: str) -> Listing:
    """Reads a list of any kind. Its includes are relative to `path`. Raises `ManifestError`."""
    if len(text) > MAX_CHARACTERS:
        raise refusal(path, "this is too large for a list of ops", "give the list alone")
    if not text.strip():
        raise refusal(path, "the file is empty", "check that the list was saved")
    text, suffix = printable(text), path.suffix.lower()
    if suffix == ".toml":
        raise refusal(path, "this is TOML, and not a list", "to build on a manifest, use `extends`")
    if suffix in (".yaml", ".yml", ".json") or (suffix != ".conf" and _YAML.search(text)):
        return yaml_lists.read(path, text)
    if suffix == ".conf" or _CONF.search(text):
        return conf.read(path, text)
    return _names(path, text)


def from_string(text: str) -> Listing:
    """Reads a comma-separated list, which may be the assignment of an environment variable."""
    variable = _VARIABLE.match(text)
    source = variable[1] if variable else "the command line"
    listing = _names(Path(source), printable(text))
    listing.excluded = [Item(item.name, source, reason=item.reason) for item in listing.excluded]
    return listing


def _names(path: Path, text: str) -> Listing:
    items, comments = [], {}
    for number, line in enumerate(text.split("\n"), 1):
        code, mark, comment = line.partition("#")
        if mark:
            comments[number] = comment
        if variable := _VARIABLE.match(code := code.strip()):
            if "WHITELIST" in variable[1] or "OOT" in variable[1]:
                message = f"{variable[1]} is not a list of aten ops to exclude"
                suggestion = "give a FLAGOS_BLACKLIST, or put a whitelist under `include:` in YAML"
                raise refusal(path, message, suggestion, text, number)
            code = code[variable.end() :]
        for name in filter(None, (part.strip(" \t\"'[]\\") for part in code.split(","))):
            if not re.fullmatch(r"[\w.:]+", name):
                message = f"`{one_line(name, 60)}` is not an op's name"
                raise refusal(path, message, "separate names with commas", text, number)
            items.append(Item(name, path.name, number))
    items, others = Commented(text, comments).attach(items)
    return Listing(path.name, excluded=items, comments=others)
