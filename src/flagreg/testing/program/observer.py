"""Observes every call to the provider's kernels, inside one of the program's processes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch

from flagreg.compat import triton_hooks
from flagreg.compat.ops import Args, Kwargs, Op, Step, as_kernel
from flagreg.dispatch import evaluator
from flagreg.dispatch.installation import Installation
from flagreg.dispatch.observer import Observer, Target
from flagreg.rules.conditions import ALWAYS
from flagreg.rules.rule import PROVIDER_KERNEL, Rule
from flagreg.testing import device
from flagreg.testing.calls import Call
from flagreg.testing.program import call_site, reference
from flagreg.testing.program.options import RunOptions
from flagreg.testing.program.records import Record, Recorder
from flagreg.testing.program.reference import LiveCall
from flagreg.testing.samples.forms import is_random

_hooks = ExitStack()


class Undecided(Exception):
    """Nothing can be concluded about a call. The message says why."""


class ProgramObserver(Observer):
    """Runs the program normally, and diverts the calls that the options name.

    It never synchronises, so a fault that depends on timing still shows. Subclasses change `run`.
    """

    watches_launches: ClassVar[bool] = True

    def __init__(self, installation: Installation, options: RunOptions, recorder: Recorder) -> None:
        self.manifest, self.accelerator = installation.manifest, installation.accelerator
        self.options, self.recorder, self.host = options, recorder, self.accelerator.host
        self._launched: set[object] = set()
        """The kernels that the program's present call has launched."""
        recorder.write(Record(platform=device.platform(self.accelerator)))
        if self.watches_launches:
            _hooks.enter_context(triton_hooks.before_each_launch(self._on_launch))

    def _on_launch(self, metadata: Any) -> None:
        """Counts each new kernel as progress, since an autotuner may spend minutes in one call."""
        if (function := metadata.get()["function"]) not in self._launched:
            self._launched.add(function)
            self.recorder.heartbeat()

    def run(self, call: LiveCall) -> Any:
        """Makes a call that the manifest and the options both give to the provider."""
        return call.run_kernel()

    def wrap(self, target: Target, rule: Rule, step: Step) -> Step:
        if rule.action != PROVIDER_KERNEL:
            return step
        op, key, recorder, only = target.op, target.op.key, self.recorder, self.options.only
        conditions = self.options.diverted.get(key, ()) if only is None or key in only else [ALWAYS]
        is_diverted = conditions and evaluator.any_of(conditions, op, self.accelerator)

        def observed(keyset: Any, args: Args, kwargs: Kwargs) -> Any:
            call = LiveCall(
                op, as_kernel(step, keyset), as_kernel(target.previous, keyset), args, kwargs
            )
            if not recorder.status.pending:
                self._launched.clear()
                recorder.heartbeat()
            try:
                if reference.thread.reference_only or (is_diverted and is_diverted(args, kwargs)):
                    return call.run_reference()
                if key not in recorder.counts.calls:
                    recorder.write(Record(key=key, reached=call_site.of(call.bind())))
                recorder.counts.calls[key] += 1
                return self.run(call)
            except reference.NoReference:
                provider = self.accelerator.provider.title
                self.unchecked(key, f"only {provider} has a kernel for the call, so it ran there")
                return call.run_kernel()

        return observed

    def lets_generate(self, op: Op) -> bool:
        only = self.options.generated
        self.recorder.heartbeat()
        if op.overload.namespace != "aten":  # no manifest can name it
            return only is None or bool(only)
        if self.recorder.is_new("generated", op.key):
            self.recorder.write(Record(key=op.key, generated=True))
        return op.key not in self.options.diverted and (only is None or op.key in only)

    def launches_generated(self) -> None:
        self.recorder.heartbeat()

    def unchecked(self, key: str, reason: str) -> None:
        if self.recorder.is_new(key, reason):
            self.recorder.write(Record(key=key, unchecked=reason))

    def device_of(self, call: Call) -> torch.device:
        name = self.accelerator.device.name
        places = [*(tensor.device for tensor in call.operands.values()), call.value("device")]
        return next((at for at in places if at and at.type == name), torch.device(name))

    @contextmanager
    def errors_noted(self, key: str, place: torch.device) -> Iterator[None]:
        """Notes an error in our own work, such as running out of memory. The program goes on."""
        try:
            with torch.no_grad():
                yield
        except Undecided as reason:
            self.unchecked(key, str(reason))
        except Exception as error:
            if not device.is_healthy(place):
                raise
            is_full = isinstance(error, torch.OutOfMemoryError)
            detail = triton_hooks.describe_error(error)
            self.unchecked(key, "the device was out of memory" if is_full else detail)

    @contextmanager
    def random_state_kept(self, call: Call, place: torch.device) -> Iterator[None]:
        """Restores the generators, so that the program draws what it would draw unobserved."""
        if not is_random(call):
            yield
            return
        generator = call.value("generator")
        own = generator and generator.get_state()
        state = self.host.get_rng_state(place) if hasattr(self.host, "get_rng_state") else None
        with torch.random.fork_rng(devices=[]):
            try:
                yield
            finally:
                if generator:
                    generator.set_state(own)
                if state is not None:
                    self.host.set_rng_state(state, place)
