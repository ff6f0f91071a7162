"""The private APIs of torch, Triton and FlagGems are used only in their adapters."""

import ast

import pytest
from support import ROOT

SOURCE = ROOT / "src" / "flagreg"
# The simulator implements a device and a driver, which neither library has a public way to do.
ADAPTERS = {
    "torch": ("compat/", "sim/backend.py"),
    "triton": ("compat/", "sim/interpreter/", "sim/drivers.py"),
    "flag_gems": ("providers/flag_gems/",),
}
FROM_PYTHON = {"_getframe", "_current_frames", "_exit", "_replace", "_asdict"}
TREES = {
    path.relative_to(SOURCE).as_posix(): ast.parse(path.read_bytes())
    for path in SOURCE.rglob("*.py")
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names():
    """The private names that flagreg's own code defines."""
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    attributes = (
        n for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) == "self"
    )
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    return {node.attr for node in attributes} | {node.name for node in functions}


OWN = own_names() | FROM_PYTHON


def uses(tree):
    """Each use, and the libraries whose adapters may have it. Any import of the last two counts."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names) | ast.ImportFrom(_, names):
                for name in (f"{getattr(node, 'module', '')}.{n.name}".lstrip(".") for n in names):
                    library, *parts = name.split(".")
                    if library in ADAPTERS and (library != "torch" or any(map(is_private, parts))):
                        yield name, [library]
            case ast.Attribute(_, name) | ast.Call(
                ast.Name("getattr"), [_, ast.Constant(name), *_]
            ):
                if is_private(name) and name not in OWN:
                    yield name, list(ADAPTERS)
            case ast.Constant(str(text)) if text.startswith(("flag_gems.", "FLAGGEMS_", "GEMS_")):
                yield text, ["flag_gems"]


def strays(file, tree):
    return [
        name
        for name, libraries in uses(tree)
        if not any(file.startswith(ADAPTERS[each]) for each in libraries)
    ]


def test_no_private_api_is_used_outside_an_adapter():
    assert {file: found for file, tree in TREES.items() if (found := strays(file, tree))} == {}


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.anything()",
        "op.overload._handle",
        "getattr(host, '_sleep')",
        "from torch.utils._pytree import tree_map",
        "from torch import _dynamo",
        "import triton",
        "from flag_gems.ops import add",
        "os.environ['FLAGGEMS_CACHE_DIR']",
    ],
)
def test_each_kind_of_use_is_found(source):
    assert strays("dispatch/router.py", ast.parse(source))
