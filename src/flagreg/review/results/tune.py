"""The results of `flagreg tune`."""

import statistics
from typing import Literal

from pydantic import BaseModel, computed_field

from flagreg.manifest.tiles import Tile
from flagreg.review.results.verify import Platform

FORMAT = 2
_LEAST_GAIN = 0.01


class Cost(BaseModel):
    """The microseconds that one call takes."""

    host: float
    device: float

    @property
    def total(self) -> float:
        """The longer of the two, since the host and the device work at once."""
        return max(self.host, self.device)


Choice = Literal["kernel", "portable", "previous"]
"""FlagGems' kernel, one from vendor/, or the one that the op had before: the device's own."""


class Signature(BaseModel):
    """One call. A kernel that cannot take it, or that is wrong, has no cost."""

    call: str
    calls: int
    numel: int | None
    kernel: Cost | None = None
    previous: Cost | None = None
    portable: Cost | None = None
    now: Cost | None = None
    """Under the manifest as it is."""
    runs_on: Choice | None = None
    """What the manifest gives it to. None is for a repair of another kind."""
    wrong: dict[str, str] = {}
    """For each kernel whose result is not the reference's, how it differs."""
    contiguous: bool = True
    dtypes: list[str] = []


class Diversion(BaseModel):
    """A range of an op's calls that a faster kernel should get. Times are for all of them."""

    when: str
    """What stands between the braces of a `when`."""
    to: Choice
    before: float
    after: float
    wrong: str | None = None
    """How the kernel that has these calls now is wrong, if it is."""


class OpCost(BaseModel):
    """One op in one run of the program. Times are in microseconds."""

    op: str
    signatures: list[Signature]
    untimed: int = 0
    now: float
    saving: float = 0
    diversions: list[Diversion] = []
    # Only format 1 has these.
    diverted: int | None = None
    excluded: float | None = None
    advice: Literal["keep", "exclude", "threshold"] | None = None
    when: str | None = None
    kept: int | None = None

    @property
    def calls(self) -> int:
        return sum(each.calls for each in self.signatures) + self.untimed


class TileChoice(BaseModel):
    """A row for `[device.tiles]`, and the device's time for the calls that it changes."""

    template: str
    tile: Tile
    before: float
    after: float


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
    ops: list[OpCost] = []
    """The one that loses the most time is first."""
    tiles: list[TileChoice] = []
    untimed: dict[str, list[str]] = {}
    """Each reason for which a call could not be timed, and its ops."""
    trial: Speedup | None = None
    # Only format 1 has these.
    toll: float | None = None
    idle_routes: list[str] | None = None
