"""The unchecked entries of another runtime's list."""

from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Item:
    name: str
    source: str
    """The name of its file, or of whatever else it came in."""
    line: int | None = None
    reason: str | None = None
    is_nested: bool = False
    """Whether its file is one that the list includes."""

    @property
    def place(self) -> str:
        if self.is_nested:
            return f"{self.source}:{self.line}"
        return f"line {self.line}" if self.line else ""

    def __str__(self) -> str:
        return f"{self.name} ({self.place})" if self.place else self.name


@dataclass
class Listing:
    source: str
    excluded: list[Item] = field(default_factory=list)
    whitelists: list[list[Item]] = field(default_factory=list)
    """An op that any of these lacks is excluded. None is empty."""
    overruled: list[Item] = field(default_factory=list)
    """The entries of a blacklist that its runtime does not read, because of a whitelist."""
    by_key: bool = False
    """Whether its runtime takes the names for aten overloads, and not for FlagGems' functions."""
    comments: list[str] = field(default_factory=list)
    """Those that speak of the list, and of no entry in particular."""
    notes: list[str] = field(default_factory=list)
    """What its author should know about the way that it was read."""

    @property
    def included(self) -> list[Item]:
        return [item for items in self.whitelists for item in items]
