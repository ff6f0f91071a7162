"""`flagreg import`. The lists are written here, in the shapes that their projects use."""

import io
import random
import sys
import textwrap
import time
from collections import namedtuple

import pytest
from support import exclude

from flagreg.rules import inventory
from flagreg.rules.check import NO_REASON, check

Imported = namedtuple("Imported", "reasons audit text problems")


@pytest.fixture
def imported(cli, tmp_path):
    """Imports a list. `reasons` has the reason of each op that the overlay itself excludes."""

    def imported(text, name="list.yaml", extends="base.toml"):
        if text is not None:
            content = (
                text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode()
            )
            (tmp_path / name).write_bytes(content)
        result = cli("import", name, "--extends", extends)
        assert result.status == 0, result.err
        (path := tmp_path / "out.toml").write_text(result.out, encoding="utf-8")
        checked = check(path)
        assert {problem.severity for problem in checked.problems} <= {"warning"}
        reasons = {
            key: entry.spec.reason
            for key, route in checked.table.routes.items()
            for entry in (rule.entry for rule in route.exclusions)
            if entry.source.path == path
        }
        return Imported(reasons, " ".join(result.err.split()), result.out, checked.problems)

    return imported


FORMS = {
    "enable_configs.yaml": "exclude:\n- sort_stable\n- mean_dim\n",
    "op_black_list.yaml": "unsupported_operators:\n  - name: sort_stable\n  - name: mean_dim\n",
    "plugin.yaml": "prefer: flagos\nflagos_blacklist:\n  - sort_stable\n  - 'mean_dim'\n",
    "task.yaml": 'train:\n  model:\n    flag_gems_unused: ["sort_stable", "mean_dim"]\n',
    "anchors.yaml": "x: &x {flagos_blacklist: [sort_stable, mean_dim]}\ny: {<<: *x}\n",
    "string.yaml": "flagos_blacklist: sort_stable,mean_dim\n",
    "bare.yml": "- sort_stable\n-\n- mean_dim\n",
    "list.json": '{"exclude": ["sort_stable", "mean_dim"]}',
    "no-suffix": "flagos_blacklist: [sort_stable, mean_dim]",
    "backends.conf": "sort.stable = gcu\nmean.dim=cuda\nabs = flagos_python\n",
    "conf.txt": 'sort.stable = gcu\nmean.dim = gcu\nabs = "flagos"\n',
    "names.txt": "sort_stable, mean_dim,\n",
    "lines.txt": "sort_stable\nmean_dim\n",
    "python.txt": "['sort_stable', 'mean_dim']",
    "env.sh": 'export VLLM_FL_FLAGOS_BLACKLIST="sort_stable,mean_dim"\n',
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_ops(imported, name):
    assert set(imported(FORMS[name], name).reasons) == {"sort.stable", "mean.dim"}


@pytest.mark.parametrize("name", ["plugin.yaml", "backends.conf", "names.txt"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(imported, name, encoding):
    content = FORMS[name].replace("\n", "\r\n").encode(encoding)
    assert set(imported(content, name).reasons) == {"sort.stable", "mean.dim"}


@pytest.mark.parametrize("text", ["sort_stable", "sort_stable,", "X_FLAGOS_BLACKLIST=sort_stable"])
def test_a_string_in_place_of_a_file(imported, text):
    assert set(imported(None, text).reasons) == {"sort.stable"}


def test_standard_input(imported, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FORMS["plugin.yaml"].encode())))
    assert set(imported(None, "-").reasons) == {"sort.stable", "mean.dim"}


@pytest.mark.parametrize("text", ["flagos_blacklist:", "prefer: flagos", "exclude: []"])
def test_an_empty_list(imported, text):
    assert imported(text).reasons == {}


def test_comments_become_reasons(imported):
    result = imported("""
        # A licence, which is no reason.

        # Found by bisection:
        #   tanh, sigmoid_ -> saturate too
        #                     early
        #   cos(_),
        #   sin            -> need libdevice
        # The rest is guesswork.
        flagos_blacklist:
          - tanh
          - sigmoid_
          - cos_
          - sin
          - erf  # drifts, see https://example.com/issues/4.
          # Both emit 64-bit indices,
          # which do not compile.
          - sort
          - topk

          - neg
          # exp / log: too coarse.
          - exp
          - log
          - log10
          # This one was mended.
          # - relu
          - abs
          - acos  # TODO
          - "#"
    """)
    unexplained = f"{NO_REASON} Imported from list.yaml."
    assert {key.removesuffix(".default"): text for key, text in result.reasons.items()} == {
        **dict.fromkeys(["tanh", "sigmoid_"], "tanh, sigmoid_ -> saturate too early"),
        **dict.fromkeys(["cos_", "sin"], "cos(_), sin -> need libdevice"),
        "erf": "drifts, see https://example.com/issues/4.",
        **dict.fromkeys(["sort", "topk"], "Both emit 64-bit indices, which do not compile."),
        **dict.fromkeys(["exp", "log"], "exp / log: too coarse."),
        **dict.fromkeys(["neg", "log10", "abs"], unexplained),
        "acos": f'{unexplained} It says only "TODO".',
    }
    assert "# The list says: Found by bisection: The rest is guesswork." in result.text
    assert 'url = "https://example.com/issues/4" }' in result.text
    assert '"neg.default", # line 20' in result.text
    assert [problem.message for problem in result.problems] == [
        "no reason was recorded for abs.default, log10.default, neg.default",
        "no reason was recorded for acos.default",
    ]


def test_a_stated_reason_is_kept_whole(imported):
    result = imported("""
        unsupported_operators:
          - name: acos
            reason: "Fails # for all dtypes"
          - reason: |
              One line,
              # and another.
            name: std
          - name: erf
            reason: slow  # on long rows
    """)
    assert result.reasons == {
        "acos.default": "Fails # for all dtypes",
        "std.correction": "One line,\n# and another.",
        "erf.default": "slow on long rows",
    }


def test_the_audit(imported):
    result = imported("""
        flagos_blacklist:
          - _log_softmax
          - bitwise_and
          - mm
          - true_divide
          - msort
          - fused_thing  # overflows
          - gleu
          - aten::cat
          - upsample_bicubic2d_aa
        op_backends: {}
    """)
    idle, rest = result.audit.split("Siblings left registered:")
    assert "_log_softmax (line 2): its runtime knows this op only as log_softmax, so" in idle
    assert "bitwise_and_.Tensor stayed registered" in idle
    assert "msort: this FlagGems has no kernel" in idle
    assert "fused_thing (line 7), gleu (line 8): neither an aten op" in idle
    assert "gleu is like gelu" in idle
    assert "mm (line 4) left mm.out;" in rest
    assert "true_divide (line 5) is also the function of div.Scalar, div.Tensor, divide.S" in rest
    assert "own layers: `op_backends`" in rest
    meant = ["_log_softmax", "cat", "_upsample_bicubic2d_aa"]
    assert {"bitwise_and.Tensor", "div.Tensor", *(f"{n}.default" for n in meant)} <= set(
        result.reasons
    )
    assert "mm.out" not in result.reasons
    assert '"msort", # line 6' in result.text
    assert '# fused_thing (line 7), "overflows": it names no aten op' in result.text


def test_a_composite_is_kept_for_a_later_release_and_the_audit_names_its_parts(imported):
    result = imported("exclude:\n- matmul\n- bmm\n- argsort\n- sort\n- sort_stable\n- smm")
    assert set(result.reasons) == {"bmm.default", "sort.default", "sort.stable"}
    later = check("out.toml").manifest.exclusions[-1].spec
    assert (list(later.ops), later.versions.ranges()) == (
        ["matmul", "smm"],
        {"flag_gems": ">5.0.2"},
    )
    assert "matmul leaves dot.default, mm.default, mv.default on FlagGems" in result.audit
    assert "smm becomes ops that are not known" in result.audit


def test_a_composite_that_the_parent_keeps_for_later_becomes_a_comment(imported, manifest):
    body = exclude("matmul", more='id = "later"\nversions = { flag_gems = ">5.0.2" }')
    result = imported("exclude:\n- matmul", extends=manifest(body))
    assert "# matmul (line 2): my's later excludes it already." in result.text


@pytest.mark.parametrize("name", ["list.yaml", "list.conf"])
def test_any_aten_names_pass_check(imported, name):
    keys = random.Random(0).sample(sorted(inventory.load().composites), 300)
    lines = ["exclude:", *(f"- {key.partition('.')[0]}" for key in keys)]
    if name.endswith(".conf"):
        lines = [f"{key.removesuffix('.default')} = gcu" for key in keys]
    assert "versions = " in imported("\n".join(lines), name, extends="gcu300").text


def test_an_include_list_excludes_all_else(imported):
    result = imported("include:\n- softmax\n- cumsum\n- _log_softmax\nexclude:\n- cumsum\n")
    known = inventory.load()
    kept = {key for key in known.table("nvidia/hopper") if key in known.aten} - set(result.reasons)
    assert kept == {"_softmax.default"}
    assert "_log_softmax (line 4): FlagGems knows it as log_softmax." in result.audit
    assert "several lists" in result.audit


def test_what_the_parent_excludes_becomes_a_comment(imported, manifest):
    body = exclude("sort", more='id = "imported-abs"') + exclude("abs", when="rank = 0")
    result = imported("exclude:\n- sort_stable  # hangs\n- abs  # wraps", extends=manifest(body))
    assert result.reasons == {"abs.default": "wraps"}
    assert '# sort_stable (line 2), "hangs": my\'s imported-abs excludes it already.' in result.text


@pytest.mark.parametrize("parent", ["gcu300", "sm90"])
@pytest.mark.parametrize("seed", range(3))
def test_any_list_passes_check_and_loses_no_entry(imported, parent, seed):
    rng, known = random.Random(seed), inventory.load()
    backend = check(parent).manifest.provider.backend
    table = {key: row for key, row in known.table(backend).items() if key in known.aten}
    pool = [name for k, row in table.items() for name in (k, k.partition(".")[0], row.function)]
    names = rng.choices([*pool, *(f"fused_{n}" for n in range(50))], k=300)
    lines = [f"- {name}" + rng.choice(["", "  # hangs", "  # is slow"]) for name in names]
    result = imported("\n".join(["exclude:", *lines]), extends=parent)

    text = " ".join(result.text.replace("\n#", "").split())
    assert [
        n for n in range(2, len(names) + 2) if not any(f"line {n}{end}" in text for end in ",) ")
    ] == []
    checked = check("out.toml")
    routes = checked.table.routes
    meant = {key for key, row in table.items() if row.function in names or key in names}
    assert {routes[key].status for key in meant} == {"excluded"}


def test_a_conf_follows_includes_and_the_last_assignment_wins(imported, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "vendor.conf").write_text("abs = gcu\nneg = gcu  # wraps\nexp = flagos\n")
    text = """
        include sub/vendor.conf
        include gone.conf
        abs = flagos_python

        # Does not compile.
        exp = gcu
        # cos is merely slow.
        cos_ = gcu
        sin = gpu

        mm_out = gcu
        tanh gcu
    """
    result = imported(text, "backends.conf")
    assert result.reasons == {
        "neg.default": "wraps",
        "exp.default": "Does not compile.",
        "cos_.default": "cos is merely slow.",
        "sin.default": "Does not compile.",
        "mm.out": f"{NO_REASON} Imported from backends.conf.",
    }
    assert '"neg.default", # vendor.conf:2' in result.text
    assert "# INCOMPLETE: backends.conf:2 includes gone.conf" in result.text
    for said in (
        "INCOMPLETE",
        "gives them back to FlagGems: abs (vendor.conf:1)",
        "`gpu` is none of Torch-FL's backends",
        "mm_out (line 11): its runtime knows this op only as mm.out",
        "backends.conf:12 is ignored",
    ):
        assert said in result.audit


def test_a_file_that_is_included_many_times_is_read_once(imported, tmp_path):
    for level in range(1, 8):
        (tmp_path / f"{level}.conf").write_text(f"include {level + 1}.conf\n" * 50)
    (tmp_path / "8.conf").write_text("abs = gcu\n")
    assert set(imported("include 1.conf", "0.conf").reasons) == {"abs.default"}


WHITELISTS = {
    "alone.yaml": "flagos_whitelist: [abs, rms_norm]",
    "beside.yaml": "flagos_blacklist: [abs, neg]\nflagos_whitelist: [abs]",
    "merged.yaml": "x: &x {flagos_whitelist: [abs]}\ny: {<<: *x, flagos_blacklist: [abs]}",
    "two.yaml": "a: {flagos_whitelist: [abs, neg]}\nb: {flagos_whitelist: [abs, mm]}",
    "env.sh": "export VLLM_FL_FLAGOS_WHITELIST=abs\nVLLM_FL_FLAGOS_BLACKLIST_APPEND=abs",
}


@pytest.mark.parametrize("name", WHITELISTS)
def test_a_whitelist_keeps_only_its_ops(imported, name):
    excluded = imported(WHITELISTS[name], name).reasons
    assert {"abs.default", "neg.default", "mm.default"} - excluded.keys() == {"abs.default"}


def test_an_overruled_blacklist_is_named_and_keeps_its_reasons(imported):
    result = imported("flagos_whitelist: [abs]\nflagos_blacklist:\n- abs\n- neg  # Hangs.")
    assert result.reasons["neg.default"] == "Hangs."
    assert "`flagos_blacklist` (line 2) is passed over" in result.audit
    assert "as the whitelist has them: - abs (line 3)" in result.audit


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.yaml", "flagos_whitelist: []\nflagos_blacklist: [abs]", "counts as not set"),
        ("a.yaml", "flagos_blacklist: [abs]\nflagos_white_list: [mm]", "be `flagos_whitelist`?"),
        ("a.yaml", "flagos_blacklist: [abs]\nstrict: true", "layers: `strict` (line 2)"),
        ("a.yaml", "model: {flag_gems_unused: [abs], x: {y: 1}}", "ops: `x` (line 1)."),
        ("a.yaml", "exclude: [abs]\nx: {include: [mm]}", "top of a file: `include`"),
        ("a.yaml", "exclude: [{name: abs, dtypes: [half]}]", "in entries: `dtypes`"),
        ("a.sh", "USE_FLAGGEMS=1\nVLLM_FL_FLAGOS_BLACKLIST=abs", "aten ops: USE_FLAGGEMS."),
    ],
)
def test_what_is_passed_over_is_named(imported, name, text, said):
    result = imported(text, name)
    assert (list(result.reasons), said in result.audit) == (["abs.default"], True)


BOMB = "a0: &a0 [x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(40)
)
REFUSED = {
    "bomb.yaml": (BOMB + "flagos_blacklist: *a40\n", "aliases expanded"),
    "merges.yaml": (
        BOMB.replace("[*", "{<<: [*").replace("]\n", "]}\n").replace("x]}", "x]"),
        "aliases",
    ),
    "loop.yaml": ("exclude: &x [mm, *x]", "aliases expanded"),
    "deep.yaml": ("exclude: " + "[" * 600, "nested too deeply"),
    "chain.yaml": ("- &a0 [x]\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(999)), "alias"),
    "object.yaml": ("exclude: !!python/object/apply:os.mkdir [made]", "not plain data"),
    "tabs.yaml": ("exclude:\n\t- mm\n", "tabs.yaml:2: error: invalid YAML"),
    "alias.yaml": ("exclude: *nothing", "invalid YAML"),
    "version.yaml": ("%YAML 1.7\n---\nexclude: [mm]", "invalid YAML"),
    "escape.yaml": ('exclude: ["\\UFFFFFFFF"]', "invalid YAML"),
    "typo.yaml": ("prefer: flagos\nflagos_black_list: [mm]", "meant to be `flagos_blacklist`"),
    "other.yaml": ("model: {layers: 2}", "has no list of ops"),
    "empty.conf": ("\n", "the file is empty"),
    "table.yaml": ("exclude:\n  mm: hangs", "`exclude` must be a list"),
    "pair.yaml": ("exclude:\n  - mm: hangs", "pair.yaml:2: error: this entry is not an op's name"),
    "self.conf": ("abs = gcu\ninclude ./self.conf", "cycle: self.conf -> self.conf"),
    "prose.txt": ("mm and bmm", "separate names with commas"),
    "layers.sh": ("VLLM_FL_OOT_WHITELIST=mm", "not a list of aten ops to exclude"),
    "both.sh": ("SGLANG_FL_FLAGOS_WHITELIST=mm SGLANG_FL_FLAGOS_BLACKLIST=abs", "both set"),
    "manifest.toml": ("schema = 1", "this is TOML"),
    "huge.txt": ("mm," * 400_000, "too large"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_lists_get_a_quick_refusal(cli, tmp_path, name):
    text, message = REFUSED[name]
    (tmp_path / name).write_text(text)
    started = time.process_time()
    result = cli("import", name, "--extends", "base.toml")
    assert time.process_time() - started < 5
    assert (result.status, result.out) == (1, "")
    assert message in result.err
    assert not (tmp_path / "made").exists()


def test_a_missing_file_is_not_taken_for_an_op(cli):
    result = cli("import", "blacklist", "--extends", "base.toml")
    assert result.status == 1
    assert "cannot read the file" in result.err
    assert "is the variable" in cli("import", "", "--extends", "base.toml").err


def test_the_output_names_its_parent_from_where_it_is_and_replaces_nothing(cli, tmp_path):
    (tmp_path / "sub").mkdir()
    command = ("import", "mm", "--extends", "base.toml", "-o", "sub/my.toml")
    assert cli(*command, "--inventory", inventory.BUNDLED).status == 0
    written = (tmp_path / "sub" / "my.toml").read_text()
    assert check("sub/my.toml").manifest.provider.inventory.endswith("inventory.json")
    assert cli(*command).status == 2
    assert (tmp_path / "sub" / "my.toml").read_text() == written
