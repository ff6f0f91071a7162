"""Compares random draws. Reproducers carry a copy of `difference`, so it needs only torch."""

import torch

from flagreg.aten.names import family
from flagreg.testing.calls import Call


def difference(ours: torch.Tensor, native: torch.Tensor, exact: torch.Tensor) -> str | None:
    """How a kernel's draws differ from the reference's, and from a draw in float64.

    Each test raises a false alarm less than once in a billion runs.
    """
    step = torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0.0
    ours, native, exact = (draws.flatten().double() for draws in (ours, native, exact))
    if (bad := int((~ours.isfinite()).sum())) and native.isfinite().all():
        return f"{bad} of {len(ours)} draws are not finite"
    if len(ours) < 64:
        return None

    def distance(a: torch.Tensor, b: torch.Tensor) -> float:
        a, b = a.sort().values, b.sort().values
        points = torch.cat([a, b])[:: max(len(a) // 4096, 1)].contiguous()
        # Many draws may share a value, as dropout's do, and that may be off by a rounding.
        beyond = points + (step * points.abs()).nan_to_num(0, 0, 0)
        ahead = (
            torch.searchsorted(x, points, right=True) - torch.searchsorted(y, beyond, right=True)
            for x, y in ((a, b), (b, a))
        )
        return max(float(gaps.max()) for gaps in ahead) / len(a)

    def excess(a: torch.Tensor, b: torch.Tensor) -> tuple[float, int, int] | None:
        """A bound in the upper tail of `b` that too many of `a` pass, and the two counts."""
        tail = b.topk(len(b) // 1000 + 1).values
        for bound in tail[[len(tail) // 10, -1]].tolist():
            # Where draws pile up at the end of their range, a step may be a part of that range.
            width = float(tail[0] - b.min()) if bound == tail[0] else 0.0
            more = int((a > bound + 2 * step * max(abs(bound), width)).sum())
            if more - (fewer := int((b > bound).sum())) > 6.5 * (more + fewer) ** 0.5:
                return bound, more, fewer
        return None

    # Kolmogorov and Smirnov's test, on the draws and then on the steps between neighbours.
    limit = (22 / len(ours)) ** 0.5 + 2 * step
    if (gap := distance(ours, native)) > limit:
        return f"the distribution is off by {gap:.3f}, and chance explains {limit:.3f}"
    if (gap := distance(ours.diff(), native.diff())) > 2 * limit:
        return f"neighbouring draws are related: their steps are off by {gap:.3f}"
    for sign, side in ((1, "above"), (-1, "below")):
        mine, theirs = sign * ours, torch.maximum((sign * native).max(), (sign * exact).max())
        # A bound of up to 1 is exact, unless the kernel's draws round the reference's another way.
        is_shared = bool((mine == (sign * native).max()).any())
        rounding = 2 * step * (theirs.abs() - int(is_shared)).relu()
        if (beyond := int((mine > theirs + rounding).sum())) >= 32:
            return f"{beyond} draws lie {side} all of the reference's, up to {sign * mine.max():g}"
        if (missed := int((sign * native > mine.max() + 4 * step * mine.abs().max()).sum())) >= 32:
            return f"{missed} of the reference's draws lie {side} all of the kernel's"
        references = [sign * native, sign * exact]
        for how, found in (
            ("often", [excess(mine, other) for other in references]),
            ("seldom", [excess(other, mine) for other in references]),
        ):
            if found[0] and found[1]:
                bound, more, fewer = found[0]
                counts = (more, fewer) if how == "often" else (fewer, more)
                times = f"{counts[0]} times, and the reference's {counts[1]}"
                return f"its draws lie {side} {sign * bound:g} too {how}: {times}"
    return None


def saturated(call: Call, draws: torch.Tensor) -> torch.Tensor:
    """Makes finite the draws of a heavy tail that rightly pass float16's largest value."""
    if draws.dtype is torch.float16 and family(call.key) in ("cauchy", "log_normal"):
        return draws.nan_to_num(torch.nan)
    return draws


def impossible(call: Call, draws: torch.Tensor) -> str | None:
    """Finds a draw whose probability is 0, of which one is enough to fail a kernel."""
    name = family(call.key)
    if not draws.numel():
        return None
    if name == "randperm" and len(draws.unique()) < len(draws) and not draws.is_floating_point():
        return "the result is not a permutation"
    if name in ("rand", "rand_like") and (draws.min() < 0 or draws.max() >= 1):
        return "a draw lies outside [0, 1)"
    if name == "multinomial":
        weights = call.arguments["self"]
        if draws.min() < 0 or draws.max() >= weights.size(-1):
            return "a category is out of range"
        if not weights.gather(-1, draws).all() and call.value("replacement"):
            return "a category of probability 0 was drawn"
        if not call.value("replacement") and not draws.sort().values.diff().all():
            return "a category was drawn twice without replacement"
    return None
