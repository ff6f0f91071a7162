"""Writes a script that shows one finding, and needs none of verify to run."""

import inspect
import textwrap
from typing import Any

import torch
from torch import Tensor

from flagreg.compat.ops import Args, Kwargs
from flagreg.device.accelerator import Accelerator
from flagreg.manifest.models import Manifest
from flagreg.sim import Simulator
from flagreg.testing.calls import Call, Verbatim, misalignment
from flagreg.testing.comparison import distributions
from flagreg.testing.comparison.outcome import MARGIN, surrounding
from flagreg.testing.comparison.tolerance import tolerance
from flagreg.testing.device import platform
from flagreg.testing.reproducer_files import REFERENCE_HAS_RUN
from flagreg.testing.reproducer_values import UNPACKED, Values, written_out
from flagreg.testing.samples.bad_values import has_bad_values
from flagreg.testing.samples.enlargement import Enlargement
from flagreg.testing.samples.forms import is_pointwise
from flagreg.testing.trial import Trial

_SCRIPT = '''\
{header}

import sys
from contextlib import nullcontext
from math import inf, nan

import torch

{setup}

def operand(cells, dtype, size, stride, around, offset=0, device={device!r}):
    """A view into the middle of a buffer, so that a stray read or write shows."""
    margin = torch.full(({margin} + offset,), around, dtype=dtype)
    memory = torch.cat([margin, torch.as_tensor(cells, dtype=dtype), margin]).to(device)
    return memory.as_strided(size, stride, len(margin))


def attempt(kernels, seed=0):
    if seed is not None:
        torch.manual_seed(seed)
{operands}
    with kernels():
{run}
        torch.{device}.synchronize()
    return {observed}

{helpers}
expected = {expected}
print({halfway!r}, file=sys.stderr, flush=True)
actual = attempt(provider)
{check}
print("The kernel agrees with the reference.")
'''


def script(
    call: Call,
    trial: Trial,
    accelerator: Accelerator,
    manifest: Manifest,
    reference: str,
    *,
    values: Values = written_out,
    enlargement: Enlargement | None = None,
) -> str:
    """Writes the script. `reference` is the name that it activates the manifest by."""
    device = accelerator.device.name
    names = {place: place.replace("[", "_").removesuffix("]") for place in call.operands}
    lines = [
        f"{names[at]} = {_operand(values(call, at), tensor, at in call.on_cpu)}"
        for at, tensor in call.operands.items()
    ]
    more, selection = enlargement.source(call, names) if enlargement else ([], "")
    lines += more
    if call.alias:
        reader, owner = names[call.alias.place], names[call.alias.owner]
        offset = f"{owner}.storage_offset() + {call.alias.shift}"
        lines.append(f"{reader} = {owner}.as_strided({owner}.shape, {owner}.stride(), {offset})")
    named = call.having({place: Verbatim(name) for place, name in names.items()})
    if call.arguments.get("generator") is not None:
        named = named.having({"generator": Verbatim(f"torch.Generator({device!r}).manual_seed(7)")})
    args, kwargs = named.split()
    if call.bound_for("cpu").arguments.get("device"):
        kwargs["device"] = device
    line = _statement(call, args, kwargs)
    if trial.compiled:
        function = line.replace("result =", "function = lambda:", 1)
        line = (
            f"{function}\nresult = (torch.compile(function) if kernels is provider else function)()"
        )
    run, expected = _run(call, trial, device, line), "attempt(nullcontext)"
    observed, helpers, check = _check(call, trial, names, selection)
    if has_bad_values(trial.kinds):
        run, expected, observed = _with_bad_values(line, trial, names, device)
        check = "assert actual == expected, actual"
    header = (
        f"{trial.call}: {trial.detail or 'it does not return'}. Seen on {platform(accelerator)}."
    )
    return _SCRIPT.format(
        header=textwrap.indent(textwrap.fill(header, 98), "# "),
        setup=_setup(accelerator, manifest, reference, repaired=trial.repaired or trial.compiled),
        device=device,
        margin=MARGIN,
        operands="\n".join(
            textwrap.fill(
                line,
                100,
                initial_indent=" " * 4,
                subsequent_indent=" " * 8,
                break_on_hyphens=False,
                break_long_words=False,
            )
            for line in lines
        ),
        run=textwrap.indent(run, " " * 8),
        expected=expected,
        observed=observed,
        helpers=helpers + UNPACKED * any("unpacked(" in line for line in lines),
        halfway=REFERENCE_HAS_RUN,
        check=check,
    )


def _statement(call: Call, args: Args, kwargs: Kwargs) -> str:
    arguments = [*map(_literal, args), *(f"{k}={_literal(v)}" for k, v in kwargs.items())]
    return f"result = torch.ops.aten.{call.key}({', '.join(arguments)})"


def _with_bad_values(
    line: str, trial: Trial, names: dict[str, str], device: str
) -> tuple[str, str, str]:
    """The statements, what is expected, and what is observed. No reference runs: it may assert."""
    kind, subject = (trial.mismatch.kind, trial.mismatch.subject) if trial.mismatch else (None, "")
    tried = f"try:\n    {line}\n    torch.{device}.synchronize()\nexcept Exception:\n    "
    if kind == "accepted":
        return f"{tried}return 'refused'", "'refused'", "'the kernel accepted the value'"
    if kind == "corrupted":
        guards = f"{names[subject]}._base.roll({MARGIN})[: 2 * {MARGIN}]"
        return f"{tried}pass", "1  # value in the guard cells", f"len({guards}.cpu().unique())"
    return line, "None", "None"


def _run(call: Call, trial: Trial, device: str, line: str) -> str:
    """The statements that make the call."""
    kind = trial.mismatch and trial.mismatch.kind
    if kind == "accepted":
        return f"try:\n    {line}\nexcept Exception:\n    return 'refused'"
    if not call.captured:
        return line
    graph = f"graph = torch.{device}.CUDAGraph()\nwith torch.{device}.graph(graph):\n    {line}"
    first = "\ngraph.replay()\nfirst = copy.deepcopy(result)" * (kind == "repeats")
    return f"{graph}{first}\ngraph.replay()"


def _literal(value: Any) -> str:
    return repr(str(value) if isinstance(value, torch.device) else value)


def _operand(values: str, tensor: Tensor, on_cpu: bool) -> str:
    more = (
        f", offset={misalignment(tensor)}" * bool(misalignment(tensor)) + ", device='cpu'" * on_cpu
    )
    layout = f"{tuple(tensor.shape)}, {tensor.stride()}, around={surrounding(tensor)}"
    text = f"operand({values}, {tensor.dtype}, {layout}{more})" + ".conj()" * tensor.is_conj()
    return f"torch._neg_view({text})" if tensor.is_neg() else text


def _setup(accelerator: Accelerator, manifest: Manifest, reference: str, *, repaired: bool) -> str:
    """Code that defines `provider`. It uses flagreg only for a repair, or for patches."""
    options = ""
    if isinstance(accelerator, Simulator):
        defects = f", defects={tuple(sorted(accelerator.defects))}" if accelerator.defects else ""
        options = f", simulate=True{defects}"
    elif (stock := accelerator.provider.stock_context) and not (
        repaired or manifest.without_exclusions().patches
    ):
        return "from {} import {} as provider\n".format(*stock.split(":"))
    return (
        "import flagreg\n\n\ndef provider():\n"
        f"    manifest = {reference!r}\n"
        f"    return flagreg.activate(manifest, exclusions={repaired}, strict=True{options})\n"
        "\n\nprovider().close()  # the device exists from here on\n"
    )


def _check(call: Call, trial: Trial, names: dict[str, str], selection: str) -> tuple[str, str, str]:
    """What an attempt returns, any functions that the check needs, and the check."""
    kind, subject = (trial.mismatch.kind, trial.mismatch.subject) if trial.mismatch else (None, "")
    result = subject if subject.startswith("result") else names.get(subject, "result")
    close = "torch.testing.assert_close(actual, expected, {}, equal_nan=True)".format
    match kind:
        case "alias":
            storages = ", ".join(f"{name}.untyped_storage()" for name in names.values())
            check = "assert actual == expected, 'aliasing differs'"
            return f"{result}.untyped_storage() in [{storages}]", "", check
        case (
            "corrupted"
        ):  # an operand's own values may differ by rounding, and a stray write by more
            return f"{result}._base.cpu(), {result}.shape", "", close("rtol=0.05, atol=0.05")
        case "accepted":
            return "'accepted'", "", "assert actual == expected, f'the kernel {actual} the call'"
        case "strides":
            return f"{result}.stride()", "", "assert actual == expected, (actual, expected)"
        case "seed":
            other = "1" if call.arguments.get("generator") is not None else "0"
            check = f"assert torch.equal(actual, attempt(provider, seed={other})), 'they differ'"
            return result, "", check
        case "repeats" if call.captured:
            first = result.replace("result", "first")
            return (
                f"torch.equal({first}, {result})",
                "import copy\n\n",
                "assert not actual, 'they repeat'",
            )
        case "repeats":
            check = "assert not torch.equal(actual, attempt(provider, seed=None)), 'they repeat'"
            return result, "", check
        case "draws" | "distribution":
            helpers = "\n" + inspect.getsource(distributions.difference) + "\n"
            check = "assert not (how := difference(actual, expected, expected)), how"
            return f"{result}.cpu()", helpers, check
    result += selection
    if not (bound := tolerance(getattr(torch, trial.dtype))):
        return result, "", close("rtol=0, atol=1e-4")
    if kind != "values" or result == "result" != subject:
        return result, "", close(f"rtol={bound:g}, atol={bound:g}")
    size = "max().clamp(max=1)" if is_pointwise(call.key) else "square().mean().sqrt()"
    scale = (
        f"scale = float(torch.as_tensor(expected).cpu().cdouble().abs().nan_to_num(0, 0).{size})\n"
    )
    return result, "", scale + close(f"rtol={bound:g}, atol={bound:g} * scale")
