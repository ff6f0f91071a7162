"""`flagreg init`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flagreg import providers
from flagreg.cli.inventory import take_all
from flagreg.cli.options import emit, fail
from flagreg.errors import ActivationError
from flagreg.manifest.models import Provider
from flagreg.text import choose_from, one_line, say

if TYPE_CHECKING:
    from flagreg.providers.flag_gems.vendors import Vendor

_MANIFEST = """\
# A starting manifest for FlagGems' `{vendor}` backend, which has not been verified.
schema = 1
extends = "generic"

[device]
{device}

[provider]
vendor = "{vendor}"
existing-kernels = "override"
on-error = "fall-back"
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
symptom = "raises"
reason = "Its tuner's hooks look up the previous kernel in a table that only enable() fills."
""",
}


def init(
    vendor: Annotated[str, typer.Argument(metavar="VENDOR", help="FlagGems' name for it.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="By default, VENDOR.toml."),
    ] = None,
) -> None:
    """Write a starting manifest for one of FlagGems' vendors, with an inventory beside it."""
    import tomlkit

    from flagreg.providers.flag_gems import vendors

    known = vendors.installed(providers.create(Provider(vendor="any")).root)
    if (name := vendor.strip().lower()) not in known:
        fail(f"FlagGems has no vendor `{one_line(vendor, 60)}`; {choose_from(name, [*known])}", 2)
    path = output or Path(f"{name}.toml")
    if path.suffix != ".toml":
        fail(f"{path} must end in .toml", 2)
    snapshot = path.with_name(f"{path.stem}.inventory.json")
    for file in (path, snapshot):
        if file.exists() and file.stat().st_size:
            fail(f"{file} exists already; delete it, or choose another name with -o", 2)

    head, tail = _template(known[name])
    emit(head + tail, path)
    try:
        emit(take_all([str(path.absolute())], with_composites=False).dumps(), snapshot)
    except ActivationError as error:
        say(f"wrote {path}, with no inventory: {error}")
        raise typer.Exit(1) from None
    emit(head + tomlkit.dumps({"inventory": snapshot.name}) + tail, path)
    say(f"wrote {path} and {snapshot}. Next: flagreg verify {path} --simulate --propose {path}")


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
    return head, _ENTRIES.get(vendor.name, "")
