"""What a run tests, and how. Workers are told nothing else."""

from dataclasses import dataclass
from pathlib import Path

from flagreg.testing.proposals.vocabulary import Candidates


@dataclass(frozen=True)
class Settings:
    manifest: Path
    reference: str
    """The manifest as the user named it."""
    simulate: bool = False
    defects: tuple[str, ...] = ()
    exclusions: bool = True
    seed: int = 0
    depth: int = 1
    autotune: bool = False
    timeout: float = 60
    """Seconds that one call may take, compilation included."""
    calls: tuple[Path, ...] = ()
    """Files of a user's own calls."""
    kinds: tuple[str, ...] = ()
    """If there are any, only the samples of these kinds are tried, and no exclusion is retested."""
    compile: bool = False
    """Whether samples go through `torch.compile`, to test the kernels that it generates."""
    accept: bool = False
    """Whether kernels get the calls outside their envelopes, which are then worked out again."""
    afresh: bool = False
    """Whether they also get those that the lock says they have failed."""
    proposed: Candidates | None = None
    """While conditions are on trial, no exclusion is retested."""
