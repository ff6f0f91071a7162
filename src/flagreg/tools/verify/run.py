"""One run of `flagreg verify`, from its settings to its results."""

import hashlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from flagreg.manifest.models import Manifest
from flagreg.manifest.repairs import Remedy
from flagreg.review.results.verify import ExclusionResult, Finding, OpResult, Results
from flagreg.rules import installed
from flagreg.rules.check import Checked
from flagreg.testing.pool import Pool
from flagreg.testing.proposals import writing
from flagreg.testing.proposals.vocabulary import Candidates
from flagreg.testing.proposals.writing import Proposal
from flagreg.testing.trial import Trial
from flagreg.text import count, say
from flagreg.tools.verify import proposing, remedies, scheduler
from flagreg.tools.verify.journal import OpJournal
from flagreg.tools.verify.settings import Settings


def fingerprint(manifest: Manifest, settings: Settings) -> str:
    options = replace(settings, manifest=Path(), reference="", timeout=0, calls=())
    texts = [source.text for source in manifest.sources], [p.read_bytes() for p in settings.calls]
    parts = repr((texts, options))
    return hashlib.sha256(parts.encode(errors="replace")).hexdigest()[:16]


class Run:
    def __init__(self, manifest: Manifest, settings: Settings, pool: Pool, folder: Path) -> None:
        self._manifest, self._settings, self._pool = manifest, settings, pool
        self._started = time.monotonic()
        self.platform, self.keys, self._aten, warning = scheduler.survey(pool, settings)
        if warning:
            say(warning)
        self._fingerprint = fingerprint(manifest, settings)
        # Results of other code must not be resumed, even if its version is the same.
        code = (root := installed.root(manifest.provider.name)) and installed.fingerprint(root)
        scope = f"{self._fingerprint} {self.platform} {code}"
        digest = hashlib.sha256(scope.encode()).hexdigest()[:16]
        self._journals = folder / "journals" / digest
        self._done: dict[str, OpJournal] = {}

    @property
    def resumable(self) -> bool:
        """Whether a run with the same files, options and versions has left its journals."""
        return self._journals.is_dir()

    @property
    def with_incidents(self) -> set[str]:
        return {key for key, journal in self._done.items() if journal.incidents}

    def forget(self) -> None:
        """Deletes the journals of earlier runs."""
        parent = self._journals.parent
        for journal in (*parent.rglob("*.jsonl"), *parent.rglob("*.status")):
            journal.unlink()
        for folder in sorted(parent.rglob("*"), reverse=True):
            with suppress(OSError):
                folder.rmdir()

    def test_ops(self, keys: Sequence[str]) -> None:
        workers = count(len(self._pool), "worker")
        say(f"testing {count(len(keys), 'op')} on {self.platform}, with {workers}")
        with _progress(len(keys)) as advance:

            def done(key: str, journal: OpJournal) -> None:
                self._done[key] = journal
                advance(journal)

            scheduler.test_ops(self._pool, self._settings, keys, self._journals, done)

    def results(self, keys: Collection[str], shard: tuple[int, int], *, whole: bool) -> Results:
        """Gathers the reports. With `whole`, every op was run, so each exclusion is listed."""
        reports = {key: j.report for key, j in sorted(self._done.items()) if j.report}
        ops = {key: report.result for key, report in reports.items()}
        if self._settings.kinds:  # most ops have no sample of a given kind, or divert it
            ops = {key: r for key, r in ops.items() if r.status != "untested" or _was_set_aside(r)}
        findings: dict[object, Finding] = {}
        for finding in sorted(
            (f for r in reports.values() for f in r.findings), key=lambda f: f.op
        ):
            # Many ops' kernels may make inner calls that fail alike.
            is_inner = "inner-call" in finding.kinds
            same = finding.dtype if is_inner else (finding.call, finding.detail)
            findings.setdefault((finding.op, finding.symptom, same), finding)
            if finding.op in ops:  # the call may have come from another op's kernel
                ops[finding.op] = ops[finding.op].model_copy(update={"status": "failed"})
        exclusions = {}
        for entry in self._manifest.exclusions if self._settings.exclusions else ():
            label = entry.label
            retests = {key: r.retests[label] for key, r in reports.items() if label in r.retests}
            if retests or (whole and not entry.generic_only):
                exclusions[label] = ExclusionResult(origin=entry.origin, ops=retests)
        return Results(
            manifest=self._manifest.name,
            fingerprint=self._fingerprint,
            platform=self.platform,
            seed=self._settings.seed,
            depth=self._settings.depth,
            with_exclusions=self._settings.exclusions,
            shards=shard[:1],
            of_shards=shard[1],
            complete=len(reports) == len(keys),
            seconds=round(time.monotonic() - self._started, 1),
            ops=ops,
            findings=list(findings.values()),
            exclusions=exclusions,
            incidents=[incident for _, j in sorted(self._done.items()) for incident in j.incidents],
            aten=self._aten,
            compiled=self._settings.compile,
        )

    def proposals(self, checked: Checked) -> list[Proposal]:
        def rerun(number: int, keys: list[str], candidates: Candidates) -> list[Trial]:
            ops = count(len(keys), "op")
            say(f"round {number}: testing the conditions for {ops} on fresh samples")
            seed, depth = self._settings.seed + 1000 * number, max(self._settings.depth, 2)
            settings = replace(self._settings, seed=seed, depth=depth, proposed=candidates)
            return self._test_again(settings, keys, f"round-{number}")

        def retest(remedy: Remedy, proposals: Sequence[Proposal], keys: list[str]) -> list[Trial]:
            say(f"testing `{remedy}` for {count(len(keys), 'op')}")
            overlay = self._pool.folder / f"{writing.slug(str(remedy))}.toml"
            writing.write(overlay, checked, proposals)
            settings = replace(self._settings, manifest=overlay, exclusions=True, proposed={})
            if settings.compile:  # a remedy is for the calls that now run eagerly
                settings = replace(settings, compile=False, kinds=())
            return self._test_again(settings, keys, overlay.stem)

        found = proposing.propose(_evidence(self._done), rerun, self.platform)
        return remedies.with_remedies(found, checked, retest)

    def _test_again(self, settings: Settings, keys: list[str], name: str) -> list[Trial]:
        journals: dict[str, OpJournal] = {}
        folder = self._pool.folder / name
        scheduler.test_ops(self._pool, settings, keys, folder, journals.__setitem__)
        return _evidence(journals)


def _was_set_aside(result: OpResult) -> bool:
    return any(coverage.set_aside for coverage in result.dtypes.values())


def _evidence(journals: dict[str, OpJournal]) -> list[Trial]:
    return [t for _, j in sorted(journals.items()) if j.report for t in j.report.evidence]


@contextmanager
def _progress(total: int) -> Iterator[Callable[[OpJournal], None]]:
    """Shows a bar on a terminal, and a line at each tenth in a log."""
    console = Console(stderr=True)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeElapsedColumn(),
    )
    finished: list[bool] = []
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("ops", total=total)

        def advance(journal: OpJournal) -> None:
            finished.append(bool(journal.report and journal.report.findings))
            state = f"ops, {sum(finished)} with findings"
            bar.update(task, advance=1, description=state)
            if bar.disable and len(finished) % max(total // 10, 10) == 0:
                say(f"{len(finished)}/{total} {state}")

        yield advance
