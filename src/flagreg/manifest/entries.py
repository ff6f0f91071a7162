"""The models of exclusions, supplies and drops, and the rationale that patches share with them."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StrictStr, model_validator

from flagreg.manifest.base import Id, Model, NonEmpty, Reason, invalid
from flagreg.manifest.conditions import When
from flagreg.manifest.dates import Day, DayOrNumber
from flagreg.manifest.repairs import Remedies
from flagreg.manifest.versions import Versions

Symptom = Literal["wrong-result", "compile-error", "raises", "abort", "hang", "slow"]
Subject = Literal["chip", "kernel"]
Probe = Literal["exact-multiples", "int64-fill"]


def _link(value: str) -> str:
    if not value.startswith(("https://", "http://")):
        raise invalid(f"`{value}` is not a link", "give an address that starts with https://")
    return value


class Evidence(Model):
    """How a defect is known."""

    status: Literal["reported", "reproduced", "simulated"] = Field(
        description="`reported` by someone else, `reproduced` on hardware, or `simulated`."
    )
    url: Annotated[StrictStr, AfterValidator(_link)] | None = None
    where: NonEmpty | None = Field(None, description="The hardware and versions it was seen on.")
    probe: Probe | None = Field(None, description="The samples that `verify` retests it with.")
    date: DayOrNumber | None = Field(None, description="The day that it was last seen.")

    @model_validator(mode="after")
    def _reproduced_somewhere(self) -> "Evidence":
        if self.status == "reproduced" and self.where is None:
            raise invalid(
                "reproduced evidence does not say where",
                'add where = "H100, torch 2.11.0, flag_gems 5.0.2"',
            )
        return self

    def __str__(self) -> str:
        place = f" {'with' if self.status == 'simulated' else 'on'} {self.where}"
        parts = [
            self.status + place * bool(self.where),
            self.date.isoformat() if self.date else None,
            self.url,
            self.probe and f"probe {self.probe}",
        ]
        return ", ".join(filter(None, parts))


class Owned(Model):
    """An entry that someone may answer for."""

    owner: NonEmpty | None = Field(None, description="Who to ask: a person, a team or an address.")
    review_by: Day | None = Field(None, description="After this day, `flagreg check` warns.")

    def upkeep(self) -> dict[str, str]:
        """Those of `owner` and `review-by` that are set, as text."""
        keys = {"owner": self.owner, "review-by": self.review_by}
        return {key: str(value) for key, value in keys.items() if value}


class Justified(Owned):
    """An entry with a rationale."""

    id: Id | None = Field(None, description="Names the entry in reports, and for [[drop]].")
    reason: Reason
    versions: Versions = Versions()
    evidence: Evidence | None = None

    @property
    def handle(self) -> str | None:
        """What [[drop]] calls this entry."""
        return self.id


class Exclusion(Justified):
    """Ops, or some calls to them, that are kept off FlagGems' kernels."""

    ops: tuple[StrictStr, ...] = Field(
        min_length=1, description="aten names: `sort` is a family, `sort.stable` one overload."
    )
    repairs: Literal["always"] | None = Field(
        None, description="Use `instead` even where the device has a kernel of its own."
    )
    kernels: Literal["all", "generic"] | None = Field(
        None, description="Whether it holds for a vendor's own kernels. The file has a default."
    )
    about: Subject | None = Field(
        None, description="One about the chip holds in compiled code too. The file has a default."
    )
    symptom: Symptom | None = None
    when: When | None = Field(None, description="Leave this out to exclude every call.")
    instead: Remedies = Field(
        (), description="Remedies to try in order, before the previous kernel."
    )


class Supply(Justified):
    """Remedies for ops that FlagGems has no kernel for, and for calls whose kernel raises."""

    ops: tuple[StrictStr, ...] = Field(
        (), description="aten names. Leave this out for all the ops of the kernel in `instead`."
    )
    instead: Remedies = Field(min_length=1, description="Remedies to try in order.")


class Drop(Owned):
    """Removes an inherited exclusion, supply, patch or kernel, or some of an entry's ops."""

    id: Id
    ops: tuple[StrictStr, ...] = Field(
        (), min_length=1, description="aten names. Leave this out to drop the whole entry."
    )
    reason: Reason
