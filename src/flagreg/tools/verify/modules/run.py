"""One run of `flagreg verify --modules`, and its summary."""

import time
from collections import Counter
from collections.abc import Collection

from flagreg.manifest.models import Manifest
from flagreg.review.results.verify import MODULE_STATES, ModuleResult, Results
from flagreg.testing.pool import Died, Pool, Worker
from flagreg.text import choose_from, count, inert, paragraph, say, table
from flagreg.tools.verify.modules import tasks
from flagreg.tools.verify.run import fingerprint
from flagreg.tools.verify.settings import Settings


def run(
    manifest: Manifest,
    settings: Settings,
    pool: Pool,
    only: Collection[str],
    shard: tuple[int, int],
) -> Results:
    """Raises `ValueError` if `only` has a name that is in neither database."""
    started = time.monotonic()
    ((_, (platform, names)),) = pool.map(lambda w, _: w.call(tasks.survey, settings), [None])
    names = _chosen(names, only)[shard[0] - 1 :: shard[1]]
    workers = count(len(pool), "worker")
    say(f"testing {len(names)} modules and optimisers on {platform}, with {workers}")

    def test(worker: Worker, name: str) -> ModuleResult:
        try:
            return worker.call(tasks.test, settings, name)
        except Died as death:
            return ModuleResult(status="raises", detail=str(death))

    found: dict[str, ModuleResult] = {}
    try:
        for name, result in pool.map(test, names):
            found[name] = result
            if len(found) % 20 == 0:
                say(f"{len(found)}/{len(names)}")
    except KeyboardInterrupt:
        say("interrupted")
    return Results(
        manifest=manifest.name,
        fingerprint=f"modules-{fingerprint(manifest, settings)}",
        platform=platform,
        seed=settings.seed,
        depth=settings.depth,
        with_exclusions=settings.exclusions,
        shards=shard[:1],
        of_shards=shard[1],
        complete=len(found) == len(names),
        seconds=round(time.monotonic() - started, 1),
        modules=dict(sorted(found.items())),
    )


def _chosen(names: list[str], only: Collection[str]) -> list[str]:
    """Takes `LSTM` or `lstm` for `nn.LSTM`."""
    short = {name.rpartition(".")[2].lower(): name for name in names}
    wanted = {each: each.rpartition(".")[2].lower() for each in only}
    for given, name in wanted.items():
        if name not in short:
            raise ValueError(f"PyTorch lists no module `{given}`; {choose_from(name, [*short])}")
    return sorted({short[name] for name in wanted.values()}) if only else names


def summary(results: Results) -> str:
    found, sections = (results.modules or {}).items(), []
    for name, result in found:
        if result.status in ("wrong", "raises", "untested"):
            lines = [
                f"{result.status.upper()} {name}: {result.detail}",
                *filter(None, [result.case]),
            ]
            sections.append("\n    ".join(lines))
    if rows := [(name, ", ".join(r.through_cpu)) for name, r in found if r.status == "cpu"]:
        sections.append(table([("right, but", "these ops go through the CPU"), *rows]))
    counts = Counter(result.status for _, result in found)
    totals = ", ".join(f"{counts[state]} {words}" for state, words in MODULE_STATES.items())
    cases = count(sum(result.passed for _, result in found), "case")
    state = "" if results.complete else "incomplete; "
    ending = f"{results.manifest} on {results.platform}; {results.seconds:.0f} s: {state}{totals}"
    return inert("\n\n".join([*sections, paragraph(f"{ending}. {cases} passed.")]))
