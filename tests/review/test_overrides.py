"""An exclusion with no `instead` overrides inherited repairs, and `check` and `diff` say so."""

import pytest
from support import exclude

from flagreg.rules.check import check

ADVICE = 'add instead = [{ kernel = "portable" }, "decompose"]'


@pytest.fixture
def write(tmp_path):
    def write(body, extends="gcu300"):
        (tmp_path / "my.toml").write_text(f'schema = 1\nextends = "{extends}"\n{body}')

    return write


@pytest.mark.parametrize("when", [None, 'dtypes = ["float16"]'])
def test_check_and_diff_name_the_repair_and_the_instead(cli, write, when):
    write(exclude("silu", when=when))
    checked, compared = cli("check", "my.toml"), cli("diff", "gcu300", "my.toml")
    assert checked.status == 0
    for text in (checked.out + checked.err, compared.out):
        assert all(part in " ".join(text.split()) for part in (ADVICE, "`decomposed`", "the CPU"))
    assert "! repair overridden" in compared.out
    assert "overridden" not in cli("diff", "my.toml", "my.toml").out
    assert check("my.toml").problems == ()  # a running program is not told


@pytest.mark.parametrize(
    ("more", "extends"),
    [('instead = ["decompose"]', "gcu300"), ("instead = []", "gcu300"), ("", "base.toml")],
)
def test_nothing_is_said_if_it_is_repaired_or_meant_or_overrides_nothing(cli, write, more, extends):
    write(exclude("silu", more=more), extends)
    assert cli("check", "my.toml").out == "my.toml: ok\n"
    assert "overridden" not in cli("diff", extends, "my.toml").out
