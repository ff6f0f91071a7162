"""The results of `flagreg tune`."""

import statistics
from typing import Literal

from pydantic import BaseModel, computed_field

from flagreg.review.results.verify import Platform

FORMAT = 1
_LEAST_GAIN = 0.01


class Cost(BaseModel):
    """The microseconds that one call takes."""

    host: float
    device: float

    @property
    def total(self) -> float:
        """The longer of the two, since the host and the device work at once."""
        return max(self.host, self.device)


class Signature(BaseModel):
    call: str
    calls: int
    numel: int | None
    kernel: Cost
    previous: Cost


class OpCost(BaseModel):
    """One op in one run of the program. Times are in microseconds."""

    op: str
    signatures: list[Signature]
    diverted: int
    """The calls that the manifest's conditions take off FlagGems already."""
    untimed: int
    now: float
    excluded: float
    """What the same calls would cost with the op not registered."""
    advice: Literal["keep", "exclude", "threshold"] = "keep"
    when: str | None = None
    """For a threshold, the calls to divert, as a clause in TOML."""
    saving: float = 0
    kept: int = 0
    """The calls that stay on FlagGems under the advice."""

    @property
    def calls(self) -> int:
        return sum(each.calls for each in self.signatures) + self.diverted + self.untimed


class Speedup(BaseModel):
    """The program's seconds from activation to exit, in runs that took turns."""

    before: list[float]
    after: list[float]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def faster(self) -> bool:
        """Whether every run with the proposal was faster, by more than either side's spread."""
        noise = max(max(side) - min(side) for side in (self.before, self.after))
        gain = statistics.median(self.before) - statistics.median(self.after)
        return max(self.after) < min(self.before) and gain > max(
            noise, _LEAST_GAIN * min(self.before)
        )


class Tuning(BaseModel):
    format: int = FORMAT
    manifest: str
    command: list[str]
    platform: Platform | None = None
    toll: float = 0
    """The microseconds that a diverted call spends in the router: its overhead."""
    ops: list[OpCost] = []
    """The one that loses the most time is first."""
    idle_routes: list[str] = []
    """The vendored kernels whose route took no call, and would keep an excluded op registered."""
    untimed: dict[str, list[str]] = {}
    """Each reason for which a call could not be timed, and its ops."""
    trial: Speedup | None = None
