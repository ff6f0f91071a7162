"""The `fast-launch` patch: replays the allocations and launches of a call that it has seen."""

from functools import partial
from typing import Any

from flagreg.compat import triton_launch, tuners
from flagreg.compat.changes import Changes
from flagreg.compat.ops import Args, Kwargs, Step
from flagreg.dispatch.actions import Action
from flagreg.dispatch.observer import Target
from flagreg.dispatch.replay import tracing
from flagreg.dispatch.replay.cache import ReplayCache


class FastLaunch(Action):
    calls_previous = False

    def install(self, changes: Changes) -> None:
        triton_launch.require_support()
        capacity, compiles = self.entry.spec.capacity, self.entry.spec.compiled
        if "compiled" not in self.entry.spec.model_fields_set:
            compiles = not self.accelerator.is_simulated  # an interpreter would not repay the build
        device, capturing = self.accelerator.device.name, self.accelerator.is_capturing
        self.cache = ReplayCache(device, capacity, capturing, compiles=compiles)
        self.accelerator.provider.prepare_replay(changes, capacity)
        changes.on_undo(self.cache.clear)
        tuners.on_new_epoch.append(self.cache.clear)
        changes.on_undo(partial(tuners.on_new_epoch.remove, self.cache.clear))

    def build(self, target: Target) -> Step:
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
