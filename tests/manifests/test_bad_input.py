"""A file that has been through an editor, a chat or a web page reads the same, or says why not."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import flagreg

from flagreg import ManifestError
from flagreg.manifest.loading import bundled
from flagreg.manifest.source import MAX_BYTES, MAX_DEPTH
from flagreg.rules.check import check

REASON = "输入小于 -10 时返回 NaN, ошибка"
CLEAN = f'schema = 1\nextends = "gfx950"\n\n[[exclude]]\nops = ["gelu"]\nreason = "{REASON}"\n'
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.toml", CLEAN.encode("utf-8-sig")),
        ("crlf.toml", CLEAN.replace("\n", "\r\n").encode()),
        ("utf16.toml", CLEAN.encode("utf-16")),
        ("utf16-no-bom.toml", CLEAN.encode("utf-16-le")),
        ("utf16-two-boms.toml", f"\ufeff{CLEAN}".encode("utf-16")),
        ("utf32.toml", f"\ufeff{CLEAN}".encode("utf-32-be")),
        ("cr.toml", CLEAN.replace("\n", "\r").encode()),
        ("UPPER.TOML", CLEAN.encode()),
        ("a folder/with spaces.toml", CLEAN.encode()),
    ],
)
def test_reads_like_a_clean_file(tmp_path, name, content):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    entry = check(path).manifest.exclusions[-1]
    assert (entry.spec.ops, entry.spec.reason) == (("gelu",), REASON)
    assert entry.origin == f"{path.name}:4"


def test_an_ascii_locale(tmp_path):
    (path := tmp_path / "m.toml").write_bytes(CLEAN.encode())
    routes = json.loads(flagreg("plan", path, "--json", env=ASCII).stdout)["routes"]
    assert routes["gelu.default"]["exclusions"][0]["reason"] == REASON
    assert "NaN" in flagreg("explain", path, "gelu", env=ASCII).stdout


REFUSED = {
    "curly quote": CLEAN.replace('"gelu"', "\u201cgelu\u201d").encode(),
    "no-break space": CLEAN.replace("ops =", "ops\u00a0=").encode(),
    "invisible character": CLEAN.replace("ops =", "\u200bops =").encode(),
    "Markdown code fence": f"```toml\n{CLEAN}```\n".encode(),
    "YAML": b"exclude:\n  - gelu\n",
    "single table": (CLEAN + '[exclude]\nops = ["abs"]\n').encode(),
    "not valid UTF-16": CLEAN.encode("utf-16")[:-1],
    "not valid UTF-8": CLEAN.encode("gb18030"),
    "the file is empty": b"",
    "file is empty": b"# nothing yet\n",
    "larger than 8 MiB": b"#" * (MAX_BYTES + 1),
    f"more than {MAX_DEPTH} levels": b"a = " + b"[" * 100_000,
    f"{MAX_DEPTH} levels deep": b"a." * 100_000 + b"a = 1",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_the_message_names_the_cause(tmp_path, cause):
    (path := tmp_path / "m.toml").write_bytes(REFUSED[cause])
    with pytest.raises(ManifestError, match=cause):
        check(path)


def test_a_terminal_is_not_given_a_users_escape_codes(overlay):
    path = overlay('[[exclude]]\nops = ["gelu"]\nreason = "Is \\u001b[2J wrong [bold]here[/]."')
    assert "Is \\x1b[2J wrong [bold]here[/]." in flagreg("explain", path, "gelu").stdout


LINES = bundled()["gcu300"].read_text().split("\n")
VALUES = ["1", "-1.5", "true", '""', '"x"', "[]", "[1]", "[[]]", "{}", "{ a = 1 }", "1979-05-27"]


@given(st.integers(0, len(LINES) - 1), st.sampled_from(VALUES) | st.text(max_size=8))
def test_no_damage_escapes_as_another_exception(tmp_path_factory, number, value):
    lines = LINES.copy()
    lines[number] = f"{lines[number].partition('=')[0]}= {value}"
    (path := tmp_path_factory.getbasetemp() / "damaged.toml").write_text("\n".join(lines), "utf-8")
    with contextlib.suppress(ManifestError):
        assert check(path).manifest.device.name
