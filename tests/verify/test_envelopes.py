"""How a kernel's envelope is learnt, and which calls it then gets."""

import pytest
import torch
from support import ROOT, flagreg

from flagreg.manifest.lock import Verdicts
from flagreg.review.results.verify import OpResult
from flagreg.rules import precautions
from flagreg.rules.check import check
from flagreg.testing.trial import Trial
from flagreg.tools.verify.worker.envelopes import Learner


def trial(forms, verdict="passed", **more):
    dtype, *others = forms.split()
    fields = {"id": forms, "key": "neg.default", "call": forms, "dtype": dtype, "kinds": others}
    return Trial(**fields, forms=frozenset(forms.split()), verdict=verdict, **more)


ORDINARY = trial("float32")


def learnt(*trials, recorded=None):
    learner = Learner(recorded or Verdicts(passed=()))
    passes = [each for each in (ORDINARY, *trials) if each.verdict == "passed"]
    for each in trials:
        if each.verdict == "failed":
            simpler = [other for other in passes if other.forms < each.forms]
            assert learner.blame(each, simpler, ORDINARY)
    found = learner.result([ORDINARY, *trials], OpResult(status="passed"))
    return set(found.passed) - {"refused"}, set(found.failed)


def test_a_failure_is_blamed_on_what_a_passing_call_lacks():
    trials = trial("int32"), trial("float32 empty"), trial("int32 strided", "failed")
    assert learnt(*trials) == ({"float32", "int32", "empty"}, {"strided"})


def test_no_envelope_hides_a_failure_of_a_plain_call():
    assert not Learner(Verdicts(passed=())).blame(trial("float32", "failed"), [], ORDINARY)


def test_an_empty_call_or_a_repaired_one_proves_nothing_of_a_dtype():
    assert learnt(trial("int8 empty"), trial("bool", repaired=True)) == ({"float32"}, set())


def test_a_form_that_has_failed_is_not_let_in_by_a_lucky_run():
    recorded = Verdicts(passed=("float32", "bool"), failed=("strided",))
    assert learnt(trial("float32 strided"), recorded=recorded) == ({"float32", "bool"}, {"strided"})


def test_a_kernel_with_no_record_gets_plain_float32_calls_alone(activate, monkeypatch):
    monkeypatch.setattr(precautions.Envelopes, "_recorded", lambda *_: None)
    x = torch.randn(4, 6)
    calls = [x, x.t(), x.half(), x.int(), x[0, 0], x[:0], x[:, :1].expand(4, 6)]
    activation = activate()
    for number, values in enumerate(calls):
        there = torch.empty(32, dtype=values.dtype, device=activation.device)
        there[:24].copy_(x.to(values.dtype).flatten())
        view = there.as_strided(values.shape, values.stride())
        assert torch.equal(view.abs().cpu(), values.abs())
        assert activation.stats()["abs.default"]["diverted"] == number


@pytest.mark.parametrize("name", ["gcu300", "gfx950", "sm90", "sm90-bare"])
def test_every_routed_kernel_of_a_bundled_manifest_has_its_own_record(name):
    routes = check(name).table.routes.values()
    assert {route.envelope.origin for route in routes if route.routed} == {"lock"}


def test_the_bundled_manifests_stay_short_enough_to_review():
    texts = [path.read_text() for path in (ROOT / "configs").rglob("*.toml")]
    assert sum(text.count("\n[[exclude]]") for text in texts) <= 140
    assert len(check("gcu300").manifest.sources) <= 4
    assert len(flagreg("explain", "gcu300", "add").stdout.splitlines()) <= 40
