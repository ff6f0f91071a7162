"""The `fast-launch` patch: replays the allocations and launches of a call that it has seen."""

from functools import partial
from typing import Any

from flagreg.compat import triton_launch, tuners
from flagreg.compat.changes import Changes
from flagreg.compat.ops import Args, Kwargs, Step
from flagreg.device import warm_folder
from flagreg.dispatch.actions import Action
from flagreg.dispatch.observer import Target
from flagreg.dispatch.replay import compiled, tracing
from flagreg.dispatch.replay.cache import ReplayCache


class FastLaunch(Action):
    calls_previous = False
    cache: ReplayCache | None = None
    """It is there while the ops are registered with the compiled route."""

    def install(self, changes: Changes) -> None:
        triton_launch.require_support()
        self.accelerator.provider.prepare_replay(changes, self.entry.spec.capacity)

    @property
    def is_compiled(self) -> bool:
        """Whether the manifest asks for the compiled route. An interpreter would not repay it."""
        spec = self.entry.spec
        is_given = "compiled" in spec.model_fields_set
        return bool(spec.compiled) if is_given else not self.accelerator.is_simulated

    def start(self, changes: Changes) -> None:
        """Has the ops that are built from now on use the compiled route, if it can be built."""
        spec, accelerator = self.entry.spec, self.accelerator
        if self.is_compiled and (module := compiled.load(warm_folder.path())):
            name, capturing = accelerator.device.name, accelerator.is_capturing
            cache = ReplayCache(module, name, spec.capacity, capturing, changes)
            changes.set(self, "cache", cache)
            tuners.on_new_epoch.append(cache.clear)
            changes.on_undo(partial(tuners.on_new_epoch.remove, cache.clear))

    def build(self, target: Target) -> Step:
        if self.cache is None:
            return target.kernel
        # A random op's launches differ in their offset. A kernel with further dispatch keys may
        # build its own autograd graph.
        if target.op.is_random or target.route.row.extra_keys:
            return self.cache.left_to_python(target.op, _untraced(target.kernel))
        return self.cache.wrap(target.op, tracing.launching(target.kernel))


def _untraced(kernel: Step) -> Step:
    def run(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
        tracing.refuse()
        return kernel(keyset, args, kwargs)

    return run
