"""The results of `flagreg verify`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, computed_field

from flagreg import files
from flagreg.manifest.entries import Symptom
from flagreg.manifest.lock import Verdicts

FORMAT = 1

Place = Literal["flaggems", "repaired", "vendored", "native", "cpu"]
"""Where a call ran. `vendored` is a repair by a kernel, and `repaired` any other."""
Unaided = Literal["native", "cpu", "composite"]
"""What becomes of an op's calls with no manifest."""
RetestStatus = Literal["still fails", "no longer fails here", "cannot be checked here"]


class Finding(BaseModel):
    """One way in which an op fails, shown by its simplest failing call."""

    op: str
    symptom: Symptom
    detail: str
    call: str
    dtype: str
    kinds: tuple[str, ...]
    """The variations that it takes. With none, a plain call fails."""
    samples: int
    reproducer: str


class Coverage(BaseModel):
    """What became of an op's samples in one dtype."""

    passed: int = 0
    failed: int = 0
    diverted: int = 0
    set_aside: int = 0
    """Valid calls on which the kernel could not be judged. They are no evidence."""
    thin: str | None = None
    """Why calls were set aside, if a plain one was, or more than were judged."""
    ran_on: Place | None = None
    """Where most of its plain calls ran."""

    @property
    def judged(self) -> int:
        return self.passed + self.failed


class OpResult(BaseModel):
    status: Literal["passed", "failed", "untested", "excluded"]
    passed: int = 0
    failed: int = 0
    diverted: int = 0
    refused: int = 0
    """The invalid calls that the kernel refuses, as PyTorch does. They are not passes."""
    dtypes: dict[str, Coverage] = {}
    relaunched: int = 0
    """The passing samples that `fast-launch` also served, with the same bits."""
    repaired: int = 0
    """The samples, among those that passed or failed, that a repair took."""
    ordinary: str | None = None
    """The dtype in which the op's ordinary contiguous call ran on FlagGems, and was right."""
    note: str | None = None
    asks_for: tuple[str, ...] = ()
    """What its kernels do that the manifest says the compiler cannot. This is advisory."""
    envelope: Verdicts | None = None
    """With `--accept`, the dtypes and forms of call that its kernel has passed and failed."""
    outside: dict[str, str] = {}
    """A failing call for each of those that it failed in this run."""


ModuleState = Literal["device", "cpu", "wrong", "raises", "untested"]
MODULE_STATES: dict[ModuleState, str] = {
    "device": "right on the device",
    "cpu": "right through the CPU",
    "wrong": "wrong",
    "raises": "raising",
    "untested": "untested",
}


class ModuleResult(BaseModel):
    """What became of a module or an optimiser."""

    status: ModuleState
    passed: int = 0
    not_run: int = 0
    """The cases that the CPU takes, and that could not be judged."""
    through_cpu: list[str] = []
    """The ops that left the device."""
    detail: str = ""
    case: str | None = None
    """The one that was wrong, or raised."""

    def set_aside(self, why: str) -> None:
        self.not_run, self.detail = self.not_run + 1, why


class Retest(BaseModel):
    status: RetestStatus
    detail: str


class ExclusionResult(BaseModel):
    origin: str
    ops: dict[str, Retest] = {}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> RetestStatus:
        """The status over all its ops. It no longer fails only if each was checked, and passed."""
        found = {retest.status for retest in self.ops.values()}
        if "still fails" in found:
            return "still fails"
        return found.pop() if len(found) == 1 else "cannot be checked here"


class Platform(BaseModel):
    device: str
    simulated: bool
    versions: dict[str, str]

    def __str__(self) -> str:
        return ", ".join([self.device, *(f"{k} {v}" for k, v in self.versions.items())])


class Results(BaseModel):
    format: int = FORMAT
    manifest: str
    fingerprint: str
    """Equal for runs that test the same files in the same way."""
    platform: Platform
    seed: int
    depth: int
    with_exclusions: bool
    shards: tuple[int, ...] = (1,)
    of_shards: int = 1
    complete: bool = True
    seconds: float = 0
    ops: dict[str, OpResult] = {}
    findings: list[Finding] = []
    exclusions: dict[str, ExclusionResult] = {}
    incidents: list[str] = []
    """What went wrong with no op to blame, such as a worker that died once and not again."""
    unreviewed: list[str] = []
    """The selected ops whose kernels the manifest's lock does not hold, once the run is over."""
    aten: dict[str, Unaided | Literal["routed"]] = {}
    """PyTorch's ops, tested or not. One is `routed` if the manifest gives it a kernel or repair."""
    compiled: bool = False
    """With `--compile`, which tests the kernels that Inductor generates, and no routed one."""
    modules: dict[str, ModuleResult] | None = None
    """With `--modules`, which tests these and no single op."""

    def count(self) -> Counter[str]:
        return Counter(result.status for result in self.ops.values())

    def caveats(self) -> Iterator[str]:
        """Lists the reasons why the results may prove less than they seem to."""
        if self.platform.simulated:
            yield "It ran on the simulator, which proves nothing about hardware."
        if not self.with_exclusions:
            yield "It tested stock FlagGems, with no exclusions."
        if self.compiled:
            yield "It tested the kernels that torch.compile generates, and no routed one."
        if not self.complete:
            yield "The run was interrupted."
        if len(self.shards) < self.of_shards:
            yield f"It is {len(self.shards)} of {self.of_shards} shards."
        yield from (f"Incident: {incident}" for incident in self.incidents)

    @property
    def clean(self) -> bool:
        """Whether the run found nothing. One in which no routed op could be tested is not clean."""
        if self.modules is not None:
            found = {result.status for result in self.modules.values()}
            return self.complete and found.isdisjoint({"wrong", "raises"}) and found != {"untested"}
        counts = self.count()
        vacuous = counts["untested"] > 0 and not counts["passed"]
        return self.complete and not (self.findings or self.incidents or self.unreviewed or vacuous)


def load(path: Path) -> Results:
    """Reads a run's results.json, or the folder of one. Raises `ValueError`, with the cause."""
    if path.is_dir():
        path /= "results.json"
    try:
        return files.read_json(path, Results, "from `flagreg verify`")
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def merge(parts: Sequence[Results]) -> Results:
    """Joins the shards of one run. Raises `ValueError` unless they are all there, each once."""
    first = parts[0]
    for part in parts:
        if (part.fingerprint, part.of_shards) != (first.fingerprint, first.of_shards):
            raise ValueError("these are not shards of one run: the manifest or the options differ")
        if part.platform != first.platform:
            raise ValueError(f"one shard ran on {first.platform}, and one on {part.platform}")
    shards = Counter(shard for part in parts for shard in part.shards)
    for shard in range(1, first.of_shards + 1):
        if shards[shard] != 1:
            problem = "given twice" if shards[shard] else "missing"
            raise ValueError(f"shard {shard}/{first.of_shards} is {problem}")
    exclusions: dict[str, ExclusionResult] = {}
    for part in parts:
        for label, result in part.exclusions.items():
            exclusions.setdefault(label, ExclusionResult(origin=result.origin)).ops |= result.ops
    merged = {
        "shards": tuple(sorted(shards)),
        "complete": all(part.complete for part in parts),
        "seconds": max(part.seconds for part in parts),
        "ops": dict(sorted(item for part in parts for item in part.ops.items())),
        "findings": sorted((f for part in parts for f in part.findings), key=lambda f: f.op),
        "exclusions": exclusions,
        "incidents": [incident for part in parts for incident in part.incidents],
        "unreviewed": sorted(key for part in parts for key in part.unreviewed),
    }
    if first.modules is not None:
        merged["modules"] = dict(sorted(m for part in parts for m in (part.modules or {}).items()))
    return first.model_copy(update=merged)
