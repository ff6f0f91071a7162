"""Counts where calls ran."""

from collections import Counter
from typing import Any

from flagreg.compat.ops import Args, Kwargs, Step
from flagreg.device.accelerator import Accelerator
from flagreg.dispatch.accounting import Calls, Place, Site, Totals, counts
from flagreg.dispatch.observer import Observer, Target
from flagreg.review.usage.summary import Summary
from flagreg.rules.rule import PROVIDER_KERNEL, VENDORED_KERNEL, Rule
from flagreg.rules.table import RuleTable
from flagreg.text import one_line

_OUTCOMES = {PROVIDER_KERNEL: "kernel", VENDORED_KERNEL: "vendored"}


class Usage(Observer):
    """Counts each op's calls by where they ran. Without `record`, it counts only fallbacks."""

    def __init__(self, accelerator: Accelerator, *, record: bool) -> None:
        self.record, self._accelerator = record, accelerator
        self._errors: dict[str, str] = {}
        """The error behind each op's first fallback."""
        self.calls = Calls(enabled=record)

    def wrap(self, target: Target, rule: Rule, step: Step) -> Step:
        op, outcome = target.op, _OUTCOMES.get(rule.action, "diverted")
        if outcome != "diverted":
            via = "provider" if outcome == "kernel" else outcome
            step = self.calls.counted(op, "device", via, step)
        step = self.calls.explained(op, rule, step)
        if outcome == "diverted" and not target.route.routed:
            return step  # `stats` lists only the ops that are on the provider
        add, place = self.calls.add, Place(op.key, outcome, rule.why)

        def counted(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            result = step(keyset, args, kwargs)
            add(place)
            return result

        return counted

    def fell_back(self, key: str, error: str) -> bool:
        """Counts a fallback, and returns whether it is the op's first."""
        if self.record:  # the call is also counted on its way back from the kernel
            self.calls.add(Place(key, "kernel"), -1)
        why = one_line(self._errors.setdefault(key, error), 100)
        return self.calls.add(Place(key, "fallback", why)) == 1

    def stats(self, totals: Totals) -> dict[str, dict[str, int]]:
        result: dict[str, dict[str, int]] = {}
        for (key, outcome, _), calls in sorted(counts(totals, Place).items()):
            own = result.setdefault(key, {"kernel": 0, "diverted": 0})
            own[outcome] = own.get(outcome, 0) + calls
        return result

    def summary(self, rules: RuleTable, totals: Totals) -> Summary:
        def why(place: Place) -> str:
            if place.outcome != "kernel" or not (route := rules.routes.get(place.key)):
                return place.why
            return f"{'vendor' if route.row.vendor else 'generic'} kernel {route.row.kernel}"

        found = counts(totals, Place) + _beyond_the_provider(rules, totals)
        return Summary(
            title=f"{rules.manifest.name} on {self._accelerator.describe()}",
            provider="" if rules.manifest.provider.is_none else rules.manifest.provider.title,
            is_recorded=self.record,
            rows=[(place.key, place.outcome, why(place), calls) for place, calls in found.items()],
        )


def _beyond_the_provider(rules: RuleTable, totals: Totals) -> Counter[Place]:
    """The calls that left the device, and those that vendor/ or its own kernels kept on it."""
    found = Counter[Place]()
    for site, calls in counts(totals, Site).items():
        if site.where == "host":
            found[Place(site.op, "host", _why_on_host(rules, site.op, site.why))] += calls
        elif site.via == "vendored" and site.why:
            found[Place(site.op, "repaired", ", ".join(site.why))] += calls
        elif site.via == "compiled":
            found[Place(site.op, "compiled")] += calls
        elif site.via == "native":
            route = rules.routes.get(site.op)
            if not (route and route.routed):  # or else it has been counted as diverted
                found[Place(site.op, "native", ", ".join(site.why))] += calls
    return found


def _why_on_host(rules: RuleTable, key: str, why: tuple[str, ...]) -> str:
    route = rules.routes.get(key)
    if route and route.status == "excluded" and route.exclusions[0].entry.label in why[-1:]:
        rule = route.exclusions[0]
        return f"{rule.why}: {one_line(rule.entry.spec.reason, 70)}"
    lacking = rules.manifest.provider.lacking
    return ", ".join(why) or (key in rules.routes and rules.routes[key].skipped) or lacking
