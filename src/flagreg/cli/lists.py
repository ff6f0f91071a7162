"""`flagreg import` and `flagreg export`."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from flagreg.cli.options import (
    InventoryOption,
    ManifestArgument,
    OutputOption,
    answer_for,
    emit,
    fail,
    load,
)
from flagreg.manifest import source
from flagreg.review.lists import widening, writing
from flagreg.review.lists.conf import VENDOR_BACKENDS
from flagreg.review.lists.listing import Listing
from flagreg.rules.check import Checked
from flagreg.text import choose_from


def import_list(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="A YAML or .conf list, `-` for stdin, or names with commas between them.",
        ),
    ],
    extends: Annotated[
        str, typer.Option(metavar="MANIFEST", help="The manifest that the overlay adds to.")
    ],
    inventory: InventoryOption = None,
    output: OutputOption = None,
) -> None:
    """Turn another runtime's exclusion list into an overlay, and audit the list."""
    from flagreg.review.lists import audit, overlay
    from flagreg.review.lists.translation import Translation

    if output and os.path.lexists(output):
        fail(f"{output} exists already; delete it, or choose another name", 2)
    parent = load(extends, inventory)
    translation = Translation(_listing(file, parent), parent)
    arranged = overlay.arrange(translation)
    folder = output.parent if output else Path()
    emit(overlay.render(arranged, translation, folder, inventory), output)
    print(audit.text(translation, arranged), file=sys.stderr)


def _listing(file: str, parent: Checked) -> Listing:
    from flagreg.review.lists import reading

    if not file.strip():
        fail("FILE is empty; is the variable that holds the list set?", 2)
    if file == "-":
        path = Path("stdin")
        return reading.read(path, source.decode(path, sys.stdin.buffer.read(source.MAX_BYTES)))
    backend = parent.manifest.provider.backend
    is_op = parent.inventory.resolve(file) or parent.inventory.implemented_by(file, backend)
    if not os.path.lexists(file) and (is_op or re.fullmatch(r"[^/]*[,=][^/]*", file)):
        return reading.from_string(file)
    return reading.read(Path(file), source.read_text(Path(file)))


def export(
    manifest: ManifestArgument,
    to: Annotated[writing.Target, typer.Option(help="The runtime that will read the list.")],
    backend: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="For torch-fl, the backend that gets the excluded ops."),
    ] = None,
    inventory: InventoryOption = None,
    output: OutputOption = None,
) -> None:
    """Write a manifest's exclusions as a list for another runtime, and say what was widened."""
    by_key = to is writing.Target.torch_fl
    if backend and not by_key:
        fail("--backend goes with --to torch-fl", 2)
    if backend and backend not in VENDOR_BACKENDS:
        fail(f"Torch-FL has no backend `{backend}`; {choose_from(backend, VENDOR_BACKENDS)}", 2)
    if output and not _is_replaceable(output):
        fail(f"{output} has content that `flagreg export` did not write; choose another name", 2)
    checked = load(manifest, inventory)
    backend = backend or writing.default_backend(checked.manifest)
    if by_key and backend is None:
        fail(f"give the device's --backend, one of: {', '.join(VENDOR_BACKENDS)}", 2)
    answer_for([checked])
    widened = widening.widen(checked, by_key=by_key)
    emit(writing.document(widened, checked, to, backend), output)
    print(writing.account(widened, checked, to), file=sys.stderr)


def _is_replaceable(path: Path) -> bool:
    """Whether a file holds only a list. A runtime's own has other settings too."""
    text = source.read_text(path) if os.path.isfile(path) else ""  # noqa: PTH113  (never raises)
    return text.startswith(writing.HEADER) or re.fullmatch(r"[\w,]*\s*", text) is not None
