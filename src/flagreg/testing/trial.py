"""The record of one call to a kernel under test."""

import re
from typing import Any, Literal

from pydantic import BaseModel

from flagreg.manifest.entries import Symptom
from flagreg.review.results.verify import Place
from flagreg.rules.conditions import Condition
from flagreg.testing.comparison.mismatch import Mismatch
from flagreg.testing.proposals.vocabulary import Fact


class Trial(BaseModel):
    """One sample on one kernel."""

    id: str
    key: str
    verdict: Literal["passed", "failed", "diverted", "refused", "set-aside", "invalid"] = "invalid"
    """`refused`: the kernel raises, as PyTorch does. `set-aside`: a program could make the call,
    but the kernel could not be judged on it. `invalid`: the reference rejects the sample."""
    symptom: Symptom | None = None
    detail: str = ""
    mismatch: Mismatch | None = None
    call: str = ""
    dtype: str = ""
    kinds: tuple[str, ...] = ()
    facts: frozenset[Fact] = frozenset()
    forms: frozenset[str] = frozenset()
    """Its dtypes and forms, as an envelope names them."""
    ordinary: bool = False
    statistical: bool = False
    """It failed a test of its distribution, which a smaller sample passes for want of draws."""
    explained: bool = False
    """A simpler sample fails in the same way."""
    inner: tuple[str, ...] = ()
    """The other routed ops that the call reaches."""
    asks_for: frozenset[str] = frozenset()
    replayed: bool = False
    """`fast-launch` replayed the call too, and gave the same bits."""
    repaired: bool = False
    """A repair took the call."""
    compiled: bool = False
    """It went through `torch.compile`."""
    ran_on: Place | None = None
    retest: bool = False
    died: bool = False

    @property
    def failure_kind(self) -> tuple[Symptom | None, str]:
        """A key that is equal for failures which differ only in their figures."""
        figures = r"\(.*?\)|\[.*?\]|-?\d[\d.e+-]*|, such as .*"
        return self.symptom, re.sub(figures, "", self.detail)[:80]

    def meets(self, condition: Condition) -> bool:
        return condition.clauses <= self.facts


def failing(mismatch: Mismatch) -> dict[str, Any]:
    """The fields of a trial that has this mismatch."""
    return {
        "verdict": "failed",
        "symptom": "wrong-result",
        "detail": mismatch.text,
        "mismatch": mismatch,
        "statistical": mismatch.kind in ("draws", "distribution", "repeats", "seed"),
    }
