"""Keeps Inductor from generating what a manifest rules out. Such an op runs as the routed one."""

import copy
import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._inductor import config, decomposition, graph, pattern_matcher
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.fx import GraphModule, Node

from flagreg.compat import ops
from flagreg.compat.changes import Changes
from flagreg.compat.inductor import Policy, scan
from flagreg.compat.torch_runtime import tree_leaves
from flagreg.errors import FlagregWarning

_MOST_ATTEMPTS = 5


class _Unfit(Exception):
    """Some kernel of a graph is one that the chip's compiler cannot build."""


class _Attempt(threading.local):
    """The graph that this thread is compiling. Its nodes are known by name."""

    def __init__(self) -> None:
        self.eager: set[str] = set()
        self.blamed: set[str] = set()
        self.refused: set[str] = set()


_attempt = _Attempt()


def constrain(policy: Policy, changes: Changes, *, owns_backend: bool) -> None:
    compiler: Any = sys.modules["torch._inductor.compile_fx"]
    _configure(policy, changes)
    _wrap(changes, compiler, "select_decomp_table", partial(_decompositions, policy))
    # A graph's key in the cache pickles it, by this name.
    changes.set(decomposition, "select_decomp_table", compiler.select_decomp_table)
    for module in (graph, pattern_matcher):
        _wrap(changes, module, "fallback_node_due_to_unsupported_type", partial(_is_eager, policy))
    _wrap(changes, TritonScheduling, "define_kernel", partial(_define, policy, owns_backend))
    _wrap(changes, graph.GraphLowering, "codegen", _codegen)
    _wrap(changes, compiler, "_compile_fx_inner", _compile)
    _wrap(changes, torch._C._dynamo.guards, "assert_size_stride", _restride)
    _wrap(changes, torch._C._dynamo.guards, "assert_alignment", _realign)
    if policy.counting:
        _wrap(changes, CachingAutotuner, "run", partial(_counted, policy.counting))


def _wrap(changes: Changes, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` takes the original function first."""
    original = getattr(owner, name)
    changes.set(
        owner, name, wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs))
    )


def _configure(policy: Policy, changes: Changes) -> None:
    shared, key = torch.compiler.config, policy.key()
    settings: list[tuple[Any, str, Any]] = [(config, "size_asserts", True)]
    if key is None:
        settings += [(config, "fx_graph_cache", False)]
    else:
        settings += [(shared, "cache_key_tag", f"{shared.cache_key_tag} flagreg {key}")]
    if policy.is_foreign or not policy.has_int64:  # its generator's seeds are int64
        settings += [(config, "fallback_random", True), (config, "layout_optimization", False)]
    if not policy.has_int64:
        settings += [(config, "assume_32bit_indexing", True)]
    for module, name, value in settings:
        changes.on_undo(partial(setattr, module, name, getattr(module, name)))
        setattr(module, name, value)


def _runs_eagerly(policy: Policy, overload: Any, values: Any) -> bool:
    """`values` holds a call's arguments, and perhaps its results."""
    leaves = tree_leaves(values)
    tensors = [each for each in leaves if isinstance(each, Tensor)]
    places = [*(x.device for x in tensors), *(x for x in leaves if isinstance(x, torch.device))]
    if not isinstance(overload, torch._ops.OpOverload) or all(
        place.type != policy.device.name for place in places
    ):
        return False
    dtypes = {x.dtype for x in tensors} | {x for x in leaves if isinstance(x, torch.dtype)}
    return policy.runs_eagerly(ops.op_of(overload), dtypes)


def _decompositions(policy: Policy, original: Callable[[], dict[Any, Any]]) -> dict[Any, Any]:
    """An op that will run eagerly is kept whole."""

    def guarded(overload: Any, function: Any) -> Any:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            is_eager = _runs_eagerly(policy, overload, (args, kwargs))
            return NotImplemented if is_eager else function(*args, **kwargs)

        return decompose

    return {overload: guarded(overload, function) for overload, function in original().items()}


def _is_eager(policy: Policy, original: Any, node: Node, *args: Any, **kwargs: Any) -> bool:
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    if not policy.has_int64 and _is_given_a_size(node):
        values.append(torch.int64)  # a product of sizes may need all of its bits
    is_eager = node.name in _attempt.eager or _runs_eagerly(policy, node.target, values)
    return is_eager or bool(original(node, *args, **kwargs))


def _is_given_a_size(node: Node) -> bool:
    """Whether a call computes with a number that is only known when the graph runs."""
    arguments = getattr(getattr(node.target, "_schema", None), "arguments", ())
    return any(
        str(argument.type) in ("Tensor", "number", "Optional[number]")
        and isinstance(value, Node)
        and isinstance(value.meta.get("val"), torch.SymInt | torch.SymFloat)
        for argument, value in zip(arguments, node.args, strict=False)
    )


def _define(
    policy: Policy,
    owns_backend: bool,
    original: Any,
    self: Any,
    source: str,
    schedule: Any,
    kernel: Any,
) -> Any:
    if f"type={policy.device.name!r}" not in source:
        return original(self, source, schedule, kernel)
    source = source if policy.has_int64 else scan.with_narrow_places(source)
    if refused := scan.refused(source, kernel.triton_meta, policy, owns_backend=owns_backend):
        buffers = (getattr(each, "node", None) for each in schedule)
        nodes = [node for buffer in buffers if buffer for node in buffer.origins]
        fused = [node for node in nodes if node.name not in _attempt.eager]
        _attempt.blamed |= {node.name for node in scan.blamed(fused, refused)}
        _attempt.refused |= refused
    return original(self, source, schedule, kernel)


def _codegen(original: Any, lowered: Any) -> Any:
    """Stops a graph once all its kernels have been scanned, and before any is loaded."""
    code = original(lowered)
    if _attempt.refused:
        raise _Unfit
    return code


def _compile(original: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Compiles a graph again with more of its nodes eager, until the chip can build its kernels."""
    pristine = copy.deepcopy(module)
    try:
        for _ in range(_MOST_ATTEMPTS):
            _attempt.refused, _attempt.blamed = set(), set()
            try:
                return original(module, *args, **kwargs)
            except Exception:
                if not _attempt.refused:
                    raise
            if _attempt.blamed <= _attempt.eager:
                break
            _attempt.eager |= _attempt.blamed
            module = copy.deepcopy(pristine)
        lacking = ", ".join(sorted(_attempt.refused))
    finally:
        _attempt.eager, _attempt.refused = set(), set()
    message = f"a compiled graph runs eagerly, since its kernels need {lacking}"
    warnings.warn(message, FlagregWarning, stacklevel=2)
    return make_boxed_func(pristine.forward)


def _restride(original: Any, tensor: Any, sizes: Any, strides: Any, *origin: str) -> None:
    """A routed kernel may lay its result out otherwise than Inductor has assumed."""
    try:
        original(tensor, sizes, strides, *origin)
    except AssertionError:
        if not (origin and origin[0].startswith("torch.ops.") and tensor.shape == tuple(sizes)):
            raise
        tensor.set_(tensor.new_empty_strided(sizes, strides).copy_(tensor))


def _realign(original: Any, tensor: Any, *rest: Any) -> None:
    """A routed kernel may give several results as parts of one buffer."""
    try:
        original(tensor, *rest)
    except AssertionError:
        tensor.set_(tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor))


def _counted(counting: Any, original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    with counting(tuner.fn.__name__, args):
        return original(tuner, *args, **kwargs)
