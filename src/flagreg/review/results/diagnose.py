"""The results of `flagreg diagnose`."""

from typing import Literal

from pydantic import BaseModel

from flagreg.manifest.entries import Symptom
from flagreg.review.results.verify import Platform

FORMAT = 1


class Operand(BaseModel):
    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str


class Line(BaseModel):
    file: str
    number: int
    function: str
    text: str


class Source(BaseModel):
    line: Line | None = None
    """The innermost of the user's own lines."""
    library: Line | None = None
    """The line of an installed package that made the call, if the user's did not."""
    backward: str | None = None
    """The autograd node that was running."""


class CallSite(BaseModel):
    """One call without its values, and where the program made it. A culprit has these fields."""

    call: str
    operands: list[Operand]
    source: Source


class Variation(BaseModel):
    steps: list[str]
    """What was done to the program's call, in order."""
    call: str
    symptom: Symptom | None
    """None if it passed."""


class Cause(BaseModel):
    """What came of varying one failing call."""

    depends_on: Literal["condition", "values", "program", "nothing"]
    """`program` if it passes outside the program, and `nothing` if no condition tells."""
    when: str | None
    """In TOML. None stands for the whole op."""
    simplest: str
    """The simplest call that was found to fail."""
    inside: list[Variation]
    """The variations that meet the condition."""
    outside: list[Variation]
    complete: bool
    """False if `--variations` ran out."""


class Culprit(BaseModel):
    op: str
    found_by: Literal["shadow", "bisection"]
    symptom: Symptom
    detail: str
    error: float | None = None
    """The norm of the result's error over the norm of the reference's result, if that is finite."""
    call: str
    """The first call that failed. Bisection cannot tell which does, and gives the op's first."""
    operands: list[Operand]
    source: Source
    generated: bool = False
    """Whether the fault is in a kernel that `torch.compile` has generated for the op."""
    together_with: list[str] = []
    """The ops without which it does no harm."""
    reference: Literal["previous kernel", "CPU"] = "previous kernel"
    when: list[str] = []
    """Conditions, in TOML, that cover each failing call. With none, the whole op is meant."""
    set_aside: bool = True
    """False for all but one of the ops that fail only together."""
    reproducer: str | None = None
    """Its path in the output folder."""
    values_saved: bool = False
    reproduces: bool | None = None
    """Whether the reproducer failed when it was tried. None if that is not known."""
    causes: list[Cause] = []
    """The tests of the op's conditions. One with none rests on the program's calls alone."""


class Diagnosis(BaseModel):
    format: int = FORMAT
    manifest: str
    command: list[str]
    with_exclusions: bool
    platform: Platform | None = None
    complete: bool = False
    """False if it was interrupted."""
    runs: int = 0
    seconds: float = 0
    calls: dict[str, int] = {}
    """By op, the calls that were routed to FlagGems in the last shadow run, or the last run."""
    checked: dict[str, int] = {}
    """By op, the calls that were compared with the reference in the last shadow run."""
    unchecked: dict[str, list[str]] = {}
    """Each reason for which a call could not be compared, and its ops."""
    culprits: list[Culprit] = []
    passes: bool = False
    """Whether the program was seen to pass on FlagGems, with the culprits set aside."""
    problems: list[str] = []
    """Why the diagnosis may be missing something, such as a flaky verdict."""

    @property
    def clean(self) -> bool:
        return self.complete and not (self.culprits or self.problems)
