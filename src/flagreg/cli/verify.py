"""`flagreg verify` and `flagreg merge`."""

import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from flagreg.cli import tools
from flagreg.cli.options import (
    DefectOption,
    JsonOption,
    ManifestArgument,
    NoExclusionsOption,
    SimulateOption,
    checked_defects,
    fail,
    load,
)
from flagreg.cli.tools import INTERRUPTED, OpsOption, ProposeOption, TimeoutOption
from flagreg.errors import ManifestError
from flagreg.manifest import lock as locks
from flagreg.rules.check import Checked
from flagreg.sim import COMPILE, can_compile
from flagreg.text import count, inert_dump, say

if TYPE_CHECKING:
    from flagreg.review.results.verify import Results
    from flagreg.tools.verify.settings import Settings

_WORTH_COMPILING = (
    "exact-multiples,infinity,large,nan,ties,tiny,broadcasting,several-blocks,transposed"
)

FolderOption = Annotated[
    Path | None,
    typer.Option(
        "--output",
        "-o",
        metavar="FOLDER",
        help="Where results.json, junit.xml and the reproducers go.",
    ),
]


def verify(
    manifest: ManifestArgument,
    ops: OpsOption = None,
    since: Annotated[
        str | None, typer.Option(metavar="REV", help="Test only what changed since a git revision.")
    ] = None,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Test the Ith of N parts.")] = "1/1",
    simulate: SimulateOption = False,
    defect: DefectOption = None,
    no_exclusions: NoExclusionsOption = False,
    seed: Annotated[
        int, typer.Option(min=0, max=2**31, help="Chooses values, sizes and combinations.")
    ] = 0,
    depth: Annotated[int, typer.Option(min=1, max=16, help="Higher values try more samples.")] = 1,
    autotune: Annotated[
        bool, typer.Option("--autotune", help="Tune kernels in full, as a program would.")
    ] = False,
    timeout: TimeoutOption = 60,
    workers: Annotated[
        int | None, typer.Option(min=1, help="By default, one per core, up to 16.")
    ] = None,
    output: FolderOption = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with an interrupted run.")
    ] = False,
    propose: ProposeOption = None,
    as_json: JsonOption = False,
    calls: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Also test the calls that `flagreg record` wrote."),
    ] = None,
    unreviewed: Annotated[
        bool,
        typer.Option("--unreviewed", help="Test only the kernels that the lock does not hold."),
    ] = False,
    accept: Annotated[
        bool, typer.Option("--accept", help="Record in the lock which calls each kernel passes.")
    ] = False,
    afresh: Annotated[
        bool,
        typer.Option("--afresh", help="With --accept, forget what the kernels were tested on."),
    ] = False,
    no_compile: Annotated[
        bool, typer.Option("--no-compile", help="With --simulate, do not compile for the real GPU.")
    ] = False,
    kinds: Annotated[
        str | None, typer.Option(metavar="A,B", help="Try only the samples of these kinds.")
    ] = None,
    modules: Annotated[
        bool,
        typer.Option("--modules", help="Test PyTorch's modules and optimisers, and no single op."),
    ] = False,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Test the kernels that torch.compile generates.")
    ] = False,
) -> None:
    """Test every routed op against the kernel that it displaces, and retest the exclusions."""
    from flagreg.testing.pool import Pool, default_workers
    from flagreg.tools.verify import run, selection
    from flagreg.tools.verify.reviewing import Review
    from flagreg.tools.verify.settings import Settings

    part = _shard(shard)
    defects = checked_defects(defect, simulate=simulate)
    checked = load(manifest, None)
    policy, inventory = checked.manifest, checked.inventory
    if no_exclusions and (unreviewed or accept):
        fail("--no-exclusions ignores the lock, which --unreviewed and --accept need", 2)
    if afresh and not accept:
        fail("--afresh records envelopes anew, so it needs --accept", 2)
    if compiled and (accept or unreviewed or modules):
        fail("--compile tests no routed kernel, so not with --accept, --unreviewed or --modules", 2)
    kinds = kinds or (_WORTH_COMPILING if compiled else None)
    if accept and kinds:
        fail("--accept needs every kind of sample, so it cannot go with --kinds", 2)
    if accept and not os.access(home := locks.beside(policy.path).parent, os.W_OK):
        fail(f"cannot write a lock in {home}; verify an overlay that extends the manifest", 2)
    if simulate and can_compile(policy.device) and not no_compile:
        defects = tuple(sorted({*defects, COMPILE}))
    settings = Settings(
        manifest=policy.path.resolve(),
        reference=tools.portable_name(manifest, checked),
        simulate=simulate,
        defects=defects,
        exclusions=not no_exclusions,
        seed=seed,
        depth=depth,
        autotune=autotune,
        timeout=timeout,
        compile=compiled,
        accept=accept,
        afresh=afresh,
        calls=_recordings(calls or []),
        kinds=tuple(sorted({kind.strip() for kind in kinds.split(",")})) if kinds else (),
    )
    if modules:
        given = {"since": since, "resume": resume, "propose": propose, "calls": calls}
        given |= {"unreviewed": unreviewed, "accept": accept, "kinds": kinds}
        for name in (name for name, value in given.items() if value):
            fail(f"--{name} is for single ops, so it cannot go with --modules", 2)
        _verify_modules(checked, settings, ops, part, workers, output, as_json=as_json)
    names, wanted = tools.chosen_ops(ops, checked)
    scope = repr((run.fingerprint(policy, settings), names, since, part, *[True] * unreviewed))
    folder = output or tools.default_folder(policy.name, scope)

    with ExitStack() as stack:
        try:
            changed = selection.changed(since, policy, inventory) if since else None
        except ManifestError:
            raise
        except ValueError as error:
            fail(str(error), 2)
        tools.prepare_output(stack, folder, propose, checked)
        table = checked.table.all_routes
        expected = len(table if wanted is None else wanted & table.keys()) // part[1]
        if changed is not None or unreviewed:
            expected = min(expected, len({*(changed or ()), *checked.table.unreviewed}) or expected)
        pool = stack.enter_context(Pool(max(min(workers or default_workers(), expected), 1)))
        current = run.Run(policy, settings, pool, folder)

        idle = [name for name in names if set(inventory.resolve(name)).isdisjoint(current.keys)]
        for name in idle:
            say(f"`{name}` gets no FlagGems kernel here; `flagreg explain` says why")
        if names and idle == names:
            fail("there is nothing to test", 2)
        is_locked = unreviewed or accept or (policy.lock and not no_exclusions)
        review = Review(policy, settings, pool) if is_locked else None
        pending = review.unreviewed if review and (policy.lock or unreviewed) else set()
        chosen = [
            key
            for key in current.keys
            if (wanted is None or key in wanted) and (changed is None or key in changed | pending)
        ]
        if since and not chosen:
            among = " among those that --ops names" * bool(names)
            say(f"no op was tested: none{among} is routed differently than at {since}")
        # Shards are cut first, so that what one of them accepts does not move the others.
        keys = [key for key in chosen[part[0] - 1 :: part[1]] if key in pending or not unreviewed]
        if policy.lock and (others := pending.difference(chosen)):
            say(f"warning: this run leaves out {count(len(others), 'unreviewed kernel')}")
        if unreviewed and not keys:
            say("no op was tested: the lock holds every kernel that was selected")
        if resume and not current.resumable:
            say("no run with this manifest, these options and these versions is left to resume")
        if not (resume and current.resumable):
            current.forget()
        try:
            current.test_ops(keys)
        except KeyboardInterrupt:
            say("interrupted; add --resume to go on from here")
        whole = wanted is None and changed is None and not (unreviewed or kinds)
        results = current.results(keys, part, whole=whole)
        try:
            if review and accept and results.complete:
                review.accept(results, current.with_incidents)
        except OSError as error:
            fail(f"cannot write the lock: {error.strerror}; add --resume to try again", 2)
        finally:
            results.unreviewed = review.among(keys) if review and policy.lock else []
            _publish(results, folder, as_json=as_json)
        if not results.complete:
            raise typer.Exit(INTERRUPTED)
        if propose:
            tools.propose(propose, checked, current.proposals(checked))
    raise typer.Exit(not results.clean)


def _verify_modules(
    checked: Checked,
    settings: "Settings",
    names: list[str] | None,
    shard: tuple[int, int],
    workers: int | None,
    output: Path | None,
    *,
    as_json: bool,
) -> NoReturn:
    from flagreg.testing.pool import Pool, default_workers
    from flagreg.tools.verify.modules import run

    only = [name.strip() for name in ",".join(names or ()).split(",") if name.strip()]
    folder = output or tools.default_folder(checked.manifest.name, repr((settings, only, shard)))
    with ExitStack() as stack:
        tools.prepare_output(stack, folder, None, checked)
        size = workers or default_workers()
        pool = stack.enter_context(Pool(min(size, len(only) or size)))
        try:
            results = run.run(checked.manifest, settings, pool, only, shard)
        except ValueError as error:
            fail(str(error), 2)
        _publish(results, folder, as_json=as_json)
    raise typer.Exit(not results.clean if results.complete else INTERRUPTED)


def merge(
    files: Annotated[
        list[Path], typer.Argument(metavar="RESULTS...", help="Each shard's results.json.")
    ],
    output: FolderOption = None,
    as_json: JsonOption = False,
) -> None:
    """Join the results of `verify --shard`."""
    from flagreg.review.results import verify as results

    try:
        merged = results.merge([results.load(file) for file in files])
    except ValueError as error:
        fail(str(error), 2)
    _publish(merged, output, as_json=as_json)
    raise typer.Exit(not merged.clean)


def _recordings(paths: list[Path]) -> tuple[Path, ...]:
    """Validates the files now, and not in each worker."""
    from flagreg.testing.samples import call_file

    for path in paths:
        try:
            if not call_file.keys(path):
                say(f"{path} holds no calls")
        except ValueError as error:
            fail(str(error), 2)
    return tuple(path.resolve() for path in paths)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        fail(f"--shard takes I/N, with I from 1 to N, such as 2/4; `{text}` is not that", 2)
    return int(match[1]), int(match[2])


def _publish(results: "Results", folder: Path | None, *, as_json: bool) -> None:
    from flagreg.tools.verify import output, summary
    from flagreg.tools.verify.modules import run

    try:
        if folder:
            output.write(results, folder)
            say(f"results and reproducers are in {folder}")
    finally:
        text = inert_dump(results.model_dump_json(indent=1))
        describe = summary.text if results.modules is None else run.summary
        print(text if as_json else describe(results), flush=True)
