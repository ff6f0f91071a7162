"""Maps a list's entries to what they matched in their own runtime, and to aten ops."""

import re
from dataclasses import dataclass
from functools import cached_property

from flagreg.aten.names import family, to_key
from flagreg.review.lists.listing import Item, Listing
from flagreg.rules.check import Checked
from flagreg.rules.inventory import Rows


@dataclass(frozen=True)
class Translated:
    item: Item
    matched: tuple[str, ...]
    """The rows of FlagGems' table that the entry's runtime took it for."""
    names: tuple[str, ...]
    """The aten names that it means: those rows, or else what its author must have intended."""


class Translation:
    def __init__(self, listing: Listing, parent: Checked) -> None:
        self.listing, self.manifest, self.inventory = listing, parent.manifest, parent.inventory
        self.backend, self._exclusions = parent.manifest.provider.backend, parent.exclusions
        rows = self.inventory.table(self.backend).items()
        self.table: Rows = {key: row for key, row in rows if key in self.inventory.aten}
        self._functions: dict[str, list[str]] = {}
        for key, row in self.table.items():
            self._functions.setdefault(row.function, []).append(key)
        self.excluded = list(map(self._translate, listing.excluded))
        self.included = list(map(self._translate, listing.included))
        # Where the whitelist leaves an op out too, the blacklist still says why.
        left_out = set(self.not_included)
        for entry in map(self._translate, listing.overruled):
            if entry.item.reason and entry.matched and left_out.issuperset(entry.matched):
                self.excluded.append(entry)

    def _translate(self, item: Item) -> Translated:
        name = item.name
        if self.listing.by_key and (key := to_key(name)) in self.inventory.aten:
            is_exact = name == key.removesuffix(".default")  # Torch-FL has no `.default`
            return Translated(item, (key,) if is_exact and key in self.table else (), (key,))
        if keys := tuple(self._functions.get(name, ())):
            return Translated(item, () if self.listing.by_key else keys, keys)
        name = re.sub(r"^(torch\.ops\.)?aten(::|\.)", "", name.strip())
        if self.inventory.resolve(name):
            return Translated(item, (), (name if "." in name else family(name),))
        return Translated(
            item, (), tuple(self._functions.get(name) or self._functions.get(f"_{name}", ()))
        )

    def rows(self, names: tuple[str, ...]) -> list[str]:
        """The keys that these names cover, and for which FlagGems has a kernel."""
        return [key for name in names for key in self.inventory.resolve(name) if key in self.table]

    @cached_property
    def not_included(self) -> list[str]:
        matched = {entry.item: entry.matched for entry in self.included}
        lists = [{key for i in items for key in matched[i]} for items in self.listing.whitelists]
        return [key for key in self.table if not all(key in kept for kept in lists)]

    @cached_property
    def inherited(self) -> dict[str, str]:
        """Maps each key that the parent always excludes to the label of that exclusion."""
        return self.inherited_for({})

    def inherited_for(self, versions: dict[str, str]) -> dict[str, str]:
        """As `inherited`, for the exclusions that have exactly these version ranges."""
        return {
            key: rule.entry.label
            for rule in self._exclusions
            if not (rule.condition or rule.entry.generic_only)
            and rule.entry.spec.versions.ranges() == versions
            for key in rule.keys
        }
