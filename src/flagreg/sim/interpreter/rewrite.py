"""Rewrites a kernel's source so that Python runs it as Triton's compiler would read it."""

import ast
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

LANGUAGE = "_language_"
"""The name under which rewritten code finds `flagreg.sim.interpreter.language`."""


def _helper(name: str, *args: ast.expr, keywords: list[ast.keyword] | None = None) -> ast.Call:
    function = ast.Attribute(ast.Name(LANGUAGE, ast.Load()), name, ast.Load())
    return ast.Call(function, list(args), keywords or [])


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        unpacks = isinstance(node.targets[0], ast.Tuple)
        node.value = _helper("unpacked" if unpacks else "assigned", self.visit(node.value))
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if node.value is not None:
            constant = "constexpr" in ast.unparse(node.annotation)
            value = self.visit(node.value)
            node.value = value if constant else _helper("assigned", value)
        return node

    def _branch(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _helper("condition", node.test)
        return node

    visit_If = visit_IfExp = visit_While = _branch

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(nothing, self.visit(value)) for value in node.values]
        return _helper("boolean", ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _helper("negated", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            return node
        return _helper("attribute", node.value, ast.Constant(node.attr))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return _helper("call", node.func, *node.args, keywords=node.keywords)


@cache
def rewritten(kernel: Any, language: Any) -> Callable[..., Any]:
    """A `JITFunction` as a Python function. Its tracebacks point at the original source."""
    original = kernel.fn
    definition = ast.parse(kernel.src).body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.body = [_Rewriter().visit(statement) for statement in definition.body]
    definition.returns, definition.args.defaults = None, []
    for argument in definition.args.args:
        argument.annotation = None
    lines, first = inspect.getsourcelines(original)
    decorators = next(i for i, line in enumerate(lines) if line.lstrip().startswith("def "))
    ast.increment_lineno(definition, first + decorators - 1)

    # An enclosing function supplies the helpers and any closure, and leaves the globals untouched.
    closure = {LANGUAGE: language, **inspect.getclosurevars(original).nonlocals}
    name, definition.name = definition.name, "kernel_"
    tree = ast.parse(f"def enclose({', '.join(closure)}): return kernel_")
    assert isinstance(tree.body[0], ast.FunctionDef)
    tree.body[0].body.insert(0, definition)
    scope: dict[str, Any] = {}
    code = compile(ast.fix_missing_locations(tree), original.__code__.co_filename, "exec")
    exec(code, original.__globals__, scope)
    function: Callable[..., Any] = scope["enclose"](**closure)
    function.__defaults__, function.__code__ = (
        original.__defaults__,
        function.__code__.replace(co_name=name),
    )
    return function
