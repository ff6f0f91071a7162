"""The docs' examples are run as they are written."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, execute, flagreg, python

from flagreg import activate
from flagreg.manifest.runtime import REQUIRED
from flagreg.rules import envelope
from flagreg.rules.check import check

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.mark.long
def test_the_guide_takes_a_vendor_from_init_to_a_model_on_the_device(tmp_path):
    page = "docs/adding-a-vendor.md"
    (tmp_path / "train.py").write_text(*blocks(page, "python"))
    setup = f'set -e; flagreg() {{ "{sys.executable}" -m flagreg "$@"; }}\n'
    renamed = (f"-Dtoy{name}=acme{name}" for name in REQUIRED)
    source = ROOT / "tests" / "runtime" / "toy.c"
    built = execute(
        "cc", "-shared", "-fPIC", "-DLEAST", *renamed, source, "-o", "libacme.so", cwd=tmp_path
    )
    assert built.returncode == 0, built.stderr
    env = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "LD_LIBRARY_PATH": str(tmp_path),
    }
    steps = [
        execute("bash", "-c", setup + block, cwd=tmp_path, env=env, timeout=600)
        for block in blocks(page, "sh")
    ]
    assert [step.returncode for step in steps] == [0] * 5, [s.stderr for s in steps]
    _, day_one, compiled, gate, verified = steps
    assert blocks(page, "toml")[0] in (tmp_path / "acme.toml").read_text()
    assert "It trains" in day_one.stdout
    assert "Triton has no driver for acme" in day_one.stderr
    assert "nan-dropped" in compiled.stdout.partition("relu.default\n")[2]
    assert without_figures(blocks(page, "text")[0]) in without_figures(compiled.stderr)
    assert "It trains" in gate.stdout
    assert "2 right on the device" in " ".join(verified.stdout.split())
    assert '"zero_.default".passed' in (tmp_path / "acme.lock").read_text()
    assert "\nzero_.default,,flaggems," in (tmp_path / "matrix.csv").read_text()


def without_figures(text):
    return re.sub(r"[\d.]+ m?s\b|\d+|\s", "", text)


@pytest.mark.parametrize(
    "page",
    [
        "docs/activation.md",
        "docs/kernels.md",
        pytest.param("docs/compile.md", marks=pytest.mark.long),
    ],
)
def test_the_python_example_prints_what_it_says(page):
    source = blocks(page, "python")[0]
    assert python(source).stdout == source.rpartition("  # ")[2]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("manifest", "kernels", "repairs", "runtime", "compile")),
    ],
)
def test_the_first_overlay_is_valid(tmp_path, page):
    (tmp_path / "my.toml").write_text(blocks(page, "toml")[0])
    assert check(tmp_path / "my.toml").problems == ()


def test_the_kernel_and_workspace_examples_are_valid(tmp_path):
    (folder := tmp_path / "vendor" / "my_kernels").mkdir(parents=True)
    (folder / "attention.py").write_text("def forward(): ...")
    text = "".join(blocks("docs/kernels.md", "toml")[2:4])
    (tmp_path / "my.toml").write_text(text)
    assert [problem.severity for problem in check(tmp_path / "my.toml").problems] == ["unrecorded"]


def test_the_fix_for_one_op_works(simulator, tmp_path):
    import torch

    (folder := tmp_path / "vendor" / "fixes").mkdir(parents=True)
    source, table = blocks("docs/repairs.md", "python")[0], blocks("docs/repairs.md", "toml")[2]
    assert len((source + table).splitlines()) < 30
    (folder / "erf.py").write_text(source)
    (tmp_path / "my.toml").write_text(f'schema = 1\nextends = "gcu300"\n{table}')
    with pytest.warns(Warning, match="provenance"):
        act = activate(tmp_path / "my.toml", simulate=True, record=True, strict=True)
    with act:
        x = torch.randn(5)
        torch.testing.assert_close(x.to(act.device).erf_().cpu(), x.erf())
    assert [call["via"] for call in act.usage()["calls"]] == ["vendored"]


def test_the_diff_example_is_real_output(tmp_path):
    new = shutil.copytree(ROOT / "configs", tmp_path / "configs") / "gcu300.toml"
    new.write_text(new.read_text().replace('  "eye",\n', ""))
    printed = flagreg("diff", "gcu300", "configs/gcu300.toml", cwd=tmp_path).stdout
    # Counts and line numbers move with every edit of the manifest.
    shown, printed = (
        re.sub(r"\d+", "N", t) for t in (blocks("docs/review.md", "text")[0], printed)
    )
    assert printed.startswith(shown)


def test_the_import_example_is_real_output(tmp_path):
    page = "docs/lists.md"
    (tmp_path / "acme.yaml").write_text(blocks(page, "yaml")[0])
    result = flagreg("import", "acme.yaml", "--extends", "gfx950", cwd=tmp_path)
    assert result.stdout == blocks(page, "toml")[0]
    assert result.stderr == blocks(page, "text")[0]


@pytest.mark.parametrize("name", ["sm90", "gfx950"])
def test_the_envelope_tables_are_the_limits_that_dispatch_tests(name):
    rows = re.findall(
        rf"(?m)^\| (.*) \| (?:both|{name}) \|$", (ROOT / "docs/kernels.md").read_text()
    )
    limits = [
        str(limit)
        for kernel in check(name).manifest.kernels
        for limit in envelope.of_kernel(kernel)
    ]
    assert sorted(rows) == sorted(limits)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        headings = re.findall(r"^#+ (.*)", (page.parent / name if name else page).read_text(), re.M)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ], anchor
