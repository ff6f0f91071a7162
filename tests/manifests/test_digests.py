"""Which edits change a kernel's digest, on a small tree that is laid out as FlagGems is."""

import ast
import shutil
import textwrap

import pytest

from flagreg.providers.digests import syntax
from flagreg.providers.digests.graph import Reference
from flagreg.providers.flag_gems.sources import FlagGemsSources

ACME, NVIDIA = "runtime/backend/_acme", "runtime/backend/_nvidia"
TREE = {
    "__init__.py": """
        from flag_gems.ops import *
        __version__ = "1.0"
        _FULL_CONFIG = (("scale", scale), ("fused", fused), ("lone", lone))
    """,
    "ops/__init__.py": """
        from flag_gems.ops.scale import scale, lone
        from .fused import fused, late
    """,
    "ops/scale.py": '''
        """Scaling."""
        import triton
        import triton.language as tl

        from flag_gems import runtime
        from ..utils import shapes, generated

        FACTOR = 2
        LIMITS = {}
        LIMITS["rank"] = 5
        try:
            from triton.language.extra import fast as exp
        except ImportError:
            exp = tl.exp

        @triton.autotune(runtime.get_tuned_config("scale"))
        @triton.heuristics(runtime.get_heuristic_config("scale"))
        @triton.jit
        def kernel(x, BLOCK: tl.constexpr):
            return exp(x) * FACTOR

        def scale(x, lone=None):
            """Doubles."""
            return kernel[shapes.grid(x, LIMITS)](x, f"{x!r:>{lone}} wide")  # launch

        @generated
        def pointwise(x):
            return -x

        pointwise.register_complex(mode="cross")

        def lone(x):
            return pointwise(x)
    ''',
    "ops/fused.py": """
        from .scale import scale
        TABLE = "fused.yaml"

        def fused(x):
            return scale(x), TABLE

        def late(x):
            import flag_gems
            return flag_gems.lone(x)
    """,
    "ops/fused.yaml": "rows: 1",
    "utils/__init__.py": "from flag_gems.utils.generator import generated",
    "utils/shapes.py": """
        STRATEGIES = Registry()

        @STRATEGIES.register("log")
        def by_log(n):
            return n.bit_length()

        def grid(x, limits):
            return STRATEGIES["log"](x)

        def volume(shape):
            return 1

        def unrelated():
            return 0
    """,
    "utils/generator.py": """
        def generated(function):
            code = ["from flag_gems.utils.shapes import (", "    volume,", ")", "mask = i < n"]
            return compile(code)
    """,
    "runtime/__init__.py": "def get_tuned_config(name): ...\ndef get_heuristic_config(name): ...",
    f"{ACME}/__init__.py": "vendor_info = Vendor(fp64=True)\nCUSTOMIZED_UNUSED_OPS = ()",
    f"{ACME}/tune_configs.yaml": "scale:\n  - num_warps: 4\nother: []",
    f"{ACME}/big/ops/__init__.py": "",
    f"{NVIDIA}/tune_configs.yaml": "scale:\n  - num_warps: 8",
    f"{NVIDIA}/heuristics_config_utils.py": """
        def block(args):
            return 64

        def other_block(args):
            return 32

        HEURISTICS_CONFIGS = {"scale": {"BLOCK": block}, "other": {"BLOCK": other_block}}
    """,
}
KERNELS = {"scale": "scale", "lone": "scale", "fused": "fused", "late": "fused"}
SCALING, POINTWISE = {"scale", "fused"}, {"lone", "late"}


@pytest.fixture
def root(tmp_path):
    for name, text in TREE.items():
        (path := tmp_path / "flag_gems" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
    return tmp_path / "flag_gems"


def digests(root):
    graph = FlagGemsSources(root, "acme/big")
    return {k: graph.digest([Reference(root / "ops" / file, (k,))]) for k, file in KERNELS.items()}


def affected(root, file, old, new):
    before, path = digests(root), root / file
    text = path.read_text() if path.exists() else ""
    assert old in text
    path.write_bytes(text.replace(old, new, 1 if old == "" else -1).encode())
    return {name for name, digest in digests(root).items() if digest != before[name]}


CHANGES = {
    "the function": ("ops/fused.py", "scale(x),", "scale(-x),", {"fused"}),
    "a Triton kernel": ("ops/scale.py", "* FACTOR", "+ FACTOR", SCALING),
    "an annotation": ("ops/scale.py", "BLOCK: tl.constexpr", "BLOCK", SCALING),
    "a constant": ("ops/scale.py", "FACTOR = 2", "FACTOR = 2.0", SCALING),
    "an item of a table": ("ops/scale.py", '"] = 5', '"] = 6', SCALING),
    "a branch not taken": ("ops/scale.py", "exp = tl.exp", "exp = tl.exp2", SCALING),
    "what is imported": ("ops/scale.py", "import fast as", "import faster as", SCALING),
    "a format": ("ops/scale.py", ":>{lone}", ":<{lone}", SCALING),
    "a helper": ("utils/shapes.py", '"log"](x)', '"log"](x + 1)', SCALING),
    "a registered function": ("utils/shapes.py", "bit_length", "bit_count", SCALING),
    "a later call on a kernel": ("ops/scale.py", '"cross"', '"each"', POINTWISE),
    "a code generator": ("utils/generator.py", "i < n", "i <= n", POINTWISE),
    "what generated code imports": ("utils/shapes.py", "return 1", "return 2", POINTWISE),
    "a side effect": ("utils/generator.py", "", "os.environ['TF32'] = '1'\n", POINTWISE),
    "tuning": (f"{ACME}/tune_configs.yaml", "4", "2", SCALING),
    "tuning for the architecture": (f"{ACME}/big/tune_configs.yaml", "", "scale: []", SCALING),
    "a default heuristic": (f"{NVIDIA}/heuristics_config_utils.py", "64", "128", SCALING),
    "a data file": ("ops/fused.yaml", "1", "2", {"fused"}),
    "a new override": (f"{ACME}/big/ops/__init__.py", "", "def scale(x): ...", {"fused"}),
    "an override of an export": (f"{ACME}/big/ops/__init__.py", "", "def lone(x): ...", {"late"}),
    "the descriptor": (f"{ACME}/__init__.py", "True", "False", set(KERNELS)),
    "broken syntax": ("utils/generator.py", "def ", "deaf ", POINTWISE),
}
NO_CHANGES = {
    "a comment": ("ops/scale.py", "# launch", "# start\n    # it"),
    "docstrings": ("ops/scale.py", '    """Doubles."""\n', ""),
    "line endings": ("ops/scale.py", "\n", "\r\n"),
    "a byte order mark": ("ops/scale.py", "", "\ufeff"),
    "brackets and commas": ("ops/scale.py", "grid(x, LIMITS)", "grid(\n(x),\nLIMITS,\n)"),
    "quotes": ("ops/scale.py", '"rank"', "'ra' 'nk'"),
    "the order of imports": ("ops/scale.py", "shapes, generated", "generated, shapes, unused"),
    "an unused function": ("utils/shapes.py", "return 0", "return 7"),
    "a script's body": ("ops/fused.py", "", 'if __name__ == "__main__":\n    print(1)\n'),
    "the version and the table": ("__init__.py", '"1.0"', '"2.0"'),
    "the vendor's unused ops": (f"{ACME}/__init__.py", "OPS = ()", "OPS = ('sort',)"),
    "the layout of YAML": (
        f"{ACME}/tune_configs.yaml",
        "\n  - num_warps: 4",
        " [{num_warps: 4}] #",
    ),
    "another op's tuning": (f"{ACME}/tune_configs.yaml", "other: []", "other: [1]"),
    "tuning that is overridden": (f"{NVIDIA}/tune_configs.yaml", "8", "16"),
    "another op's heuristic": (f"{NVIDIA}/heuristics_config_utils.py", "32", "16"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_reaches_the_kernels_that_use_it_and_no_others(root, name):
    *edit, expected = CHANGES[name]
    assert affected(root, *edit) == expected


@pytest.mark.parametrize("name", NO_CHANGES)
def test_an_edit_with_no_effect_changes_nothing(root, name):
    assert affected(root, *NO_CHANGES[name]) == set()


def test_a_change_inside_an_override_reaches_its_callers(root):
    (root / ACME / "big/ops/__init__.py").write_text("from .own import scale")
    (root / ACME / "big/ops/own.py").write_text("from big.helper import N\ndef scale(x): return N")
    (root / ACME / "big/helper.py").write_text("N = 1")
    assert affected(root, f"{ACME}/big/helper.py", "1", "2") == {"fused"}


def test_digests_are_the_same_in_any_folder_and_on_any_python(root, tmp_path):
    """Users' locks hold such values, so another way to work them out needs a new format."""
    moved = shutil.copytree(root, tmp_path / "site-packages" / "flag_gems")
    assert (
        digests(root)
        == digests(moved)
        == {
            "scale": "23ba3290350a1378",
            "lone": "dae71070358a0253",
            "fused": "046fd1b64c5c0d91",
            "late": "2ad38b6f33a355b0",
        }
    )


def test_cycles_end(root):
    (root / "utils/__init__.py").write_text("from . import *\nfrom ..ops.scale import generated")
    assert len(set(digests(root).values())) == len(KERNELS)


def test_an_f_string_is_the_same_however_the_parser_splits_it():
    (field,) = ast.parse('f"{x}"', mode="eval").body.values
    parts = (["a", "", "b", field, ""], ["ab", field], ["a", field, "b"])
    split, whole, other = (
        syntax.canonical(ast.JoinedStr([p if p is field else ast.Constant(p) for p in each]))
        for each in parts
    )
    assert split == whole != other
