"""Registration, undoing it, and doing it more than once."""

import gc
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
import torch.nn.functional as F
from support import drop, exclude, isolated, python

import flagreg
from flagreg.compat import ops
from flagreg.compat.registration import Registrations, is_ours
from flagreg.dispatch import router
from flagreg.rules import inventory
from flagreg.rules.check import check
from flagreg.rules.conditions import ALWAYS


def owners():
    keys = inventory.load().table("enflame/gcu300").keys() & ops.schemas().keys()
    at = ("PrivateUse1", "AutogradPrivateUse1")
    return {(key, where): ops.op(key).owner(where) for key in keys for where in at}


def gelu():
    x = torch.randn(8)
    torch.testing.assert_close(F.gelu(x.to("flagos")).cpu(), F.gelu(x))


def test_importing_flagreg_changes_nothing():
    source = """
        import os, sys
        before = dict(os.environ)
        import flagreg
        assert not {"torch", "triton", "pydantic"} & set(sys.modules)
        assert flagreg.activate and "torch" not in sys.modules and os.environ == before
    """
    assert python(source).returncode == 0


def test_a_routed_op_runs_on_flaggems(activate):
    act = activate()
    gelu()
    assert (act.active, act.reason, act.device) == (True, None, torch.device("flagos"))
    assert act.stats()["gelu.default"] == {"kernel": 1, "diverted": 0}
    assert act.audit() == []


def test_an_excluded_op_is_never_registered(activate):
    before = ops.op("gelu.default").owner("PrivateUse1")
    activate(exclude("gelu"), record=False)
    assert ops.op("gelu.default").owner("PrivateUse1") == before
    act = activate(exclude("gelu"))
    gelu()
    assert "gelu.default" not in act.stats()


def test_the_report_says_what_ran_where_and_why(activate):
    act = activate(exclude("abs") + exclude("neg", when="rank = 1", more='id = "vectors"'))
    x = torch.ones(3).to("flagos")
    F.gelu(x), x.abs(), x.neg(), x.frac()
    head, *rows = (" ".join(line.split()) for line in act.report().split("\n"))
    assert head.startswith("overlay on the simulator (flagos): 1 call ran on FlagGems, 1 diverted")
    assert "gelu.default 1 FlagGems vendor kernel gcu300.ops.gelu:gelu" in rows
    assert "neg.default 1 diverted excluded (vectors) when an input's rank is 1" in rows
    assert "abs.default 1 host excluded (overlay.toml:3): Gives the wrong result." in rows
    assert "frac.out 1 host FlagGems has no kernel" in rows


def test_without_record_nothing_is_counted(activate):
    act = activate(record=False)
    gelu()
    assert act.stats() == {}
    assert "record=True" in act.report()


def test_closing_restores_the_dispatcher_and_keeps_the_counts(activate):
    before = owners()
    with activate() as act:
        assert owners() != before
        gelu()
    gelu()
    act.close()
    assert owners() == before
    assert (act.active, act.reason, act.stats()["gelu.default"]["kernel"]) == (False, "closed", 1)


def test_an_activation_outlives_its_handle(simulator):
    flagreg.activate("gcu300", simulate=True)
    gc.collect()
    assert is_ours(ops.op("gelu.default").owner("PrivateUse1"))
    flagreg.dispatch.activation._open[-1].close()


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failure_part_way_rolls_back(activate, monkeypatch, error):
    before, event, add = owners(), torch.flagos.Event, Registrations.add

    def fail_at_mm(self, op, *args, **kwargs):
        if op.key == "mm.default":
            raise error("no room")
        add(self, op, *args, **kwargs)

    monkeypatch.setattr(Registrations, "add", fail_at_mm)
    with pytest.raises(
        flagreg.ActivationError if error is RuntimeError else error, match="no room"
    ):
        activate()
    assert owners() == before
    assert torch.flagos.Event is event
    assert not hasattr(torch, "gcu")


def test_a_failed_activation_leaves_the_one_before_in_effect(activate):
    first = activate()
    with pytest.warns(flagreg.FlagregWarning, match="cannot activate") as caught:
        second = activate('[provider]\narch = "gcu400"', strict=False)
    assert sum("cannot activate" in str(warning.message) for warning in caught) == 1
    assert (second.active, second.device) == (False, torch.device("cpu"))
    assert "not gcu400" in second.reason
    assert first.audit() == []


def test_activating_twice_shares_the_registrations(activate):
    first = activate()
    gelu()
    second = activate()
    gelu()
    first.close()
    gelu()
    assert [act.stats()["gelu.default"]["kernel"] for act in (first, second)] == [2, 2]


def test_the_latest_manifest_wins_and_the_earlier_resumes(activate):
    outer = activate()
    with activate(exclude("gelu")):
        gelu()
        assert outer.audit() == ["a later activation is in effect"]
    gelu()
    assert outer.stats()["gelu.default"]["kernel"] == 1


def test_calls_from_several_threads_are_all_right_and_all_counted(activate):
    act = activate(exclude("add", when="rank = 2"))

    def work(number):
        for shape in ((4,), (2, 2)) * 5:
            x = torch.full(shape, float(number))
            assert torch.equal((x.to(f"flagos:{number % 2}") + number).cpu(), x * 2)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))
    assert act.stats()["add.Tensor"] == {"kernel": 40, "diverted": 40}


def test_activating_and_closing_from_several_threads(simulator):
    before = owners()

    def work(_):
        with flagreg.activate("gcu300", simulate=True, strict=True) as act:
            gelu()
            return act.audit()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [[]] * 8
    assert owners() == before


@pytest.mark.parametrize("later", [0, 20])
def test_closing_while_another_thread_is_inside_a_kernel(activate, plant, later):
    entered, closed = threading.Event(), threading.Event()

    def slow_abs(x):
        entered.set()
        assert closed.wait(30)
        return x

    plant("abs", slow_abs)
    act, x = activate(), torch.ones(2).to("flagos")
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(torch.abs, x)
        assert entered.wait(30)
        act.close()
        for _ in range(later):
            Registrations().close()
        gc.collect()
        closed.set()
    assert call.result().tolist() == [1, 1]


@isolated
def test_a_kernel_outlives_any_number_of_closings_and_what_it_holds_does_not():
    op, x, stop = ops.op("neg.default"), torch.ones(2), threading.Event()
    sys.setswitchinterval(1e-5)

    def call():
        while not stop.is_set():
            assert x.neg().tolist() == [-1, -1]

    kernels = weakref.WeakSet()
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(call) for _ in range(2)]
        for _ in range(300):
            with closing(Registrations()) as registrations:
                kernel = router.first_that_holds([(ALWAYS, op.previous("CPU"))], op, None)
                kernels.add(kernel)
                registrations.add(op, "CPU", kernel, with_keyset=True)
                time.sleep(0.001)
        stop.set()
    assert [each.result() for each in calls] == [None, None]
    assert list(kernels) == [kernel]


def test_activations_that_differ_only_in_their_patches_are_not_shared(activate):
    own = [e.label for e in check("gcu300").manifest.exclusions if e.origin.startswith("gcu300")]
    body = '[provider]\non-error = "raise"\n' + "".join(map(drop, own))
    first, x = activate(body), torch.arange(3).to("flagos")
    second = activate(body, exclusions=False)
    x.abs()
    assert first.patches.keys() - second.patches.keys() == {"portable-arithmetic"}
    assert second.stats()["abs.default"] == {"kernel": 1, "diverted": 0}


def test_the_audit_sees_another_librarys_kernel(activate):
    act = activate()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("gelu", lambda x: x, "PrivateUse1", allow_override=True)
        (problem,) = act.audit()
    assert problem.startswith("gelu.default is registered, but on PrivateUse1 has")
    assert act.audit() == []


@pytest.mark.parametrize(("policy", "kept"), [("keep", True), ("override", False)])
def test_the_hosts_own_kernels(activate, policy, kept):
    with torch.library._scoped_library("aten", "IMPL") as host:
        host.impl("neg", lambda x: x, "PrivateUse1")
        with activate(f'[provider]\nexisting-kernels = "{policy}"'):
            assert torch.ones(1).to("flagos").neg().item() == (1 if kept else -1)
        assert torch.ones(1).to("flagos").neg().item() == 1


def test_no_exclusions(activate):
    act = activate(exclude("gelu"), exclusions=False)
    gelu()
    assert act.stats()["gelu.default"]["kernel"] == 1


def test_version_ranges_are_held_against_what_is_installed(activate, monkeypatch):
    monkeypatch.setattr(sys.modules["flag_gems"], "__version__", "5.4.0")
    act = activate(exclude("gelu", more='versions = { flag_gems = "<5.4" }'))
    gelu()
    assert act.stats()["gelu.default"]["kernel"] == 1


def test_any_distribution_and_a_partial_drop_reach_the_router(activate):
    lapsed = exclude("gelu", more='versions = { PyTest = "<1" }')
    kept = exclude("erf", more='versions = { not-installed = "<1" }')
    act = activate(lapsed + kept + drop("factories") + 'ops = ["ones"]')
    gelu()
    torch.ones(2, device=act.device).erf()
    ran = {key for key, counts in act.stats().items() if counts["kernel"]}
    assert ran & {"gelu.default", "ones.default", "erf.default"} == {"gelu.default", "ones.default"}


def test_an_invalid_manifest_raises_even_when_not_strict(overlay):
    with pytest.raises(flagreg.ManifestError, match="gleu"):
        flagreg.activate(overlay(exclude("gleu")))


class TestRowsOfFlagGems53:
    def test_a_condition_may_be_none(self, activate, plant):
        plant("abs", lambda x: x, None)
        plant("neg", lambda x: x, lambda: False)
        act, x = activate(), torch.ones(1).to("flagos")
        x.abs(), x.neg()
        assert list(act.stats()) == ["abs.default"]

    def test_an_autograd_key_lets_the_function_supply_the_gradient(self, activate, plant):
        plant("abs", lambda x: x * 3, None, ("Autograd",))
        activate()
        for device, gradient in (("flagos", 3), ("cpu", 1)):
            x = torch.ones(1).to(device).requires_grad_()
            x.abs().backward()
            assert x.grad.item() == gradient

    def test_a_shared_key_serves_this_device_alone(self, activate, plant):
        seen = []
        plant("sin", lambda x: seen.append(x.is_conj()) or x.clone(), None, ("Conjugate",))
        activate()
        z = torch.tensor([1 + 2j])
        assert torch.equal(z.conj().sin(), z.conj().resolve_conj().sin())
        z.to("flagos").conj().sin()
        assert seen == [True]
