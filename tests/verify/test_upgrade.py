"""An upgrade, from activation to acceptance, on an altered copy of the installed FlagGems."""

import json
import shutil
import warnings

import pytest
import support

import flagreg
from flagreg.review.results.verify import OpResult
from flagreg.rules import installed
from flagreg.rules.check import check
from flagreg.tools.verify.reviewing import is_shown

OWN = "runtime/backend/_enflame/gcu300/ops"
OVERLAY = 'schema = 1\nextends = "gcu300"\n'
PROGRAM = """
    import json, warnings, torch, flagreg
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", flagreg.FlagregWarning)
        act = flagreg.activate("my.toml", simulate=True, record=True, strict=True)
    n, x = torch.arange(4, dtype=torch.int32), torch.arange(6.0).to(act.device).requires_grad_()
    assert torch.equal((~n.to(act.device)).cpu(), ~n)
    assert x.detach().isinf().tolist() == [False] * 6
    x[1:5].sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 1, 1, 0]
    ours = [str(w.message) for w in caught if w.category is flagreg.FlagregWarning]
    print(json.dumps([ours, {c["op"]: [c["via"], *c["why"]] for c in act.usage()["calls"]}]))
"""


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.long
def test_an_upgrade_fails_closed_until_verify_accepts_it(tmp_path):
    root = shutil.copytree(installed.root("flag_gems"), tmp_path / "site" / "flag_gems")
    edit(root / OWN / "bitwise_not.py", "return ~x", "return x")
    edit(root / OWN / "isnan.py", "GEMS ISNAN", "harmless")
    edit(root / OWN / "isinf.py", "import logging", "import logging  # only a comment")
    shutil.copy(root / "ops/slice_backward.py", root / OWN)
    with (root / OWN / "__init__.py").open("a") as file:
        file.write("from .slice_backward import slice_backward\n")
    (tmp_path / "my.toml").write_text(OVERLAY)
    env = support.on_path(root.parent) | {"XDG_CACHE_HOME": str(tmp_path / "cache")}

    result = support.python(PROGRAM, env=env, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (warning,), places = json.loads(result.stdout)
    assert warning.startswith("4 FlagGems kernels are unreviewed")
    assert places["bitwise_not.default"] == ["vendored", "unreviewed"]
    assert places["isinf.default"] == ["provider"]

    command = warning.partition("Run: flagreg ")[2].split()
    options = ["--ops", "bitwise_not.default,isnan,isinf", "--workers", "1", "--json"]
    result = support.flagreg(*command, *options, env=env, cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    results = json.loads(result.stdout)
    statuses = {key: op["status"] for key, op in results["ops"].items()}
    assert statuses == {"bitwise_not.default": "failed", "isnan.default": "passed"}
    assert results["unreviewed"] == ["bitwise_not.default"]
    manifest = check(tmp_path / "my.toml").manifest
    assert list(manifest.lock.releases[-1].kernels) == ["isnan.default"]
    assert manifest.exclusions[-1].spec.ops == ("bitwise_not.default",)


@pytest.fixture
def locked(simulator, tmp_path, monkeypatch):
    """Writes an overlay on gcu300 itself. No cache can hide a digest that is worked out."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def locked(body=""):
        (path := tmp_path / "my.toml").write_text(OVERLAY + body)
        return path

    return locked


def test_a_reviewed_build_is_not_parsed_and_gives_no_warning(locked, monkeypatch):
    from flagreg.providers.digests import kernels, module

    monkeypatch.delattr(kernels, "_bundled")  # the lock alone must do, as for a vendor's build
    monkeypatch.delattr(module, "statements")
    with warnings.catch_warnings():
        warnings.simplefilter("error", flagreg.FlagregWarning)
        flagreg.activate(locked(), simulate=True, strict=True).close()


def test_a_digest_that_is_edited_in_a_lock_is_not_taken_for_the_installed_one(locked, tmp_path):
    configs = shutil.copytree(support.ROOT / "configs", tmp_path / "configs")
    digest = check("gcu300").table.routes["neg.default"].row.digest
    edit(configs / "gcu300.lock", digest, "0" * len(digest))
    with pytest.warns(flagreg.FlagregWarning, match="1 FlagGems kernel is unreviewed"):
        flagreg.activate(configs / "gcu300.toml", simulate=True, strict=True).close()


def test_a_kernel_that_a_program_puts_in_the_table_is_unreviewed(locked, plant):
    import torch

    def neg(x):
        return x

    plant("neg", neg)

    def negated(mode, **options):
        path = locked(f'[provider]\nunreviewed = "{mode}"')
        with flagreg.activate(path, simulate=True, **options):
            return torch.ones(1).to("flagos").neg().item()

    with pytest.warns(
        flagreg.FlagregWarning, match="1 FlagGems kernel is unreviewed.*all the same"
    ):
        assert negated("register") == 1
    with pytest.raises(flagreg.ActivationError, match="1 FlagGems kernel is unreviewed"):
        negated("error")


@pytest.mark.parametrize(
    ("result", "is_routed", "expected"),
    [
        (OpResult(status="passed", passed=9, repaired=3), True, True),
        (OpResult(status="passed", passed=9, repaired=9), True, False),
        (OpResult(status="passed", passed=9, repaired=9), False, True),
        (OpResult(status="untested", passed=1), True, False),
    ],
)
def test_only_a_pass_on_its_own_kernel_is_accepted(result, is_routed, expected):
    assert is_shown(result, is_routed=is_routed) == expected
