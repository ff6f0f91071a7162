"""What the workers of `flagreg tune` do. torch is imported only in them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from flagreg.manifest.models import Manifest
from flagreg.manifest.tiles import Sizes
from flagreg.review.results.tune import Choice, Cost, Signature
from flagreg.review.results.verify import Platform
from flagreg.testing import rehearsal
from flagreg.testing.pool import WorkerInfo
from flagreg.testing.rehearsal import Settings
from flagreg.testing.samples.call_file import Line
from flagreg.text import one_line

if TYPE_CHECKING:
    from flagreg.testing.calls import Call
    from flagreg.testing.comparison.outcome import Outcome
    from flagreg.tools.tune.switch import Mode, Ran, Switch
    from flagreg.tools.tune.timer import Timer

_CALLS_TO_REPLAY = 3
"""A call is seen, traced, and then replayed."""
_GRADIENT_ERROR = 0.05


class Problem(NamedTuple):
    """What a template asked for a tile for."""

    template: str
    facts: tuple[tuple[str, int], ...]


Tiling = Mapping[Problem, Sizes]


@dataclass
class Survey:
    """What one call did on each kernel, with no times yet."""

    signature: Signature
    platform: Platform
    modes: "dict[Choice | None, Mode]" = field(default_factory=dict)
    """The mode that reaches each kernel which is right."""
    tiling: Tiling = field(default_factory=dict)


@cache
def _started(worker: WorkerInfo, settings: Settings) -> "tuple[Switch, Timer]":
    def prepare(*arguments: Any) -> Any:
        from flagreg.dispatch.installation import Installation
        from flagreg.tools.tune.switch import Switch

        switches.append(switch := Switch())
        switch.installation = Installation(*arguments, observer=switch)
        return switch.installation

    switches: list[Switch] = []
    accelerator = rehearsal.install(worker, settings, prepare).accelerator
    from flagreg.testing.comparison import tolerance
    from flagreg.tools.tune.timer import Timer

    tolerance.smallest_piece = 2**25
    return switches[0], Timer(accelerator)


@contextmanager
def _tiled(forced: Tiling) -> Iterator[dict[Problem, Sizes]]:
    """Forces some tiles for a block, and notes all that are used."""
    from flagreg.kernels import limits

    def tile(template: str, facts: Mapping[str, int], own: Sizes) -> Sizes:
        problem = Problem(template, tuple((name, int(n)) for name, n in facts.items()))
        return used.setdefault(problem, forced.get(problem, (*own,)))

    used: dict[Problem, Sizes] = {}
    limits.overriding = tile
    try:
        yield used
    finally:
        limits.overriding = None


def _work(switch: "Switch", call: "Call") -> Callable[[], Any]:
    """Makes a call. A kernel that has a gradient of its own is run with that."""
    import torch

    (args, kwargs), dispatch = call.split(), call.op.dispatch
    kernels = (k.spec for k in switch.installation.manifest.aten_kernels)
    if not any(spec.differentiable and call.key in spec.ops for spec in kernels):
        return lambda: dispatch(*args, **kwargs)
    inputs = [x.requires_grad_() for x in list(call.data.values())[:3]]

    def with_gradients() -> Any:
        result = dispatch(*args, **kwargs)
        return result.detach(), *torch.autograd.grad(result, inputs, result.detach())

    return with_gradients


def _difference(call: "Call", ours: "Outcome", reference: "Outcome") -> str | None:
    import torch

    from flagreg.testing.program import checking
    from flagreg.testing.program.observer import Undecided

    with suppress(Undecided), torch.no_grad():
        mismatch = checking.check(call, ours, reference)
        # Gradients that were taken through a rounded result are held to their norm alone.
        is_gradient = (
            mismatch
            and call.op.returns == ["Tensor"]
            and "result[1]" in ours.values
            and mismatch.subject != "result[0]"
        )
        is_close = mismatch and is_gradient and mismatch.error and mismatch.error < _GRADIENT_ERROR
        return mismatch.text if mismatch and not is_close else None
    return None


def survey(worker: WorkerInfo, settings: Settings, line: Line) -> Survey:
    """Makes a call on each kernel, which compiles it, and compares that with the previous one."""
    switch, _ = _started(worker, settings)
    import torch

    from flagreg.testing import device
    from flagreg.testing.calls import dtype_name
    from flagreg.testing.comparison.outcome import Outcome

    accelerator, manifest = switch.installation.accelerator, switch.installation.manifest
    with rehearsal.on_device(accelerator, line) as build:
        call, reference = build(), None
        inputs = call.inputs.values()
        signature = Signature(
            call=call.brief,
            calls=line.calls,
            numel=max((x.numel() for x in inputs), default=None),
            contiguous=all(x.is_contiguous() for x in call.operands.values()),
            dtypes=sorted({dtype_name(x.dtype) for x in call.operands.values()}),
        )
        found = Survey(signature, device.platform(accelerator))
        modes: tuple[Mode, ...] = "previous", "now", "portable"
        for mode in modes:
            own = build() if call.op.mutates else call
            try:
                with _tiled({}) as tiling, switch.trying(mode, line.op, replaying=False) as ran:
                    outcome = Outcome.of(own, _work(switch, own)())
            except Exception as error:
                accelerator.host.synchronize()  # it raises if the device has faulted
                if mode == "now" or isinstance(error, torch.OutOfMemoryError):
                    raise
                if reference:
                    signature.wrong[mode] = one_line(f"it raised {error}", 200)
                continue
            reference = reference or outcome
            signature.runs_on = ran.on if mode == "now" else signature.runs_on
            if outcome is not reference and (how := _difference(call, outcome, reference)):
                signature.wrong[mode] = how
            elif mode == "now" or _may_serve(manifest, mode, ran):
                found.modes.setdefault(ran.on, mode)
                found.tiling = tiling if ran.on == "portable" else found.tiling
    return found


def _may_serve(manifest: Manifest, mode: "Mode", ran: "Ran") -> bool:
    """Whether an entry could send the call where it ran. The CPU is no choice."""
    if mode == "portable":
        return not ran.ended_on
    return "cpu" not in ran.ended_on and manifest.provider.repairs != "always"


def time_kernels(
    worker: WorkerInfo, settings: Settings, line: Line, modes: Sequence["Mode"]
) -> "dict[Mode, Cost]":
    switch, timer = _started(worker, settings)
    with rehearsal.on_device(switch.installation.accelerator, line) as build:
        work, costs = _work(switch, build()), {}
        for mode in modes:
            with switch.trying(mode, line.op, replaying=True):
                costs[mode] = timer.time(work, _CALLS_TO_REPLAY)
    return costs


def check_tiles(
    worker: WorkerInfo, settings: Settings, line: Line, tilings: Sequence[Tiling]
) -> list[Tiling]:
    """Compiles a call with other tiles, and returns those that give the first one's result."""
    switch, _ = _started(worker, settings)
    from flagreg.testing.comparison.outcome import Outcome

    host, right = switch.installation.accelerator.host, []
    with rehearsal.on_device(switch.installation.accelerator, line) as build:
        call, reference = build(), None
        for tiling in tilings:
            own = build() if call.op.mutates else call
            try:
                with _tiled(tiling), switch.trying("portable", line.op, replaying=False) as ran:
                    outcome = Outcome.of(own, _work(switch, own)())
            except Exception:  # as when the tile needs more on-chip memory than there is
                host.synchronize()
                if not reference:
                    raise
                continue
            if reference and ran.on == "portable" and not _difference(call, outcome, reference):
                right.append(tiling)
            reference = reference or outcome
    return right


def time_tiles(
    worker: WorkerInfo, settings: Settings, line: Line, tilings: Sequence[Tiling]
) -> list[float]:
    """The device's time for a call with each of some tilings."""
    switch, timer = _started(worker, settings)
    with rehearsal.on_device(switch.installation.accelerator, line) as build:
        work, times = _work(switch, build()), []
        for tiling in tilings:
            with _tiled(tiling), switch.trying("portable", line.op, replaying=False):
                times.append(timer.time(work, 1).device)
    return times
