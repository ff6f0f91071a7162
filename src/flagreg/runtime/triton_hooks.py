"""The adapter for Triton's runtime."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def before_each_launch(hook: Callable[[Any], None]) -> Iterator[bool]:
    """Call `hook` before every launch, in any thread. Yields whether this Triton can do that."""
    import triton

    runtime = getattr(getattr(triton, "knobs", None), "runtime", None)
    chain = getattr(runtime, "launch_enter_hook", None)
    if chain is None or not hasattr(chain, "add"):
        yield False
        return
    chain.add(hook)
    try:
        yield True
    finally:
        chain.remove(hook)


def stream_getter() -> Callable[[int], Hashable]:
    """From a device's index to the handle of the stream that Triton would launch on."""
    import triton

    getter: Callable[[int], Hashable] = triton.runtime.driver.active.get_current_stream
    return getter


def settle_for_first_config() -> None:
    """From now on, autotuners take their smallest configuration that compiles, and time nothing.

    The trial launch still happens, so a kernel that must not run twice still shows it.
    """
    from triton.runtime import Autotuner

    prune, bench = Autotuner.prune_configs, Autotuner._bench

    def volume(config: Any) -> int:
        return math.prod(v for v in config.kwargs.values() if type(v) is int and v > 0)

    def smallest(tuner: Any, kwargs: Any) -> list[Any]:
        tuner.flagreg_settled = False
        return sorted(prune(tuner, kwargs), key=volume)[:3]

    def until_one_works(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if tuner.flagreg_settled:
            return [math.inf] * 3
        timings = bench(tuner, *args, **kwargs)
        tuner.flagreg_settled = math.isfinite(timings[0])
        return timings

    def once(launch: Callable[[], None], quantiles: Any) -> list[float]:
        launch()
        return [1.0] * len(quantiles)

    Autotuner.prune_configs, Autotuner._bench = smallest, until_one_works
    Autotuner.do_bench = staticmethod(once)
