"""What each release offered still works. Commits 87fd441 and 413451d wrote the files under stored/.

A release may add to these. It may change only what CHANGELOG.md tells users, so never edit them.
"""

import json
import shutil
from pathlib import Path

import pytest
import support
import surface

import flagreg
from flagreg.review.results import verify as results
from flagreg.review.results.diagnose import Diagnosis
from flagreg.review.results.tune import Tuning
from flagreg.review.results.usage import Usage
from flagreg.review.results.warm import Index
from flagreg.rules import inventory
from flagreg.rules.check import check
from flagreg.testing.samples import call_file

STORED = Path(__file__).with_name("stored")
ANNOUNCED = {
    ("flagreg run", "--strict"): {"default": "True"},
    ("flagreg tune", "argument 2"): {"required": False},
}


def stored(name):
    return json.loads((STORED / f"{name}.json").read_text())


def lost(old, new, path=""):
    """The places in `old` that `new` lacks or has changed. An object may gain fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(key, value, new.get(key, KeyError)) for key, value in old.items()]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = list(zip(range(len(old)), old, new, strict=True))
    else:
        return [] if old == new else [f"{path}: {old!r} became {new!r}"]
    return [place for key, a, b in pairs for place in lost(a, b, f"{path}/{key}")]


@pytest.fixture
def folder(tmp_path):
    """The manifests are stored as .txt, so that `check --all` does not take them for ours."""
    copy = shutil.copytree(STORED, tmp_path / "stored")
    for path in copy.glob("*.txt"):
        path.rename(path.with_suffix(""))
    return copy


def test_the_comparison_allows_additions_and_nothing_else():
    old = {"a": [{"b": None}], "c": 1}
    assert lost(old, {"a": [{"b": None, "new": 2}], "c": 1, "new": 3}) == []
    assert [place.split(":")[0] for place in lost(old, {"a": [{}], "c": 2})] == ["/a/0/b", "/c"]


@pytest.mark.slow  # some of the names import torch
@pytest.mark.parametrize("name", stored("python"))
def test_python_names_and_signatures(name):
    def without_new_options(parameters, released):
        return [p for p in parameters if p in released or p[2] is None]

    assert name in flagreg.__all__
    old, new = stored("python")[name], surface.python_name(name)
    if "parameters" in old:
        assert without_new_options(new["parameters"], old["parameters"]) == old["parameters"]
    else:
        assert set(old["bases"]) <= set(new["bases"])
        assert lost(old["members"], new["members"]) == []


@pytest.mark.parametrize("name", stored("commands"))
def test_commands_and_flags(name):
    old, new = stored("commands")[name], dict(surface.commands())[name]
    assert [key for key in new if key not in old and new[key]["required"]] == []
    for key, parameter in old.items():
        choices = [choice for choice in new[key]["choices"] if choice in parameter["choices"]]
        assert new[key] | {"choices": choices} == parameter | ANNOUNCED.get((name, key), {})


@pytest.mark.parametrize("name", stored("ids"))
def test_an_overlay_that_drops_each_bundled_entry_still_opens(tmp_path, name):
    old, path = stored("ids")[name], tmp_path / "overlay.toml"
    path.write_text(f'schema = 1\nextends = "{name}"\n{"".join(map(support.drop, old["entries"]))}')
    manifest = check(path).manifest
    assert {entry.label for entry in manifest.entries}.isdisjoint(old["entries"])
    assert {kernel.label for kernel in manifest.kernels} >= set(old["kernels"])
    assert {workspace.name for workspace in manifest.workspaces} >= set(old["workspaces"])


def test_a_manifest_an_inventory_and_a_provenance_record_open(folder):
    assert support.flagreg("check", "overlay.toml", cwd=folder).stdout == "overlay.toml: ok\n"
    (folder / "vendor" / "acme" / "linear.py").write_text("def forward(): ...")
    assert support.flagreg("check", "overlay.toml", cwd=folder).returncode == 1


@pytest.mark.parametrize(
    "command", ["plan manifest.toml --json", "diff manifest.toml overlay.toml --json"]
)
def test_the_same_files_give_the_same_json(folder, command):
    printed = json.loads(support.flagreg(*command.split(), cwd=folder).stdout)
    assert lost(stored(command.split()[0]), printed) == []


def test_a_lock_with_no_envelopes_opens_and_its_kernels_get_the_bundled_ones(tmp_path):
    shutil.copy(STORED / "amd.toml.txt", tmp_path / "amd.toml")
    shutil.copy(STORED / "amd.lock", tmp_path)
    table = check(tmp_path / "amd.toml", inventory.BUNDLED).table
    routed = {key: route.envelope for key, route in table.routes.items() if route.routed}
    assert {key: rule.origin for key, rule in routed.items()} == {"neg.default": "bundled"}
    assert "strided" in routed["neg.default"].tested.passed


def test_an_inventory_is_written_back_whole():
    written = inventory.load(STORED / "inventory.json").dumps()
    assert lost(stored("inventory"), json.loads(written)) == []


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("results", results.Results),
        ("placed", results.Results),  # it also says where each dtype ran
        ("diagnosis", Diagnosis),
        ("tuning", Tuning),
        ("usage", Usage),
        ("warm/index", Index),
    ],
)
def test_each_tools_results_open_and_keep_their_fields(name, model):
    written = model.model_validate(stored(name)).model_dump_json()
    assert lost(stored(name), json.loads(written)) == []


def test_recorded_calls_are_written_back_whole(tmp_path):
    call_file.write(tmp_path / "calls.jsonl", call_file.read_all([STORED / "calls.jsonl"]))
    old, new = (
        [*map(json.loads, (folder / "calls.jsonl").read_text().splitlines())]
        for folder in (STORED, tmp_path)
    )
    assert lost(old, new) == []


def test_the_same_results_give_the_same_matrix():
    matrix = json.loads(support.flagreg("matrix", STORED / "placed.json", "--json").stdout)
    matrix["ops"] = [row for row in matrix["ops"] if row["op"].startswith("neg")]  # as is stored
    assert lost(stored("matrix"), matrix) == []


def test_commands_read_stored_results():
    merged = support.flagreg("merge", STORED / "results.json", "--json")
    assert lost(stored("results"), json.loads(merged.stdout)) == []


def test_the_bundled_inventory_is_where_a_diff_looks_in_earlier_commits():
    assert inventory.BUNDLED.parts[-3:] == ("flagreg", "ops", "inventory.json")
