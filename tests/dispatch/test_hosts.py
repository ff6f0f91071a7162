"""A program that enables FlagGems itself, before or after activation."""

import pytest
import torch
from support import exclude, launches, left_the_device, places

import flagreg
from flagreg.compat import libraries, ops
from flagreg.providers.flag_gems import hosts


@pytest.fixture
def gems(simulator):
    import flag_gems

    yield flag_gems
    libraries.empty(flag_gems.aten_lib)
    hosts._registrars.clear()
    flag_gems.current_work_registrar = None


@pytest.fixture
def activate(gems, activate):
    """Closes its activations before `gems` clears up."""
    return activate


def on_flaggems(act):
    """Which of three ops reach FlagGems through the manifest. All must be right."""
    before, x = places(act), torch.linspace(-1, 1, 4)
    for function in (torch.abs, torch.neg, torch.cos):
        torch.testing.assert_close(function(x.to("flagos")).cpu(), function(x))
    assert act.audit() == []
    return {op.partition(".")[0] for op, via, *_ in places(act) - before if via == "provider"}


def is_stock(key):
    return "flag_gems" in ops.op(key).owner("PrivateUse1")


@pytest.mark.parametrize("host_first", [False, True])
def test_enable_leaves_the_manifest_in_force_and_resumes_after_it(gems, activate, host_first):
    if host_first:
        gems.enable(unused=["neg"])
    act = activate(exclude("abs"))
    if not host_first:
        gems.enable(unused=["neg"])
    assert on_flaggems(act) == {"cos"}
    assert ("neg.default", "cpu", "left-out") in places(act)
    assert "cos" in gems.all_registered_ops()
    act.close()
    assert [is_stock(f"{name}.default") for name in ("abs", "neg", "cos")] == [True, False, True]


def test_calls_add_up_and_an_op_named_as_unused_stays_out(gems, activate):
    gems.only_enable(include=["neg"])
    gems.only_enable(include=["abs"])
    act = activate()
    assert on_flaggems(act) == {"abs", "neg"}
    with gems.use_gems(exclude=["neg"]):
        assert on_flaggems(act) == {"abs", "cos"}
    assert on_flaggems(act) == {"abs", "neg"}


def test_use_gems_may_begin_before_the_activation_and_end_inside_it(gems, activate):
    with gems.use_gems(include=["abs", "neg"]):
        act = activate(exclude("abs"))
        assert on_flaggems(act) == {"neg"}
    assert on_flaggems(act) == {"neg", "cos"}
    act.close()
    assert not is_stock("neg.default")


def test_a_library_that_holds_other_kernels_too_is_left_whole(gems, activate):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("frac", lambda x: x, "PrivateUse1")
        gems.only_enable(lib=library, include=["neg"])
        with pytest.raises(flagreg.ActivationError, match=r"remove the call to enable\(\)"):
            activate()
        assert libraries.names(library) == {"frac", "neg"}


def test_a_host_that_enabled_flaggems_too_early_for_a_patch_is_told_how_not_to(
    gems, activate, monkeypatch
):
    gems.only_enable(include=["neg"])
    monkeypatch.setattr(gems, "device", "gcu")
    with pytest.raises(flagreg.ActivationError, match=r"too late.*FLAGOS_DISABLE_FLAGGEMS_PY=1"):
        activate()


def lazily(x):
    import flag_gems

    return flag_gems.ops.abs(x)


def through_a_helper(x):
    return lazily(x)


def wrapped(function):
    return lambda *args, **kwargs: function(*args, **kwargs)


@pytest.mark.parametrize("policy", ["keep", "override"])
@pytest.mark.parametrize("how", ["itself", "wrapped", "lazily", "through_a_helper"])
def test_an_exclusion_holds_for_a_kernel_that_the_host_borrowed(gems, activate, how, policy):
    kernel = {"itself": gems.abs, "wrapped": wrapped(gems.abs)}.get(how) or globals()[how]
    with torch.library._scoped_library("aten", "IMPL") as host:
        host.impl("abs", kernel, "PrivateUse1")
        host.impl("neg", gems.neg, "PrivateUse1")
        body = f'[provider]\nexisting-kernels = "{policy}"\n{exclude("abs")}'
        with activate(body) as act, launches() as names:
            assert on_flaggems(act) == {"neg", "cos"}
            assert "abs.default" in left_the_device(act)
        assert not any("abs" in name for name in names)


def test_torch_fls_file_says_which_of_its_kernels_are_flaggems(activate, tmp_path, monkeypatch):
    (tmp_path / "base.conf").write_text("abs = gcu\nneg = gcu\ncos = flaggems\n")
    (path := tmp_path / "gcu.conf").write_text("include base.conf\nabs = flaggems  # gcu\n")
    monkeypatch.setenv("FLAGOS_BACKEND_CONFIG", str(path))
    monkeypatch.setenv("FLAGOS_OP_cos", "gcu")
    fast = '[[patch]]\nname = "fast-launch"\nreason = "It must not call the kernel either."\n'
    with torch.library._scoped_library("aten", "IMPL") as host:
        for name in ("abs", "neg", "cos"):
            host.impl(name, lambda x: x, "PrivateUse1")
        with activate(exclude("abs", "neg", "cos") + fast, record=False):
            x = torch.tensor([-2.0]).to("flagos")
            for _ in range(4):
                assert (x.abs().item(), x.neg().item(), x.cos().item()) == (2, -2, -2)
