"""Writes a script that shows one finding, and needs none of verify to run."""

import inspect
import textwrap
from typing import Any

import torch
from torch import Tensor

from flagreg.verify.calls import Call, Verbatim, cells, misalignment
from flagreg.verify.journal import Trial
from flagreg.verify.judge import distributions
from flagreg.verify.judge.compare import tolerance
from flagreg.verify.judge.outcome import MARGIN, filler
from flagreg.verify.results import Platform
from flagreg.verify.samples.forms import is_random
from flagreg.verify.settings import Settings
from flagreg.verify.worker.bench import Sample
from flagreg.verify.worker.rig import Rig

_MOST_VALUES = 4096

_SCRIPT = '''\
{header}

from contextlib import nullcontext
from math import inf, nan

import torch

{setup}

def operand(cells, dtype, size, stride, offset=0, device={device!r}):
    """A view into the middle of a buffer, so that a stray write shows."""
    filler = {filler} if dtype.is_floating_point else 1
    margin = torch.full(({margin} + offset,), filler, dtype=dtype)
    memory = torch.cat([margin, torch.as_tensor(cells, dtype=dtype), margin]).to(device)
    return memory.as_strided(size, stride, len(margin))


def attempt(kernels, seed=0):
    if seed is not None:
        torch.manual_seed(seed)
{operands}
    with kernels():
        result = torch.ops.aten.{key}({arguments})
        torch.{device}.synchronize()
    return {observed}

{helpers}
expected, actual = attempt(nullcontext), attempt(flaggems)
{check}
print("The kernel agrees with the reference.")
'''


def script(sample: Sample, trial: Trial, rig: Rig, settings: Settings, platform: Platform) -> str:
    call, device = sample.call, rig.device.type
    names = {place: place.replace("[", "_").removesuffix("]") for place in call.operands}
    lines = [f"{names[at]} = {_operand(t, at in call.on_cpu)}" for at, t in call.operands.items()]
    for place in sample.tiling.places if sample.tiling else ():
        repeats = [sample.tiling and sample.tiling.repeats, *[1] * (call.operands[place].ndim - 1)]
        lines.append(f"{names[place]} = {names[place]}.repeat({repeats})")
    named = call.having({place: Verbatim(name) for place, name in names.items()})
    args, kwargs = named.split()
    if call.bound_for("cpu").arguments.get("device"):
        kwargs["device"] = device
    observed, helpers, check = _check(sample, trial, names)
    header = f"{trial.call}: {trial.detail}. Seen on {platform}."
    return _SCRIPT.format(
        header=textwrap.indent(textwrap.fill(header, 98), "# "),
        setup=_setup(rig, settings),
        device=device,
        margin=MARGIN,
        filler=filler(torch.float32),
        operands="\n".join(
            textwrap.fill(
                line, 100, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False
            )
            for line in lines
        ),
        key=call.key,
        arguments=", ".join(
            [*map(_literal, args), *(f"{k}={_literal(v)}" for k, v in kwargs.items())]
        ),
        observed=observed,
        helpers=helpers,
        check=check,
    )


def _literal(value: Any) -> str:
    return repr(str(value) if isinstance(value, torch.device) else value)


def _operand(tensor: Tensor, on_cpu: bool) -> str:
    memory = cells(tensor)
    if len(memory) <= _MOST_VALUES:
        values = repr(memory.tolist())
    else:  # at this size the values themselves seldom matter, so others from their range will do
        low, high = (bound.item() for bound in memory.double().nan_to_num(0, 0, 0).aminmax())
        values = f"torch.randint({int(low)}, {int(high) + 1}, ({len(memory)},))"
        if tensor.is_floating_point():
            values = f"torch.empty({len(memory)}).uniform_({low:.6g}, {high:.6g})"
    more = (
        f", offset={misalignment(tensor)}" * bool(misalignment(tensor)) + ", device='cpu'" * on_cpu
    )
    return f"operand({values}, {tensor.dtype}, {tuple(tensor.shape)}, {tensor.stride()}{more})"


def _setup(rig: Rig, settings: Settings) -> str:
    """Stock FlagGems where that can run. A device that needs patches needs flagreg."""
    if not settings.simulate and not rig.manifest.patches:
        return "from flag_gems import use_gems as flaggems\n"
    options = ", simulate=True" * settings.simulate + f", defects={settings.defects}" * bool(
        settings.defects
    )
    return (
        "import flagreg\n\n\ndef flaggems():\n"
        f"    manifest = {settings.reference!r}\n"
        f"    return flagreg.activate(manifest, exclusions=False, strict=True{options})\n"
        "\n\nflaggems().close()  # the device exists from here on\n"
    )


def _check(sample: Sample, trial: Trial, names: dict[str, str]) -> tuple[str, str, str]:
    """What an attempt returns, any functions that the check needs, and the check."""
    call = sample.call
    result = _result(call, trial)
    if "share" in trial.detail:
        storages = ", ".join(f"{name}.untyped_storage()" for name in names.values())
        return (
            f"{result}.untyped_storage() in [{storages}]",
            "",
            "assert actual == expected, 'aliasing differs'",
        )
    if trial.detail.endswith("changed"):
        place = trial.detail.split("`")[1]
        # An operand's own values may differ by rounding, and a stray write by far more.
        check = "torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05, equal_nan=True)"
        return f"{names[place]}._base.cpu(), {names[place]}.shape", "", check
    if trial.detail.startswith("two calls"):
        check = "assert not torch.equal(actual, attempt(flaggems, seed=None)), 'the draws repeat'"
        return result, "", check
    if (
        is_random(call)
        and trial.symptom == "wrong-result"
        and not trial.detail.startswith("result")
    ):
        helpers = "\n" + inspect.getsource(distributions.difference) + "\n"
        return (
            f"{result}.cpu()",
            helpers,
            "assert not (how := difference(actual, expected, expected)), how",
        )
    if sample.tiling:
        result += f".unflatten(0, ({sample.tiling.repeats}, -1))[[0, -1]]"
    bound = tolerance(getattr(torch, sample.dtype)) or tolerance(torch.float32)
    bounds = (
        f"rtol={bound:g}, atol={bound:g}"
        if sample.dtype.startswith(("f", "bf"))
        else "rtol=0, atol=1e-4"
    )
    return result, "", f"torch.testing.assert_close(actual, expected, {bounds}, equal_nan=True)"


def _result(call: Call, trial: Trial) -> str:
    """The result that the finding is about."""
    first = trial.detail.partition(" ")[0]
    return first if first.startswith("result[") or first in call.operands else "result"
