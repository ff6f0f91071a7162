"""What the processes of one run are to do. They read it from the run's folder."""

from pydantic import BaseModel

from flagreg.verify.rules import Rule

FILE = "orders.json"


class Orders(BaseModel, frozen=True):
    interposer: str | None = "flagreg.verify.program.switchboard:Switchboard"
    """The `Interposer` that takes each call, as `module:class`. With None, the run is timed."""
    manifest: str
    """As a reproducer is to name it."""
    only: frozenset[str] | None = None
    """The keys that may use FlagGems, or None for all that the manifest routes."""
    rules: tuple[Rule, ...] = ()
    """Calls that are set aside, as exclusions would set them."""
    suspects: frozenset[str] = frozenset()
    """Keys that have killed a process. Their evidence is written before each call."""
    every_call: bool = False
    most_saved: int = 0
    """The bytes of operands that may be saved with a reproducer."""
    timeout: float = 60
