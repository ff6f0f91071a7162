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
from flagreg.review.lists import yaml_keys
from flagreg.review.lists.comments import Commented
from flagreg.review.lists.listing import Item, Listing
from flagreg.review.lists.yaml_keys import BLACKLIST, LISTS, WHITELIST, Keys, Pair
from flagreg.text import one_line

MAX_NODES = 200_000
"""How far aliases may expand a file."""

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
        self._listing = Listing(path.name)
        self._lists: dict[int, list[Item]] = {}
        self._uses: set[tuple[int, str, bool]] = set()
        self._unread: list[ScalarNode] = []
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
        return refusal(self._path, message, suggestion, self._text, yaml_keys.line(node))

    def _measure(self, node: Node) -> int:
        """How many nodes this would be with its aliases expanded."""
        if id(node) not in self._sizes:
            if not _PLAIN.fullmatch(str(node.tag)):
                raise self._refuse(node, f"the tag {node.tag} is not plain data", "delete it")
            self._sizes[id(node)] = None
            self._sizes[id(node)] = 1 + sum(map(self._measure, yaml_keys.children(node)))
        size = self._sizes[id(node)]
        if size is None or size > MAX_NODES:
            message = f"with its aliases expanded, this has more than {MAX_NODES:,} values"
            raise self._refuse(node, message, "write the list out, with no aliases")
        return size

    def listing(self) -> Listing:
        listing, keys = self._listing, Keys(self._roots)
        found = [key for section in keys.sections for key in self._add_section(section)]
        bare = [] if keys.sections else [r for r in self._roots if isinstance(r, SequenceNode)]
        for root in bare:
            listing.excluded += self._items("the file", root, 0)
        if not (keys.sections or bare):
            self._expect_no_list(keys)
            listing.notes.append("The file has no `flagos_blacklist`, so it excludes nothing.")

        names = [key.value for key in found]
        if len(found) > 1:
            places = ", ".join(f"`{key.value}` on line {yaml_keys.line(key)}" for key in found)
            listing.notes.append(
                f"The file has several lists: {places}. A runtime reads only one. The overlay "
                "excludes what any of them would."
            )
        if "unsupported_operators" in names:
            listing.notes.append(
                "No code in FlagGems 5.0.2 reads `unsupported_operators`. The audit takes its "
                "names as `flag_gems.enable(unused=...)` would."
            )
        if WHITELIST in names:
            listing.notes.append(
                f"Only some builds of the plugins read `{WHITELIST}` from a file. The others take "
                "a whitelist from their FLAGOS_WHITELIST variable alone, and ignore this key."
            )
        listing.notes += () if bare else keys.notes()
        if self._unread:
            listing.notes.append(f"Passed over, in entries: {yaml_keys.named(self._unread)}.")
        return listing

    def _add_section(self, section: list[Pair]) -> Iterator[ScalarNode]:
        """Adds one mapping's lists, and yields the keys of those that count."""
        listing = self._listing
        # An alias repeats a list, which is read once.
        new = [(key, value) for key, value in section if id(value) not in self._lists]
        for key, value in new:
            self._lists[id(value)] = self._items(key.value, value, yaml_keys.line(key))
        has_whitelist = any(k.value == WHITELIST and self._lists[id(v)] for k, v in section)
        for key, value in section:
            items, is_overruled = self._lists[id(value)], key.value == BLACKLIST and has_whitelist
            if (use := (id(value), key.value, is_overruled)) in self._uses:
                continue
            self._uses.add(use)
            if is_overruled:
                listing.overruled += items
                listing.notes.append(
                    f"{yaml_keys.named([key])} is passed over, since in the plugins a whitelist "
                    f"overrides any blacklist. The overlay follows `{WHITELIST}`."
                )
            elif key.value == WHITELIST and not items:
                listing.notes.append(f"{yaml_keys.named([key])} is empty, so it counts as not set.")
            elif key.value in ("include", WHITELIST):
                listing.whitelists += [items] * bool(items)
                yield key
            else:
                listing.excluded += items
                yield key

    def _expect_no_list(self, keys: Keys) -> None:
        """Raises unless a file with no list is a plugin's settings, with no misspelt key."""
        message = "this file has no list of ops"
        for key, match in keys.slips():
            suggestion = f"is `{key.value}` meant to be `{match}`? Its runtime ignores it too"
            raise refusal(self._path, message, suggestion)
        if {"prefer", "op_backends", "oot_blacklist"}.isdisjoint(k.value for k in keys.others):
            raise refusal(self._path, message, f"it needs one of these keys: {', '.join(LISTS)}")

    def _items(self, key: str, value: Node, line: int) -> list[Item]:
        listing = self._listing
        if isinstance(value, SequenceNode):
            items = [self._item(node) for node in value.value if not _is_null(node)]
        elif isinstance(value, ScalarNode):
            names = [] if _is_null(value) else value.value.replace(",", " ").split()
            items = [
                Item(name, listing.source, yaml_keys.line(value)) for name in names if name != "-"
            ]
            if items:
                listing.notes.append(
                    f"`{key}` is a string, where its runtime expects a list. It was split up."
                )
        else:
            raise self._refuse(value, f"`{key}` must be a list", "start each entry with `- `")
        # An alias leads to a list that is written elsewhere, with its comments.
        start = line if yaml_keys.line(value) >= line else yaml_keys.line(value)
        items, comments = Commented(self._text, self._comments).attach(items, start)
        listing.comments += comments
        return items

    def _item(self, node: Node) -> Item:
        fields = {"name": node}
        if isinstance(node, MappingNode):
            fields = {key.value: value for key, value in yaml_keys.pairs(node)}
            self._unread += (
                k for k, _ in yaml_keys.pairs(node) if k.value not in ("name", "reason")
            )
        name, reason = fields.get("name"), fields.get("reason")
        if not isinstance(name, ScalarNode) or isinstance(reason, MappingNode | SequenceNode):
            suggestion = "write `- mul`, or `- name: mul` with a line of text as its `reason`"
            raise self._refuse(node, "this entry is not an op's name", suggestion)
        text = "" if reason is None or _is_null(reason) else reason.value
        if reason is not None and yaml_keys.line(reason) != yaml_keys.line(name):
            text = f"{text.strip()} {self._comments.get(yaml_keys.line(reason), '').strip()}"
        return Item(name.value, self._path.name, yaml_keys.line(name), text)


def _is_null(node: Node) -> bool:
    return str(node.tag).endswith(":null")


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
