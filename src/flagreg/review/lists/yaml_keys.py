"""Finds the keys of a YAML file that hold lists of ops, and names those that are passed over."""

from collections.abc import Collection, Iterable, Iterator

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from flagreg.text import closest, one_line

WHITELIST, BLACKLIST = "flagos_whitelist", "flagos_blacklist"
_AT_THE_TOP = ("include", "exclude")
_ANYWHERE = ("unsupported_operators", BLACKLIST, WHITELIST, "flag_gems_unused")
LISTS = (*_AT_THE_TOP, *_ANYWHERE)
PLUGIN_SETTINGS = (
    *("prefer", "strict", "allow_vendors", "deny_vendors"),
    *("op_backends", "per_op", "oot_blacklist", "oot_whitelist"),
)
_MAX_NAMED = 200

Pair = tuple[ScalarNode, Node]


def line(node: Node) -> int:
    return int(node.start_mark.line) + 1


def children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [part for pair in node.value for part in pair]
    return list(node.value) if isinstance(node, SequenceNode) else []


def pairs(node: Node) -> Iterator[Pair]:
    """A mapping's keys and values, with those that `<<` merges into it."""
    for key, value in node.value if isinstance(node, MappingNode) else ():
        if key.value == "<<":
            for merged in value.value if isinstance(value, SequenceNode) else [value]:
                yield from pairs(merged)
        elif isinstance(key, ScalarNode):
            yield key, value


class Keys:
    def __init__(self, roots: Iterable[Node]) -> None:
        self.sections: list[list[Pair]] = []
        """The lists of each mapping that has some."""
        self.unread: list[ScalarNode] = []
        """The outermost keys that lead to no list."""
        self.others: list[ScalarNode] = []
        """Every key that is outside a list, however deep."""
        for root in roots:
            self.unread += self._visit(root, LISTS)

    def _visit(self, node: Node, names: Collection[str]) -> list[ScalarNode]:
        if isinstance(node, SequenceNode):
            return [key for child in node.value for key in self._visit(child, _ANYWHERE)]
        own, unread = list(pairs(node)), []
        if lists := [(key, value) for key, value in own if key.value in names]:
            self.sections.append(lists)
        for key, value in (pair for pair in own if pair[0].value not in names):
            self.others.append(key)
            before = len(self.sections)
            inner = self._visit(value, _ANYWHERE)
            unread += inner if len(self.sections) > before else [key]
        return unread

    def slips(self) -> Iterator[tuple[ScalarNode, str]]:
        """The keys that are spelt nearly as a list's is, and that spelling."""
        for key in self.others[:_MAX_NAMED]:
            if key.value not in (*LISTS, *PLUGIN_SETTINGS) and (match := closest(key.value, LISTS)):
                yield key, match

    def notes(self) -> Iterator[str]:
        if layers := [key for key in self.unread if key.value in PLUGIN_SETTINGS]:
            yield f"Not imported, as it concerns the plugin's own layers: {named(layers)}."
        if rest := [key for key in self.unread if key.value not in PLUGIN_SETTINGS]:
            yield f"Passed over, as no runtime takes it for a list of ops: {named(rest)}."
        if nested := [key for key in self.others if key.value in _AT_THE_TOP]:
            yield f"Passed over, as FlagGems reads it only at the top of a file: {named(nested)}."
        for key, match in self.slips():
            yield f"Is {named([key])} meant to be `{match}`? As it is spelt, nothing reads it."


def named(keys: Iterable[ScalarNode]) -> str:
    """Names each key once, with its first line."""
    lines: dict[str, int] = {}
    for key in keys:
        lines.setdefault(key.value, line(key))
    names = [f"`{one_line(name, 60)}` (line {number})" for name, number in lines.items()]
    more = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + f" and {more} more" * (more > 0)
