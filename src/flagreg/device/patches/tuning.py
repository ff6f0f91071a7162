"""The `tuned-configs` patch: autotuners take the listed choice of the nearest size."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from flagreg.cache import Cache
from flagreg.compat import tuners
from flagreg.compat.changes import Changes
from flagreg.compat.tuners import Request, Search
from flagreg.device.accelerator import Accelerator
from flagreg.manifest.patches import Choice, TunedConfigs

_HALVES = {"float16", "bfloat16"}


def tuned_configs(spec: TunedConfigs, accelerator: Accelerator, changes: Changes) -> None:
    own = accelerator.warmed.choices if accelerator.warmed else ()
    use(changes, (*own, *spec.choices), always=True)
    changes.note(f"every autotuner: takes one of {len(spec.choices)} listed choices, or its first")
    if spec.pointwise_tile:
        accelerator.provider.use_pointwise_tile(changes, spec.pointwise_tile)


def use(changes: Changes, choices: Iterable[Choice], *, always: bool) -> None:
    tuners.choose(chooser(choices, always=always))
    changes.on_undo(partial(tuners.choose, None))


def chooser(choices: Iterable[Choice], *, always: bool) -> tuners.Chooser:
    """Follows choices. With `always`, a kernel that has none takes its first configuration."""
    by_kernel = defaultdict[str, list[Choice]](list)
    for choice in choices:
        by_kernel[choice.kernel].append(choice)
    ranked = Cache[Request, list[Choice]]()

    def choose(search: Search) -> list[int]:
        request = search.request
        if not (always or request.kernel in by_kernel):
            return []
        if (nearest := ranked.get(request)) is None:
            listed = by_kernel.get(request.kernel, ())
            nearest = ranked[request] = sorted(listed, key=partial(distance, request))
        # `verify` draws from what the tuner offers, so no other configuration is ever checked.
        offered = [search.settings(index).items() for index in range(len(search.configs))]
        # A release may give its configurations more settings than a choice names.
        order = [
            index
            for each in nearest
            for index, settings in enumerate(offered)
            if each.config.items() <= settings
        ]
        return list(dict.fromkeys([*order, *range(len(offered))]))

    return choose


def distance(request: Request, choice: Choice) -> tuple[bool, float]:
    """The dtype counts most, and then the ratios of the sizes."""
    is_alike = request.dtype == choice.dtype or {request.dtype, choice.dtype} <= _HALVES
    pairs = zip(request.sizes, choice.sizes, strict=False)
    return not is_alike, sum(math.log2(max(a, 1) / max(b, 1)) ** 2 for a, b in pairs)
