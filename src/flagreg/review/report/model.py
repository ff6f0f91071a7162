"""The content of a report, which the HTML and the Markdown share."""

import datetime
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from flagreg.aten.names import alphabetical
from flagreg.manifest.entries import Evidence, Exclusion, Justified
from flagreg.manifest.models import Entry
from flagreg.review.matrix.model import Matrix
from flagreg.review.report.ages import Age, Ages
from flagreg.review.report.usage import ProgramUsage
from flagreg.review.results.verify import Finding, Results
from flagreg.rules import ordinary
from flagreg.rules.conditions import Condition
from flagreg.rules.table import Route, RuleTable
from flagreg.text import count


@dataclass(frozen=True)
class Column:
    """A manifest, and what `flagreg verify` found for it."""

    name: str
    plan: RuleTable
    results: Results | None

    @property
    def device(self) -> str:
        manifest = self.plan.manifest
        return f"Vendor {manifest.provider.backend}, device {manifest.device.name}"

    @property
    def versions(self) -> str:
        return ", ".join(map(" ".join, self.plan.inventory.versions.items()))

    @cached_property
    def statuses(self) -> dict[str, int]:
        counts = self.plan.counts()
        return {
            "registered": counts["registered"] - counts["conditional"],
            **{status: counts[status] for status in ("conditional", "excluded", "skipped")},
        }

    @cached_property
    def places(self) -> dict[ordinary.Place, int]:
        return ordinary.counts(self.plan)

    @cached_property
    def matrix(self) -> Matrix | None:
        return Matrix(self.results) if self.results else None

    @property
    def verdict(self) -> str | None:
        if self.results is None:
            return None
        counts = self.results.count()
        totals = ", ".join(f"{counts[s]} {s}" for s in ("passed", "failed", "untested"))
        return f"{totals}, on {self.results.platform}"

    def caveats(self) -> Iterator[str]:
        """Lists the reasons why the results may prove less than they seem to."""
        if (results := self.results) is None:
            return
        yield from results.caveats()
        routes = self.plan.routes
        if unseen := sum(route.routed and key not in results.ops for key, route in routes.items()):
            yield f"It left out {count(unseen, 'op')} that the manifest puts on FlagGems."
        moved = sum(
            (result.status == "excluded") != (routes[key].status == "excluded")
            for key, result in results.ops.items()
            if key in routes and results.with_exclusions and not routes[key].is_repaired
        )
        if moved:
            yield f"The manifest has changed since, for {count(moved, 'op')}."


@dataclass(frozen=True, eq=False)
class Rationale:
    """An exclusion or a patch. Manifests that inherit one share it."""

    entry: Entry[Justified]
    age: Age | None
    manifests: list[str]
    notes: list[str]
    """Where it has lapsed, and how verify's retests of it went."""

    @property
    def exclusion(self) -> Exclusion | None:
        return self.entry.spec if isinstance(self.entry.spec, Exclusion) else None

    @property
    def condition(self) -> Condition:
        return Condition.of(self.exclusion and self.exclusion.when)

    @property
    def instead(self) -> str:
        return ", ".join(map(str, self.exclusion.instead if self.exclusion else ()))

    @property
    def evidence(self) -> Evidence | None:
        return self.entry.spec.evidence

    @property
    def evidence_status(self) -> str:
        return self.evidence.status if self.evidence else "none"

    @property
    def versions(self) -> str:
        return ", ".join(map(" ".join, self.entry.spec.versions.ranges().items()))


@dataclass(frozen=True)
class Cell:
    """One op under one manifest."""

    column: Column
    key: str
    route: Route | None
    rationales: list[Rationale]

    @property
    def status(self) -> str:
        return self.route.status if self.route else "absent"

    @property
    def place(self) -> ordinary.Place | None:
        route = self.route or self.column.plan.other_routes.get(self.key)
        is_known = route and self.key in self.column.plan.inventory.aten
        return ordinary.place(self.column.plan, route) if route and is_known else None

    @property
    def verified(self) -> str | None:
        result = self.column.results.ops.get(self.key) if self.column.results else None
        return result.status if result and result.status != "excluded" else None

    @property
    def findings(self) -> list[Finding]:
        results = self.column.results
        return (
            [finding for finding in results.findings if finding.op == self.key] if results else []
        )

    def remarks(self) -> Iterator[str]:
        route, results = self.route, self.column.results
        for kernel in route.vendored if route else ():
            yield f"Its calls are offered to {kernel.label} first."
        if route is None:
            yield "This FlagGems has no kernel for it."
        elif route.skipped:
            yield f"{route.skipped}."
        elif route.routed:
            kind = "vendor" if route.row.vendor else "generic"
            yield f"Runs the {kind} kernel {route.row.kernel}."
            for line in route.envelope.describe() if route.envelope else ():
                yield f"{line.capitalize()}."
            for leak in route.leaks:
                yield f"It calls {leak.reaches}'s kernel directly, despite {leak.exclusion.label}."
        if results and self.verified:
            result = results.ops[self.key]
            totals = f"{result.passed} passed, {result.failed} failed, {result.diverted} diverted"
            yield f"Samples: {'; '.join(filter(None, [totals, result.note]))}."
        for rationale in self.rationales:
            retests = results.exclusions.get(rationale.entry.label) if results else None
            if retests and (retest := retests.ops.get(self.key)):
                yield f"Retest of {rationale.entry.label}: {retest.status}. {retest.detail}"


class Report:
    def __init__(
        self, columns: Sequence[Column], today: datetime.date, usage: ProgramUsage | None = None
    ) -> None:
        self.columns, self.today, self.usage = columns, today, usage
        self._ages = Ages(today)
        self._rationales: dict[tuple[Path, object], Rationale] = {}
        for column in columns:
            manifest, lapsed = column.plan.manifest, column.plan.lapsed
            # A manifest's own entries go before those that it inherits.
            entries: list[Entry[Justified]] = [*manifest.exclusions, *manifest.patches]
            for entry in sorted(entries, key=lambda e: -manifest.sources.index(e.source)):
                rationale = self._rationale(entry)
                rationale.manifests.append(column.name)
                if why := lapsed.get(entry):
                    rationale.notes.append(f"It does not apply to {column.name}: it {why}.")
                for doubt in column.plan.doubts(entry):
                    rationale.notes.append(f"It stays in force for {column.name}: {doubt}.")
                for drop in entry.drops:
                    ops = ", ".join(drop.spec.ops)
                    rationale.notes.append(f"{column.name} drops {ops}: {drop.spec.reason}")
                if column.results and (retests := column.results.exclusions.get(entry.label)):
                    rationale.notes.append(f"Retest on {column.name}: {retests.status}.")

    def _rationale(self, entry: Entry[Justified]) -> Rationale:
        place = entry.source.path.resolve(), entry.location
        if place not in self._rationales:
            self._rationales[place] = Rationale(entry, self._ages.of(entry), [], [])
        return self._rationales[place]

    @property
    def rationales(self) -> list[Rationale]:
        return list(self._rationales.values())

    @property
    def is_verified(self) -> bool:
        return any(column.results for column in self.columns)

    @cached_property
    def rows(self) -> dict[str, list[Cell]]:
        def cell(column: Column, key: str) -> Cell:
            route = column.plan.routes.get(key)
            rules = route.exclusions if route else ()
            return Cell(column, key, route, [self._rationale(rule.entry) for rule in rules])

        keys = {key for column in self.columns for key in column.plan.routes}
        ordered = sorted(keys, key=alphabetical)
        return {key: [cell(column, key) for column in self.columns] for key in ordered}
