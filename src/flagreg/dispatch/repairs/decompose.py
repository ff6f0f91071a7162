"""The `decompose` remedy: runs a call as other aten ops, which are routed in turn."""

from dataclasses import replace
from typing import Any

from flagreg.aten.schema import Argument
from flagreg.compat import decompositions
from flagreg.dispatch import scalars
from flagreg.dispatch.repairs import cast, results
from flagreg.dispatch.repairs.call import Call
from flagreg.dispatch.repairs.prediction import Declined
from flagreg.dispatch.replay import tracing
from flagreg.dispatch.traits import Trait, traits


def decompose(call: Call) -> Any:
    op, function = call.op, decompositions.from_table(call.op)
    # The table comes first, since many composites only call another form of the same op.
    if function is None and (composite := decompositions.of_composite(op)):
        tracing.refuse()  # C++ may compute where no mode sees it
        args, kwargs = op.unbind(call.values)
        return composite(*args, **kwargs)
    if function is None or call.values.get("generator") is not None:
        raise Declined("torch cannot decompose this call")
    if any(t.is_floating_point() and t.itemsize == 1 for t in results.operands(call.values)):
        raise Declined("PyTorch has no arithmetic on float8, so a part would raise")
    if Trait.NORM in traits(op) and not call.values["input"].numel():
        raise Declined("a norm's kernel and its decomposition differ on an empty input")
    if Trait.INDEXES_PADDING in traits(op) and max(call.values.get("dilation") or [1]) > 1:
        raise Declined("a dilated window may hold only padding")
    if Trait.ROUNDS_OPERANDS in traits(op) and _has_to_round(call):
        raise Declined("the decomposition does not round the two sides as the kernel does")
    # A kernel may hand back an empty operand as its result, which torch's primitives refuse.
    if op.is_pointwise and (empty := call.empty_result()) is not None:
        return empty
    device, widened = call.device, cast.casting(cast.opmath(op))

    def rewrite(argument: Argument, value: Any) -> Any:
        # Otherwise a part would allocate beside a CPU scalar, and leave its result there.
        return results.moved(widened(argument, value), device)

    def run(*args: Any, **kwargs: Any) -> Any:
        if (result := function(*args, **kwargs)) is NotImplemented:
            raise Declined("torch cannot decompose this call")
        return result

    return _with_shaped_statistics(call).rewritten(rewrite, run)


def _has_to_round(call: Call) -> bool:
    is_mixed = len({tensor.dtype for tensor in results.operands(call.values)}) > 1
    return is_mixed or scalars.TESTS["inexact-scalar"](call.op)(*call.op.unbind(call.values))


def _with_shaped_statistics(call: Call) -> Call:
    """Shapes layer norm's statistics. A kernel may save them flat, as PyTorch's own read them."""
    if Trait.FLAT_STATISTICS not in traits(call.op):
        return call
    values, rank = call.values, len(call.values["normalized_shape"])
    shape = (*values["input"].shape[:-rank], *[1] * rank)
    shaped = {name: values[name].reshape(shape) for name in ("mean", "rstd") if name in values}
    return replace(call, values=values | shaped)
