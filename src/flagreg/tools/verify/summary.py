"""Results as text for a terminal."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from flagreg.review.results.verify import Finding, Results
from flagreg.text import count, inert, paragraph

_FINDINGS_PER_OP = 4


def circumstances(finding: Finding) -> str:
    return ", ".join((finding.dtype, *finding.kinds))


def _findings(results: Results) -> Iterator[str]:
    for key, group in groupby(results.findings, lambda finding: finding.op):
        findings = list(group)
        yield f"FAILED {key}"
        for finding in findings[:_FINDINGS_PER_OP]:
            yield paragraph(f"{finding.symptom} ({circumstances(finding)}): {finding.detail}", 2)
            yield paragraph(finding.call, 6)
        if rest := findings[_FINDINGS_PER_OP:]:
            yield paragraph(f"and {len(rest)} more: {'; '.join(map(circumstances, rest))}", 2)
    yield from (paragraph(f"INCIDENT {incident}") for incident in results.incidents)


def _outside(results: Results) -> Iterator[str]:
    for key, result in results.ops.items():
        if result.outside:
            yield paragraph(f"OUTSIDE the envelope of {key}: {', '.join(result.outside)}")


def _untested(results: Results) -> Iterator[str]:
    reasons: dict[str | None, list[str]] = {}
    for key, result in results.ops.items():
        if result.status == "untested":
            reasons.setdefault(result.note, []).append(key)
    for reason, keys in reasons.items():
        yield paragraph(f"UNTESTED {', '.join(keys)}: {reason}")
    thin: dict[str, list[str]] = {}
    for key, result in results.ops.items():
        dtypes = {name: each for name, each in result.dtypes.items() if each.thin}
        if dtypes and result.status != "untested":
            shares = (
                f"{name} {each.judged} of {each.judged + each.set_aside}"
                for name, each in dtypes.items()
            )
            reason = next(str(each.thin) for each in dtypes.values())
            thin.setdefault(reason, []).append(f"{key} ({', '.join(shares)})")
    for why, entries in thin.items():
        yield paragraph(f"THIN, by calls judged: {', '.join(entries)}. Set aside for {why}")


def _unreviewed(results: Results) -> Iterator[str]:
    advice = {
        "passed": "`--accept` adds them to the lock",
        "failed": "run with `--accept`, and add entries for what is left, as `--propose` does",
    }
    groups: dict[str, list[str]] = {}
    for key in results.unreviewed:
        result = results.ops.get(key)
        has_verdict = result and (result.status == "failed" or result.passed > result.repaired)
        status = str(result and result.status) if has_verdict else "untested"
        groups.setdefault(status, []).append(key)
    for status, keys in sorted(groups.items()):
        what = advice.get(status, "exclude them, or review them and run `flagreg lock --ops`")
        yield paragraph(f"UNREVIEWED, and {status}: {', '.join(keys)}; {what}")


def _exclusions(results: Results) -> Iterator[str]:
    for label, result in results.exclusions.items():
        line = f"exclusion {label}: {result.status}"
        stale = [key for key, r in result.ops.items() if r.status == "no longer fails here"]
        if result.status == "cannot be checked here":
            details = (r.detail for r in result.ops.values() if r.status == result.status)
            line += f" ({next(details, 'it covers no kernel of this FlagGems')})"
        if stale and result.status != "no longer fails here":
            line += f"; no longer fails here for {', '.join(stale)}"
        yield paragraph(line)


def _advisories(results: Results) -> Iterator[str]:
    limits = sorted({limit for result in results.ops.values() for limit in result.asks_for})
    for limit in limits:
        keys = [key for key, result in results.ops.items() if limit in result.asks_for]
        yield paragraph(
            f"advisory: the compiler cannot do {limit}, which is in the IR of {', '.join(keys)}"
        )


def _totals(results: Results) -> Iterator[str]:
    counts, ops = results.count(), results.ops.values()
    routed = len(ops) - counts["excluded"]
    ordinary = Counter(result.ordinary == "float32" for result in ops if result.ordinary)
    samples = sum(result.passed + result.failed - result.repaired for result in ops)
    yield paragraph(
        f"{counts['passed']} passed, {counts['failed']} failed, {counts['untested']} untested, "
        f"{counts['excluded']} excluded. Samples reached {routed - counts['untested']} of "
        f"{count(routed, 'routed op')}, in {count(samples, 'call')} to FlagGems."
        + (
            f" The ordinary call is right on FlagGems for {ordinary[True]} in float32, "
            f"and {ordinary[False]} that take no floats."
        )
        * bool(ordinary)
    )
    if refused := sum(result.refused for result in ops):
        yield f"Kernels refused {count(refused, 'invalid call')}, as PyTorch does."
    if repaired := [result.repaired for result in ops if result.repaired]:
        yield f"Repairs took {count(sum(repaired), 'more call')}, of {count(len(repaired), 'op')}."
    if relaunched := [result.relaunched for result in ops if result.relaunched]:
        yield paragraph(
            f"fast-launch gave the stock path's bits in {count(sum(relaunched), 'call')}, "
            f"of {count(len(relaunched), 'op')}."
        )
    verdict = count(len(results.findings), "finding") if results.findings else "no findings"
    if counts["untested"]:
        verdict += f", and {count(counts['untested'], 'routed op')} untested"
    if results.complete and not results.ops:
        verdict = "no op was selected, so nothing was tested"
    elif not results.complete:
        verdict = f"incomplete, with {verdict} so far"
    elif results.unreviewed:
        verdict += f"; not clean, with {count(len(results.unreviewed), 'kernel')} unreviewed"
    elif not results.clean and not results.findings:
        verdict = "not clean: " + (
            "see the incidents" if results.incidents else "nothing was tested"
        )
    scope = f", shard {results.shards[0]}/{results.of_shards}" * (
        len(results.shards) < results.of_shards
    )
    scope += ", without exclusions" * (not results.with_exclusions)
    yield paragraph(
        f"{results.manifest} on {results.platform}; seed {results.seed}{scope}, "
        f"{results.seconds:.0f} s: {verdict}"
    )


def text(results: Results) -> str:
    sections = (_outside, _findings, _untested, _unreviewed, _exclusions, _advisories, _totals)
    return inert("\n\n".join(filter(None, ("\n".join(each(results)) for each in sections))))
