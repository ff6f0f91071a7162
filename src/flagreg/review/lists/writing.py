"""Writes a manifest's exclusions in another runtime's format."""

import re
from collections.abc import Callable, Iterator
from enum import Enum

from flagreg.manifest.models import Manifest
from flagreg.review.lists.conf import VENDOR_BACKENDS
from flagreg.review.lists.widening import Widened
from flagreg.rules.check import Checked
from flagreg.text import count, inert_json, one_line, printable, wrap

HEADER = "# Written by `flagreg export`"


class Target(str, Enum):
    flaggems = "flaggems"
    flaggems_include = "flaggems-include"
    flaggems_blacklist = "flaggems-blacklist"
    vllm = "vllm"
    sglang = "sglang"
    flagscale = "flagscale"
    torch_fl = "torch-fl"
    comma = "comma"


_PLUGIN = "Add these names to this key in the plugin's YAML file, and keep the platform's own."
_VARIABLES = (
    "For vLLM, set VLLM_FL_FLAGOS_BLACKLIST_APPEND. VLLM_FL_FLAGOS_BLACKLIST and "
    "SGLANG_FL_FLAGOS_BLACKLIST replace the platform's own list."
)
_USES = {
    Target.flaggems: "Give this file's path to flag_gems.enable(unused=...).",
    Target.flaggems_include: "Give this file's path to flag_gems.only_enable(include=...).",
    Target.flaggems_blacklist: "It is a record only: no code in FlagGems 5.0.2 reads this format.",
    Target.vllm: f"{_PLUGIN} Or set VLLM_FL_FLAGOS_BLACKLIST_APPEND from `--to comma`.",
    Target.sglang: _PLUGIN,
    Target.flagscale: "Merge this key into the task's `model` section.",
    Target.torch_fl: "End your own .conf with an `include` of this file, since the last line wins.",
}
_KEYS = {
    Target.flaggems: "exclude:",
    Target.flaggems_include: "include:",
    Target.flaggems_blacklist: "unsupported_operators:",
    Target.vllm: "flagos_blacklist:",
    Target.sglang: "flagos_blacklist:",
    Target.flagscale: "model:\n  flag_gems_unused:",
}
_BACKENDS = {"enflame": "gcu", "mthreads": "musa"}
"""Torch-FL's names for vendors that FlagGems calls something else."""
_NOT_TEXT = re.compile(r"y|n|yes|no|on|off|true|false|null", re.IGNORECASE)


def default_backend(manifest: Manifest) -> str | None:
    """The Torch-FL backend that has this device's own kernels."""
    vendor = _BACKENDS.get(manifest.provider.vendor, manifest.provider.vendor)
    if vendor in VENDOR_BACKENDS:
        return vendor
    return "cuda" if manifest.device.dispatch_key == "CUDA" else None


def document(widened: Widened, checked: Checked, target: Target, backend: str | None) -> str:
    if target is Target.comma:
        return ",".join(sorted(name for names in widened.names.values() for name in names)) + "\n"
    manifest, version = checked.manifest, checked.inventory.versions.get("flag_gems", "")
    origin = f"from {manifest.name}, for FlagGems {version} on {manifest.provider.backend}."
    head = wrap(one_line(f"{origin} {_USES[target]}"), f"{HEADER} ", "# ")
    if target is Target.torch_fl:
        return "\n\n".join([head, *_groups(widened, "", lambda name: f"{name} = {backend}")]) + "\n"
    indent = "  " * (_KEYS[target].count("\n") + 1)
    if target is Target.flaggems_include:
        body = "\n".join(f"{indent}- {_scalar(name)}" for name in widened.remaining)
    elif target is Target.flaggems_blacklist:
        body = "\n".join(
            f"{indent}- name: {_scalar(name)}\n{indent}  reason: {_scalar(rule.entry.spec.reason)}"
            for rule, names in widened.names.items()
            for name in names
        )
    else:
        body = "\n\n".join(_groups(widened, indent, lambda name: f"- {_scalar(name)}"))
    return f"{head}\n\n{_KEYS[target]}" + (f"\n{body}\n" if body else " []\n")


def _groups(widened: Widened, indent: str, line: Callable[[str], str]) -> Iterator[str]:
    for rule, names in widened.names.items():
        entry, needed = rule.entry, f" Needed only where {rule.condition}." * bool(rule.condition)
        comment = wrap(f"[{entry.label}] {entry.spec.reason}{needed}", *[f"{indent}# "] * 2)
        yield "\n".join([comment, *(indent + one_line(line(name)) for name in names)])


def _scalar(text: str) -> str:
    is_plain = re.fullmatch(r"_*[A-Za-z]\w*", text) and not _NOT_TEXT.fullmatch(text)
    return text if is_plain else inert_json(printable(text), only_ascii=False)


def account(widened: Widened, checked: Checked, target: Target) -> str:
    """Describes how the exported list differs from the manifest."""
    sections = {
        "Widened, so that every call to these leaves FlagGems:": widened.widenings,
        "Not exported, because a list cannot express it:": widened.omissions,
    }
    blocks = [
        "\n".join([title, *(wrap(line, "  - ", "      ") for line in lines)])
        for title, lines in sections.items()
        if lines
    ]
    total = sum(map(len, widened.names.values()))
    before, after = widened.routed
    summary = (
        f"The list excludes {count(total, 'name')}, and leaves {count(after, 'op')} on FlagGems, "
        + ("as the manifest does." if before == after else f"where the manifest leaves {before}.")
    )
    if target is not Target.torch_fl:
        version = checked.inventory.versions.get("flag_gems", "")
        names = f"These are FlagGems {version}'s function names, which other releases may not have."
        blocks.append(wrap(f"{names} If the runtime has another, give that as --inventory."))
    if target is Target.comma:
        blocks.append(wrap(_VARIABLES))
    return "\n\n".join([*blocks, summary])
