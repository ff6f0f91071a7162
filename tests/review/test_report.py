"""`flagreg report`: its content, and the page in a real browser."""

import datetime
import json

import pytest
from playwright.sync_api import expect, sync_playwright
from support import exclude

from flagreg.review.report.ages import Age
from flagreg.review.results.verify import (
    ExclusionResult,
    Finding,
    OpResult,
    Platform,
    Results,
    Retest,
)

REASON = "<img src=x onerror=alert(1)> </script> & @you\n::error::wobbles"
LINK = 'https://example.com/"><b>1'
BODY = f"""
    [[exclude]]
    id = "wobble"
    ops = ["gelu"]
    reason = {json.dumps(REASON)}
    evidence = {{ status = "reported", url = {json.dumps(LINK)}, date = 2001-02-03 }}

    [[exclude]]
    id = "{"long-" * 30}id"
    ops = ["abs.default"]
    when = {{ rank = 0 }}
    reason = "Crashes on scalars."
"""


@pytest.fixture
def results(tmp_path):
    finding = Finding(
        op="erf.default",
        symptom="wrong-result",
        detail="is off by <b>1</b>",
        call="erf.default(self=float64[3])",
        dtype="float64",
        kinds=(),
        samples=2,
        reproducer="",
    )
    retest = Retest(status="no longer fails here", detail="9 samples passed")
    found = Results(
        manifest="my",
        fingerprint="0",
        platform=Platform(device="the simulator", simulated=True, versions={}),
        seed=0,
        depth=1,
        with_exclusions=True,
        ops={
            "erf.default": OpResult(status="failed", passed=5, failed=2),
            "abs.default": OpResult(status="passed", passed=7),
            "gelu.default": OpResult(status="excluded"),
            "neg.default": OpResult(status="excluded"),
        },
        findings=[finding],
        exclusions={"wobble": ExclusionResult(origin="my.toml:4", ops={"gelu.default": retest})},
    )
    (tmp_path / "results.json").write_text(found.model_dump_json())
    return tmp_path / "results.json"


def test_markdown(cli, manifest, results, tmp_path):
    assert (
        cli("report", "base.toml", manifest(BODY), "--results", results, "-o", "r.md").status == 0
    )
    text = (tmp_path / "r.md").read_text()
    assert "| 421 | 1 | 2 | 9 |" in text
    assert "| `gelu.default` | registered | excluded (`wobble`) |" in text
    assert "| `erf.default` | registered | registered; verify: **failed** |" in text
    assert "reported, 2001-02-03" in text
    assert "years ago<br>Retest on my: no longer fails here." in text
    assert "It ran on the simulator, which proves nothing about hardware." in text
    assert "It left out 419 ops that the manifest puts on FlagGems." in text
    assert "The manifest has changed since, for 1 op." in text


def test_results_must_belong_to_one_manifest(cli, manifest, results):
    for args, message in (
        (["base.toml", "--results", results], "needs one manifest named my"),
        ([manifest(), "--results", results, "--results", "."], "two results are for my"),
        ([manifest(), "--results", "base.toml"], "it is not JSON"),
    ):
        result = cli("report", *args)
        assert (result.status, result.out) == (2, "")
        assert message in result.err


def test_evidence_with_no_date_is_as_old_as_its_line_in_git(
    git, cli, manifest, tmp_path, monkeypatch
):
    def ages():
        text = cli("report", "--format", "markdown", "--", "-my.toml").out
        return [line.rpartition("<br>")[2] for line in text.splitlines() if "| reported" in line]

    first, second = (exclude(op, more='evidence.status = "reported"') for op in ("abs", "neg"))
    manifest(first, "-my.toml")
    assert ages() == ["age unknown |"]
    git.commit(env={"GIT_AUTHOR_DATE": "2001-02-03T12:00:00Z"})
    manifest(first + second, "-my.toml")
    old, new = ages()
    assert (old.endswith("years ago (2001-02-03) |"), new) == (True, "age unknown |")

    git.commit()  # a shallow clone would give every line the day of its one commit
    git("clone", "--quiet", "--depth=1", tmp_path.as_uri(), "clone")
    monkeypatch.chdir(tmp_path / "clone")
    assert ages() == ["age unknown |"] * 2


@pytest.mark.parametrize(
    ("days", "words"),
    [(0, "seen today"), (1, "seen 1 day ago"), (95, "3 months"), (800, "2 years"), (-1, "future")],
)
def test_ages(days, words):
    assert words in str(Age(datetime.date(2001, 2, 3), days, is_stated=True))


@pytest.fixture(scope="module")
def browser(program):
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser, cli, manifest, results, tmp_path):
    """Opens a report. The page must request nothing else, and log nothing."""
    command = ("report", "base.toml", manifest(BODY), "sm90", "--results", results)
    assert cli(*command, "-o", "report.html").status == 0
    address, complaints, pages = (tmp_path / "report.html").as_uri(), [], []

    def visit(fragment="", **options):
        pages.append(page := browser.new_page(offline=True, **options))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.on("request", lambda r: r.url.startswith(address) or complaints.append(r.url))
        page.goto(address + fragment)
        return page

    yield visit
    for page in pages:
        page.close()
    assert complaints == []


def test_search_and_filters(visit):
    page = visit()
    shown = page.locator("#ops .item:not([hidden]) .op")
    expect(page.locator("output")).to_have_text("433 of 433 ops")
    page.fill("[name=q]", "WOBBLES @you")
    expect(shown).to_have_text(["gelu.default", "gelu_.default"])
    page.select_option("[name=manifest]", "base")
    expect(shown).to_have_count(0)

    page.click("[type=reset]")
    page.select_option("[name=manifest]", "my")
    page.select_option("[name=status]", "conditional")
    expect(shown).to_have_text(["abs.default"])
    expect(page.locator("#ops .item:not([hidden]) .cell:not([hidden])")).to_have_count(1)
    page.select_option("[name=status]", "")
    page.select_option("[name=evidence]", "reported")
    expect(shown).to_have_text(["gelu.default", "gelu_.default"])
    page.select_option("[name=evidence]", "")
    page.select_option("[name=verify]", "failed")
    page.reload()  # the address holds the filters
    expect(shown).to_have_text(["erf.default"])
    shown.click()
    expect(page.locator("[open] .finding")).to_contain_text("is off by <b>1</b>")

    page.click("[type=reset]")
    page.fill("[name=q]", "sum")
    expect(shown.first).to_have_text("sum.IntList_out")  # ahead of cumsum


def test_reasons_are_shown_literally(visit):
    page = visit("#q=wobbles")
    page.click(".views >> text=Exclusions and patches")
    entry = page.locator("#entries .item:not([hidden])")
    assert entry.locator(".reason").inner_text() == REASON
    assert entry.locator("a").get_attribute("href") == LINK
    expect(entry).to_contain_text("years ago")
    expect(entry).to_contain_text("Retest on my: no longer fails here.")
    expect(page.locator("img")).to_have_count(0)


def test_it_reads_without_scripts(visit):
    page = visit(java_script_enabled=False)
    expect(page.locator("form")).to_be_hidden()
    expect(page.locator("#entries .reason").first).to_be_visible()


# The lowest WCAG contrast of any text, against the backgrounds that are painted under it.
CONTRAST = """() => {
  const pen = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const light = (colours) => {
    for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((v) => v / 255)
      .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const under = (e) => (e ? [...under(e.parentElement), getComputedStyle(e).backgroundColor] : []);
  const ratios = [...document.querySelectorAll("body *")]
    .filter((e) => !e.children.length && e.textContent.trim() && e.checkVisibility())
    .map((e) => light([...under(e), getComputedStyle(e).color]) / light(under(e)));
  return [light(under(document.body)), Math.min(...ratios.map((r) => Math.max(r, 1 / r)))];
}"""


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 320)])
def test_it_is_legible_and_fits(visit, scheme, width):
    page = visit("#q=abs", color_scheme=scheme, viewport={"width": width, "height": 800})
    page.click("#ops .item:not([hidden]) .op")
    for fragment in ("q=abs", "view=entries&manifest=my", "view=kernels"):
        page.evaluate("fragment => { location.hash = fragment; recall(); }", fragment)
        background, contrast = page.evaluate(CONTRAST)
        assert (background < 0.2) == (scheme == "dark")
        assert contrast >= 4.5
        assert page.evaluate("document.documentElement.scrollWidth") <= width
