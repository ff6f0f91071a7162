"""Reads the YAML lists of FlagGems, vllm-plugin-FL, sglang-plugin-FL and FlagScale.

The safe loader only composes the file into nodes, so no object is built and no alias is expanded.
The nodes know their lines, which is how a comment finds its entries.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.tokens import ScalarToken

from flagreg.errors import ManifestError
from flagreg.manifest.source import refusal
from flagreg.review.lists.comments import Commented
from flagreg.review.lists.listing import Item, Listing
from flagreg.text import closest, one_line

MAX_NODES = 200_000
"""How far aliases may expand a file."""

_AT_THE_TOP = ("include", "exclude")
_ANYWHERE = ("unsupported_operators", "flagos_blacklist", "flag_gems_unused")
_OTHER_LAYERS = ("op_backends", "oot_blacklist")
_PLAIN = re.compile(r"tag:yaml\.org,2002:[a-z]+")


def read(path: Path, text: str) -> Listing:
    try:
        return _Reader(path, text).listing()
    except RecursionError:
        raise refusal(path, "this is nested too deeply", "give the list alone") from None


class _Reader:
    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text = path, text
        self._sizes: dict[int, int | None] = {}
        try:
            self._roots: list[Node] = list(YAML(typ="safe", pure=True).compose_all(text))
            self._comments = _comments(text)
        # The library lets the last three out for a bad directive or escape.
        except (YAMLError, AssertionError, OverflowError, ValueError) as error:
            mark = getattr(error, "problem_mark", None)
            line = mark and min(mark.line, text.count("\n")) + 1
            message = f"invalid YAML: {one_line(str(getattr(error, 'problem', error)), 200)}"
            raise refusal(
                path, message, "correct this line, or the one before", text, line
            ) from None
        for root in self._roots:
            self._measure(root)

    def _refuse(self, node: Node, message: str, suggestion: str) -> ManifestError:
        return refusal(self._path, message, suggestion, self._text, _line(node))

    def _measure(self, node: Node) -> int:
        """How many nodes this would be with its aliases expanded."""
        if id(node) not in self._sizes:
            if not _PLAIN.fullmatch(str(node.tag)):
                raise self._refuse(node, f"the tag {node.tag} is not plain data", "delete it")
            self._sizes[id(node)] = None
            self._sizes[id(node)] = 1 + sum(map(self._measure, _children(node)))
        size = self._sizes[id(node)]
        if size is None or size > MAX_NODES:
            message = f"with its aliases expanded, this has more than {MAX_NODES:,} values"
            raise self._refuse(node, message, "write the list out, with no aliases")
        return size

    def listing(self) -> Listing:
        listing = Listing(self._path.name)
        pairs = [(key, value, top) for root in self._roots for key, value, top in _pairs(root)]
        found = [(k, v) for k, v, top in pairs if k.value in _ANYWHERE + _AT_THE_TOP * top]
        for key, value in {id(value): (key, value) for key, value in found}.values():
            self._add(listing, key.value, value, _line(key))
        bare = [] if found else [root for root in self._roots if isinstance(root, SequenceNode)]
        for root in bare:
            self._add(listing, "the file", root, 0)
        if not (found or bare):
            self._expect_no_list([key.value for key, _, _ in pairs])
            listing.notes.append("The file has no `flagos_blacklist`, so it excludes nothing.")

        keys = [key.value for key, _ in found]
        if len(found) > 1:
            places = ", ".join(f"`{key.value}` on line {_line(key)}" for key, _ in found)
            listing.notes.append(
                f"The file has several lists: {places}. A runtime reads only one. The overlay "
                "excludes what any of them would."
            )
        if "unsupported_operators" in keys:
            listing.notes.append(
                "No code in FlagGems 5.0.2 reads `unsupported_operators`. The audit takes its "
                "names as `flag_gems.enable(unused=...)` would."
            )
        if others := [f"`{k.value}`" for k, _, top in pairs if top and k.value in _OTHER_LAYERS]:
            listing.notes.append(
                f"Not imported, as it concerns the plugin's own layers: {', '.join(others)}."
            )
        return listing

    def _expect_no_list(self, keys: list[str]) -> None:
        """Raises unless a file with no list is a plugin's settings, with no misspelt key."""
        known, message = (*_AT_THE_TOP, *_ANYWHERE), "this file has no list of ops"
        for key in keys[:200]:
            if key not in (*known, *_OTHER_LAYERS) and (match := closest(key, known)):
                suggestion = f"is `{key}` meant to be `{match}`? If so, its runtime ignores it too"
                raise refusal(self._path, message, suggestion)
        if {"prefer", *_OTHER_LAYERS}.isdisjoint(keys):
            raise refusal(self._path, message, f"it needs one of these keys: {', '.join(known)}")

    def _add(self, listing: Listing, key: str, value: Node, line: int) -> None:
        if isinstance(value, SequenceNode):
            items = [self._item(node) for node in value.value if not _is_null(node)]
        elif isinstance(value, ScalarNode):
            names = [] if _is_null(value) else value.value.replace(",", " ").split()
            items = [Item(name, listing.source, _line(value)) for name in names if name != "-"]
            if items:
                listing.notes.append(
                    f"`{key}` is a string, where its runtime expects a list. It was split up."
                )
        else:
            raise self._refuse(value, f"`{key}` must be a list", "start each entry with `- `")
        # An alias leads to a list that is written elsewhere, with its comments.
        start = line if _line(value) >= line else _line(value)
        items, comments = Commented(self._text, self._comments).attach(items, start)
        (listing.included if key == "include" else listing.excluded).extend(items)
        listing.comments += comments

    def _item(self, node: Node) -> Item:
        fields = {"name": node}
        if isinstance(node, MappingNode):
            fields = {key.value: value for key, value, top in _pairs(node) if top}
        name, reason = fields.get("name"), fields.get("reason")
        if not isinstance(name, ScalarNode) or isinstance(reason, MappingNode | SequenceNode):
            suggestion = "write `- mul`, or `- name: mul` with a line of text as its `reason`"
            raise self._refuse(node, "this entry is not an op's name", suggestion)
        text = "" if reason is None or _is_null(reason) else reason.value
        if reason is not None and _line(reason) != _line(name):
            text = f"{text.strip()} {self._comments.get(_line(reason), '').strip()}"
        return Item(name.value, self._path.name, _line(name), text)


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1


def _is_null(node: Node) -> bool:
    return str(node.tag).endswith(":null")


def _children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [part for pair in node.value for part in pair]
    return list(node.value) if isinstance(node, SequenceNode) else []


def _pairs(node: Node, top: bool = True) -> Iterator[tuple[ScalarNode, Node, bool]]:
    """Every key and its value, and whether it belongs to `node` itself."""
    if isinstance(node, MappingNode):
        for key, value in node.value:
            if isinstance(key, ScalarNode):
                yield key, value, top
                yield from _pairs(value, top and key.value == "<<")
    else:
        for child in _children(node):
            yield from _pairs(child, top=False)


def _comments(text: str) -> dict[int, str]:
    """Finds each line's comment. A `#` starts one wherever the scanner finds no scalar."""
    masked = list(text)
    for token in YAML(typ="safe", pure=True).scan(text):
        if isinstance(token, ScalarToken):
            for index in range(token.start_mark.index, token.end_mark.index):
                masked[index] = masked[index].replace("#", "_")
    lines = zip("".join(masked).split("\n"), text.split("\n"), strict=True)
    return {
        number: line[mask.index("#") :].lstrip("#")
        for number, (mask, line) in enumerate(lines, 1)
        if "#" in mask
    }
