"""`mode="reduce-overhead"`, in the graphs of a device that Inductor does not know."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flagreg.cache import Cache
from flagreg.compat.inductor import Policy
from flagreg.errors import FlagregWarning
from flagreg.text import one_line

Compiled = Callable[[list[Any]], Any]
"""Takes a list of inputs, and empties it."""

_MOST_GRAPHS = 32


def with_graphs(compiled: Any, policy: Policy) -> Compiled:
    """Takes Inductor's `CompiledFxGraph`. Its second call with the same sizes is captured."""
    host, name = policy.host, policy.device.name
    run: Compiled = compiled.current_callable
    kind = getattr(host, f"{name.upper()}Graph", None) or getattr(host, "CUDAGraph", None)
    if not (kind and hasattr(host, "graph")):
        return _without(run, f"{name} has no graphs")
    if len(compiled.device_types) > 1:
        return _without(run, "part of its work is on the CPU")
    static, written = set(compiled.fx_kwargs["static_input_idxs"]), compiled.mutated_input_idxs
    known = Cache[tuple[Any, ...], Compiled | None](_MOST_GRAPHS)

    def call(inputs: list[Any]) -> Any:
        key = tuple(
            x if not isinstance(x, Tensor) else (x.shape, x.stride(), at in static and x.data_ptr())
            for at, x in enumerate(inputs)
        )
        if key not in known or host.is_current_stream_capturing():
            known[key] = known.get(key)
            return run(inputs)
        if (replay := known.get(key)) is None:
            try:
                replay = _captured(run, inputs, kind(), host, static, written)
            except RuntimeError as error:
                replay = _without(run, f"its capture failed: {one_line(str(error), 200)}")
            known[key] = replay
        return replay(inputs)

    return call


def _without(run: Compiled, why: str) -> Compiled:
    message = f'mode="reduce-overhead" does nothing for this model, since {why}'
    warnings.warn(message, FlagregWarning, stacklevel=2)
    return run


def _memory(x: Tensor) -> Tensor:
    """All that a tensor spans, so that one which is expanded or has gaps can be copied as it is."""
    pairs = zip(x.shape, x.stride(), strict=True)
    return x.as_strided([x.numel() and 1 + sum((size - 1) * step for size, step in pairs)], [1])


def _twin(x: Tensor) -> Tensor:
    return _memory(x).clone().as_strided(x.shape, x.stride())


def _captured(
    run: Compiled, inputs: list[Any], graph: Any, host: Any, static: Any, written: Any
) -> Compiled:
    """Weights are read in place. Other inputs are copied in, and results are copied out."""
    copied = [at for at, x in enumerate(inputs) if isinstance(x, Tensor) and at not in static]
    own = [_twin(x.detach()) if at in copied else x for at, x in enumerate(inputs)]
    weights = {own[at].untyped_storage() for at in static if isinstance(own[at], Tensor)}
    with host.graph(graph):
        results = run(list(own))

    def is_fresh(x: Any) -> bool:
        return isinstance(x, Tensor) and x.untyped_storage() not in weights

    @torch.no_grad()
    def replay(given: list[Any]) -> Any:
        for at in copied:
            _memory(own[at]).copy_(_memory(given[at]))
        graph.replay()
        for at in written.intersection(copied):
            given[at].copy_(own[at])
        given.clear()
        return [_twin(x) if is_fresh(x) else x for x in results]

    return replay
