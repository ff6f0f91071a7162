"""The `decompose` remedy: runs a call as other aten ops, which are routed in turn."""

from dataclasses import replace
from typing import Any

from flagreg.compat import decompositions
from flagreg.dispatch.repairs import cast
from flagreg.dispatch.repairs.call import Call
from flagreg.dispatch.repairs.prediction import Declined


def decompose(call: Call) -> Any:
    op, function = call.op, decompositions.from_table(call.op)
    # The table comes first, since many composites only call another form of the same op.
    if function is None and (composite := decompositions.of_composite(op)):
        args, kwargs = op.unbind(call.values)
        return composite(*args, **kwargs)
    if function is None or call.values.get("generator") is not None:
        raise Declined("torch cannot decompose this call")

    def run(*args: Any, **kwargs: Any) -> Any:
        if (result := function(*args, **kwargs)) is NotImplemented:
            raise Declined("torch cannot decompose this call")
        return result

    return _with_shaped_statistics(call).rewritten(cast.casting(cast.opmath(op)), run)


def _with_shaped_statistics(call: Call) -> Call:
    """Shapes layer norm's statistics. A kernel may save them flat, as PyTorch's own read them."""
    if call.op.key != "native_layer_norm_backward.default":
        return call
    values, rank = call.values, len(call.values["normalized_shape"])
    shape = (*values["input"].shape[:-rank], *[1] * rank)
    if not values["input"].numel():
        raise Declined("the statistics of an empty input have no agreed shape")
    return replace(call, values=values | {n: values[n].reshape(shape) for n in ("mean", "rstd")})
