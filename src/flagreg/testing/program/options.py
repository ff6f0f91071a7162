"""What the processes of one run are to do. They read it from the run's folder."""

from pydantic import BaseModel

from flagreg.testing.proposals.vocabulary import Candidates

FILE = "options.json"


class RunOptions(BaseModel, frozen=True):
    observer: str | None = "flagreg.testing.program.observer:ProgramObserver"
    """As `module:class`. With None, nothing is observed and the run is timed."""
    manifest: str
    """As a reproducer is to name it."""
    only: frozenset[str] | None = None
    """The keys that may use the provider, or None for all that the manifest routes."""
    generated: frozenset[str] | None = None
    """The keys that `torch.compile` may generate kernels for, or None for all."""
    diverted: Candidates = {}
    """Calls that go to the reference, as if the manifest excluded them."""
    suspects: frozenset[str] = frozenset()
    """Keys that have killed a process. Their reproducer is written before each call."""
    every_call: bool = False
    most_saved: int = 0
    """The bytes of operands that may be saved with a reproducer."""
    timeout: float = 60
