"""Rewrites results so that every right answer to a call looks the same."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flagreg.aten.names import family
from flagreg.testing.calls import Call

Values = dict[str, Any]


def _within(indices: Tensor, size: int) -> Tensor:
    """Raises for an index that is out of range, which on a device would end the process."""
    if indices.numel() and not 0 <= indices.min() <= indices.max() < size:
        raise IndexError
    return indices


def _picked(call: Call, indices: Tensor) -> Tensor:
    """The elements that indices point at. Of several equal ones, any is right."""
    source: Tensor = call.arguments["self"]
    dim = call.value("dim")
    if dim is None or not source.ndim:
        return source.flatten()[_within(indices, source.numel())]
    kept = indices if indices.ndim == source.ndim else indices.unsqueeze(dim)
    return source.gather(dim, _within(kept, source.size(dim))).view(indices.shape)


def _argmax(call: Call, values: Values) -> Values:
    return {name: _picked(call, indices) for name, indices in values.items()}


def _with_indices(call: Call, values: Values) -> Values:
    return {k: _picked(call, v) if k in _INDICES else v for k, v in values.items()}


def _ranked(call: Call, values: Values) -> Values:
    """Rewrites `sort` and `topk`, which may order ties freely but name each element once."""
    if call.value("stable"):
        return values
    dim, indices = call.value("dim"), values["result[1]" if len(values) > 1 else "result"]
    values = _with_indices(call, values) if len(values) > 1 else _argmax(call, values)
    if not call.value("sorted", True):
        values = {name: value.sort(dim).values for name, value in values.items()}
    repeats = (indices.sort(dim).values.diff(dim=dim) == 0).sum() if indices.ndim else 0
    return values | {"the count of repeated indices": int(repeats)}


def _pooled(call: Call, values: Values) -> Values:
    source, indices = call.arguments["self"].flatten(-2), values["result[1]"].flatten(-2)
    return values | {"result[1]": source.gather(-1, _within(indices, source.size(-1)))}


def _unique(call: Call, values: Values) -> Values:
    """Rewrites `unique`, whose inverse and counts are undefined unless they were asked for."""
    found = values["result[0]"]
    ordered = call.value("sorted", True)
    order = torch.arange(len(found)) if ordered and found.ndim else found.argsort()
    result = {"result[0]": found if ordered else found[order]}
    if call.value("return_inverse"):
        inverse = values["result[1]"]
        result["result[1]"] = inverse if ordered else found[_within(inverse, len(found))]
    if call.value("return_counts"):
        result["result[2]"] = values["result[2]"] if ordered else values["result[2]"][order]
    return result


def _resized(call: Call, values: Values) -> Values:
    """What a tensor has grown by holds whatever its memory held."""
    kept = call.arguments["self"].numel()
    return {name: x.flatten()[:kept] if x.is_contiguous() else x for name, x in values.items()}


_HALF = (torch.float16, torch.bfloat16)
_INDICES = ("result[1]", "indices")
_REWRITES: dict[str, Callable[[Call, Values], Values]] = {
    **dict.fromkeys(("argmax", "argmin"), _argmax),
    **dict.fromkeys(
        ("max", "min", "cummax", "cummin", "kthvalue", "median", "nanmedian", "mode"), _with_indices
    ),
    **dict.fromkeys(("sort", "argsort", "topk"), _ranked),
    **dict.fromkeys(("_unique", "_unique2"), _unique),
    **dict.fromkeys(("resize", "resize_as"), _resized),
    "max_pool2d_with_indices": _pooled,
}
_SAVING = ("log_sigmoid_forward", "_ctc_loss", "_embedding_bag", "_embedding_bag_forward_only")
"""All but their first result is saved for the gradient, in each backend's own form."""
_BATCH_NORMS = ("native_batch_norm", "_native_batch_norm_legit")
_NORMS = ("native_layer_norm", "native_group_norm", *_BATCH_NORMS, "_weight_norm_interface")


def defined(call: Call, values: Values) -> Values:
    """The results that a caller may rely on."""
    name, unwanted = family(call.key), set()
    if mask := call.value("output_mask"):
        unwanted = {f"result[{index}]" for index, wanted in enumerate(mask) if not wanted}
        if name == "native_batch_norm_backward" and call.value("weight") is None:
            unwanted |= {"result[1]", "result[2]"}  # CUDA gives them the absent weight's shape
    elif name in _BATCH_NORMS and not call.value("training"):
        values = _with_running_statistics(call, values)
    elif name.startswith("nll_loss") and name.endswith("forward") and call.value("reduction") != 1:
        unwanted = {"result[1]"}  # the total weight, which only a mean divides by
    elif name == "_flash_attention_forward":  # the rest is for dropout, in each backend's own form
        unwanted = values.keys() - {"result[0]", "result[1]"}
    elif name in _SAVING:
        unwanted = values.keys() - {"result[0]"}
    elif "unique" in name:
        flags = {"result[1]": "return_inverse", "result[2]": "return_counts"}
        unwanted = {result for result, flag in flags.items() if not call.value(flag)}
    outs = [argument.name for argument in call.op.arguments if argument.is_out]
    unwanted |= {out for index, out in enumerate(outs) if f"result[{index}]" in unwanted}
    values = {key: value for key, value in values.items() if key not in unwanted}
    if name in _NORMS:  # the backward pass reads their statistics as flat arrays
        saved = {k: v for k, v in values.items() if k in ("result[1]", "result[2]")}
        values |= {k: v.flatten() for k, v in saved.items() if isinstance(v, Tensor)}
    return values


def _with_running_statistics(call: Call, values: Values) -> Values:
    """Gives a frozen batch norm's saved statistics as CUDA's backward takes them.

    It uses those that were saved, and the running ones only where the saved ones are empty.
    """
    result = values["result[0]"]
    dtype = torch.promote_types(result.dtype, torch.float32)
    mean, variance = (call.value(f"running_{s}").to(result.device, dtype) for s in ("mean", "var"))
    running = {"result[1]": mean, "result[2]": (variance + call.value("eps")).rsqrt()}
    running |= {"save_mean": mean, "save_invstd": running["result[2]"]}
    return values | {k: v for k, v in running.items() if k in values and not values[k].numel()}


def with_statistics_narrowed(call: Call, values: Values, reference: Values) -> Values:
    """Lets a norm save its statistics in float32, as on a GPU, where the CPU's are half."""
    saved = ("result[1]", "result[2]") if family(call.key) in _NORMS else ()
    dtypes = {name: getattr(reference.get(name), "dtype", None) for name in saved}
    return values | {
        name: values[name].to(dtype)
        for name, dtype in dtypes.items()
        if dtype in _HALF and getattr(values.get(name), "dtype", None) is torch.float32
    }


def canonical(call: Call, values: Values) -> Values:
    """Rewrites a call's results. Raises `IndexError` or `RuntimeError` for a bad index."""
    name = family(call.key)
    if "empty" in name.split("_"):
        return {}
    return _REWRITES[name](call, values) if name in _REWRITES else values
