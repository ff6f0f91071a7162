"""`flagreg init`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flagreg.cli.inventory import take_all
from flagreg.cli.options import emit, fail
from flagreg.errors import ActivationError
from flagreg.manifest.models import VENDORS
from flagreg.manifest.runtime import TORCH_DEVICES
from flagreg.rules import installed
from flagreg.text import closest, one_line, say

if TYPE_CHECKING:
    from flagreg.providers.flag_gems.vendors import Vendor

_PROVIDER = """\
[provider]
vendor = "{vendor}"
existing-kernels = "override"
on-error = "fall-back"
"""
_MANIFEST = """\
# A starting manifest for FlagGems' `{vendor}` backend, which has not been verified.
schema = 1
extends = "generic"

[device]
{device}

"""
_FOR_NEW = """\
# A starting manifest for `{vendor}`, which has not been verified.
schema = 1
{extends}
[device]
name = "{device}"
dispatch-key = "PrivateUse1"
# If you have a PyTorch plugin, write host = "torch_{device}" in place of this line.
runtime = {{ library = "lib{vendor}.so", prefix = "{vendor}" }}
"""
_FOR_NEW_ENTRIES = """
[[patch]]
name = "fast-launch"
reason = "A small call spends most of its time working out the same launch as the last time."

[[exclude]]
id = "cuda-only"
ops = [
  "i0_.default", "lift_fresh_copy", "one_hot", "select_backward", "special_i0e", "special_i1",
  "t_copy", "upsample_bicubic2d", "zero.out",
]
instead = [{ kernel = "portable" }]
about = "kernel"
symptom = "raises"
reason = "FlagGems' kernels for these insist on a CUDA tensor."
evidence = { status = "simulated", where = "flag_gems 5.0.2, torch 2.13.0, Triton 3.7.1" }
"""
# Its kernels cannot be imported without the driver's names and the chip's architecture.
_FOR_ENFLAME = """\
# A starting manifest for FlagGems' `enflame` backend. Under Torch-FL, extend "gcu300".
schema = 1
extends = "torch-gcu"

[provider]
"""
_ENTRIES = {
    "amd": """
[[patch]]
name = "libdevice"
backend = "hip"
reason = "FlagGems loads CUDA's libdevice, which cannot be built for an AMD GPU."
""",
    "cambricon": """
[[exclude]]
ops = ["copy_"]
about = "kernel"
symptom = "raises"
reason = "Its tuner's hooks look up the previous kernel in a table that only enable() fills."
""",
}


def init(
    vendor: Annotated[str, typer.Argument(metavar="VENDOR", help="FlagGems' name, or your own.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="By default, VENDOR.toml."),
    ] = None,
    new: Annotated[
        bool, typer.Option("--new", help="Take a name that is close to another vendor's.")
    ] = False,
) -> None:
    """Write a starting manifest for a vendor, with an inventory of its kernels beside it."""
    import tomlkit

    from flagreg.providers.flag_gems import vendors

    root, name = installed.root("flag_gems"), vendor.strip().lower()
    known = vendors.installed(root) if root else {}
    if name not in known:
        _require_new(name, [] if new else sorted({*known, *VENDORS}), has_flag_gems=bool(root))
    path = output or Path(f"{name}.toml")
    if path.suffix != ".toml":
        fail(f"{path} must end in .toml", 2)
    snapshot = path.with_name(f"{path.stem}.inventory.json")
    for file in (path, snapshot):
        if file.exists() and file.stat().st_size:
            fail(f"{file} exists already; delete it, or choose another name with -o", 2)

    head, tail = _template(known[name]) if name in known else _for_new(name, bool(root))
    emit(head + tail, path)
    if not root:
        say(f"wrote {path}, for the portable kernels alone, since FlagGems is not installed")
        return
    try:
        emit(take_all([str(path.absolute())], with_composites=False).dumps(), snapshot)
    except ActivationError as error:
        say(f"wrote {path}, with no inventory: {error}")
        raise typer.Exit(1) from None
    emit(head + tomlkit.dumps({"inventory": snapshot.name}) + tail, path)
    say(f"wrote {path} and {snapshot}. Next: flagreg verify {path} --simulate --propose {path}")


def _require_new(name: str, others: list[str], *, has_flag_gems: bool) -> None:
    """Fails unless a name can be that of a vendor which FlagGems lacks."""
    shown = one_line(name, 60)
    if name in others and not has_flag_gems:
        fail(f"`{name}` is one of FlagGems' vendors; install flagreg[runtime]", 2)
    if match := closest(name, others):
        fail(f"FlagGems has no vendor `{shown}`; did you mean `{match}`? If not, add --new", 2)
    if not re.fullmatch("[a-z][a-z0-9_]*", name) or _device_name(name) in TORCH_DEVICES:
        fail(f"`{shown}` cannot name a new device; use letters, and no name of PyTorch's own", 2)


def _device_name(vendor: str) -> str:
    """`torch.device` reads no digit in a name."""
    return re.sub("[0-9]", "", vendor)


def _for_new(name: str, has_flag_gems: bool) -> tuple[str, str]:
    extends = 'extends = "generic"\n' * has_flag_gems
    head = _FOR_NEW.format(vendor=name, device=_device_name(name), extends=extends)
    return (
        (f"{head}\n{_PROVIDER.format(vendor=name)}", _FOR_NEW_ENTRIES)
        if has_flag_gems
        else (head, "")
    )


def _template(vendor: "Vendor") -> tuple[str, str]:
    """The manifest up to the end of its [provider], and the rest."""
    import tomlkit

    if vendor.name == "enflame":
        return _FOR_ENFLAME, ""
    if not (name := vendor.descriptor.get("device_name")):
        fail(f"cannot tell from {vendor.folder} what {vendor.name} calls its device", 1)
    device = {"name": name, "dispatch-key": name.upper()}
    if name not in ("cpu", "cuda", "xpu"):
        device |= {"dispatch-key": "PrivateUse1"}
        if f"torch_{name}" in vendor.imports:
            device |= {"host": f"torch_{name}"}
    head = _MANIFEST.format(vendor=vendor.name, device=tomlkit.dumps(device).strip())
    return head + _PROVIDER.format(vendor=vendor.name), _ENTRIES.get(vendor.name, "")
