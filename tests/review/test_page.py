"""The HTML report, in a browser."""

import pytest
from playwright.sync_api import expect, sync_playwright
from reported import BODY, LINK, REASON, calls, write_usage

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser(program):
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser, cli, manifest, results, tmp_path, request):
    """Opens a report. The page must request nothing else, and log nothing."""
    size = getattr(request, "param", 1)
    rows = [calls("abs.default", source=f"a.py:{n}", where="device") for n in range(size)]
    rows.append(calls("mode.default", size, source="<img src=x>.py:1", seconds=0.003 * size))
    usage = write_usage(tmp_path / "usage.json", *rows)
    command = ("report", "base.toml", manifest(BODY), "sm90", "--results", results)
    assert cli(*command, "--usage", usage, "-o", "report.html").status == 0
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


def test_the_matrix_has_every_op_and_filters_by_cell(visit):
    page = visit("#view=matrix")
    shown = page.locator("#matrix .item:not([hidden]) code")
    assert shown.count() > 1000
    page.select_option("[name=core]", "Core ATen")
    expect(shown).to_have_count(193)
    page.select_option("[name=state]", "failing")
    expect(shown).to_have_text(["erf.default"])
    expect(page.locator("#matrix .item:not([hidden])")).to_contain_text("is off by <b>1</b>")
    page.select_option("[name=dtype]", "float32")
    expect(shown).to_have_count(0)
    page.select_option("[name=dtype]", "float64")
    expect(shown).to_have_count(1)


@pytest.mark.parametrize("visit", [2500], indirect=True)
def test_usage_is_drawn_to_scale(visit):
    page = visit("#view=usage")
    expect(page.locator("#usage h3").first).to_have_text("2,500 of 5,000 calls left the device")
    for bar, share in zip(page.locator(".tall svg").all(), (0.5, 0.75, 0.5), strict=True):
        drawn = bar.locator(".cpu").bounding_box()["width"] / bar.bounding_box()["width"]
        assert drawn == pytest.approx(share, abs=0.01)
    expect(page.locator("#usage")).to_contain_text("501 more rows")
    page.select_option("[name=place]", "cpu")
    expect(page.locator("#usage .item:not([hidden])")).to_contain_text(["<img src=x>.py:1"])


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
    views = "view=matrix&state=failing", "view=usage&place=cpu", "view=kernels"
    for fragment in ("q=abs", "view=entries&manifest=my", *views):
        page.evaluate("fragment => { location.hash = fragment; recall(); }", fragment)
        background, contrast = page.evaluate(CONTRAST)
        assert (background < 0.2) == (scheme == "dark")
        assert contrast >= 4.5
        assert page.evaluate("document.documentElement.scrollWidth") <= width
