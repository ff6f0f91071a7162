"""Users' text stays text, in every output."""

import json
import re
from html.parser import HTMLParser

import cmarkgfm
import pytest
import tomli
import yaml
from cmarkgfm.cmark import Options
from hypothesis import given
from hypothesis import strategies as st

from flagreg.review import markdown
from flagreg.review.lists.writing import Target
from flagreg.text import inert, printable, wrap

LINES = [
    "<script>alert(1)</script> <b>bold</b> &amp; a|b `code` **stars** [x](y) ![i](j) ~~no~~",
    '@octocat @org/team #12 :tada: $x$ [red]rich[/red] {{ 7 * 7 }} 100% \\ "quoted" é',
    "::error::injected",
    "```",
    "# heading \x1b[31mred\x1b[0m \x07 ##[error]legacy",
]
HOSTILE = "\n".join(LINES)
SHOWN = printable(HOSTILE)


class Rendered(HTMLParser):
    """What GitHub's Markdown renderer makes of a text."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.prose, self._in_code = [], "", "", False
        self.feed(cmarkgfm.github_flavored_markdown_to_html(text, Options.CMARK_OPT_UNSAFE))
        self.close()

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.text += "\n" * (tag == "br")
        self._in_code = tag == "code"

    def handle_endtag(self, tag):
        self._in_code = False

    def handle_data(self, data):
        self.text += data
        self.prose += " " if self._in_code else data


def assert_inert(output):
    assert not re.search(r"(?m)^\s*::|##\[|[\x00-\x08\x0b-\x1f]", output)


@pytest.fixture
def hostile(manifest):
    reason = json.dumps(HOSTILE)
    evidence = f'{{ status = "reproduced", where = {reason}, url = "https://example.com/<a>|`b`" }}'
    return manifest(f"""
        [[exclude]]
        ops = ["gelu"]
        reason = {reason}
        evidence = {evidence}
        [[patch]]
        name = "environment"
        variables.X = {reason}
        reason = {reason}
    """)


@pytest.mark.parametrize(
    "command", ["diff base.toml my.toml", "plan my.toml", "explain my.toml gelu"]
)
def test_in_a_terminal(cli, hostile, command):
    output = cli(*command.split()).out
    assert_inert(output)
    for word in SHOWN.replace("##[", "##\\[").split():
        assert word in output


@pytest.mark.parametrize("command", ["diff base.toml my.toml --json", "plan my.toml --json"])
def test_in_json(cli, hostile, command):
    output = cli(*command.split()).out
    assert_inert(output)
    assert json.dumps(HOSTILE) in json.dumps(json.loads(output))


@pytest.mark.parametrize("command", ["diff base.toml my.toml", "report my.toml"])
def test_in_markdown(cli, hostile, command):
    output = cli(*command.split(), "--format", "markdown").out
    assert_inert(output)
    rendered = Rendered(output)
    assert rendered.text.count(SHOWN) == 3
    assert set(rendered.tags).isdisjoint({"script", "b", "img", "del", "em"})
    assert rendered.tags.count("a") == 1
    assert not re.search(r"@|#\d|:tada:|\$", rendered.prose)


def test_in_html(cli, hostile):
    output = cli("report", hostile).out
    assert_inert(output)
    assert "<script>alert" not in output


@pytest.mark.parametrize("target", [t.value for t in Target if t is not Target.flaggems_include])
def test_in_an_export(cli, hostile, target):
    result = cli("export", hostile, "--to", target)
    assert_inert(result.out + result.err)
    if target == "torch-fl":
        assert all(re.fullmatch(r"|#.*|gelu\S* = cuda", x) for x in result.out.splitlines())
    elif target == "flaggems-blacklist":
        assert yaml.safe_load(result.out)["unsupported_operators"][0]["reason"] == SHOWN
    else:
        assert re.findall(r"gelu_?|inject", str(yaml.safe_load(result.out))) == ["gelu", "gelu_"]


def test_in_an_import(cli, tmp_path):
    entries = [{"name": name, "reason": HOSTILE} for name in ("abs", HOSTILE)]
    text = f"unsupported_operators: {json.dumps(entries)}\nexclude:\n- neg # {' '.join(LINES)}\n"
    (tmp_path / "::list.yaml").write_text(text, encoding="utf-8")
    result = cli("import", "::list.yaml", "--extends", "base.toml")
    assert_inert(result.out + result.err)
    reasons = [entry["reason"] for entry in tomli.loads(result.out)["exclude"]]
    assert reasons == [SHOWN, SHOWN.replace("\n", " ")]


def test_in_problems_and_annotations(cli, manifest):
    manifest(f'[[exclude]]\nops = [{json.dumps(HOSTILE[-60:])}]\nreason = "Hangs."', "a,b%.toml")
    manifest("::error::not toml", "::c.toml")
    assert_inert(cli("check", "a,b%.toml", "::c.toml").out)
    lines = cli("check", "a,b%.toml", "::c.toml", "--format", "github").out.splitlines()
    assert [line.partition(",title")[0] for line in lines] == [
        "::error file=a%2Cb%25.toml,line=4",
        "a,b%.toml: 1 problem",
        "::error file=%3A%3Ac.toml,line=3",
        "\\::c.toml: 1 problem",
    ]
    assert_inert(lines[0].removeprefix("::"))


def test_annotations_past_githubs_limit_are_counted_and_kept_as_text(cli, manifest):
    ops = json.dumps([f"##[error]{number}" for number in range(13)])
    path = manifest(f'[[exclude]]\nops = {ops}\nreason = "Hangs."')
    *lines, notice = cli("check", path, "--format", "github").out.splitlines()
    assert sum(line.startswith("::error ") for line in lines) == 10
    assert re.fullmatch(r"::notice .*::.* has 3 more errors\.", notice)
    assert sum("unknown op" in line for line in lines) == 13
    assert "##[" not in "".join(lines)


PIECES = [*"\\`*_[]()<>|~&#!@$:-=+.1a \n", "www.a.b", "http://a.b", "a@b.c", "&lt;", "<!--", "é"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


@given(TEXTS)
def test_any_text_survives_markdown(text):
    expected = "\n".join(" ".join(line.split()) for line in text.strip().split("\n"))
    for before, after in ("- So: ", ""), ("| a |\n| - |\n| So: ", " |"), ("### So: ", ""):
        rendered = Rendered(before + markdown.text(text) + after)
        assert rendered.text.partition("So:")[2].strip() == expected
        assert not re.search(r"[@$]|#\d", rendered.prose)
        assert set(rendered.tags).isdisjoint({"a", "em", "strong", "del", "img"})


@given(
    st.lists(st.sampled_from(["::", "##[", "#", " ", "\n", "\r", "\x1b", "x" * 47])).map("".join)
)
def test_any_text_is_inert_in_a_log(text):
    assert_inert(inert(text))
    assert_inert(wrap(text, "  ", "    "))
