"""Tells which kind of list a file or a string is, and reads it."""

import re
from pathlib import Path

from flagreg.manifest.source import refusal
from flagreg.review.lists import conf, variables, yaml_lists
from flagreg.review.lists.listing import Listing
from flagreg.text import printable

MAX_CHARACTERS = 2**20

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
    return variables.read(path, text)


def from_string(text: str) -> Listing:
    """Reads a comma-separated list, which may be the assignment of an environment variable."""
    variable = variables.ASSIGNMENT.match(text)
    source = variable[1] if variable else "the command line"
    return variables.read(Path(source), printable(text), has_lines=False)
