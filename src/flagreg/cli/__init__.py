"""The `flagreg` command."""

import io
import os
import sys
from collections.abc import Callable

import typer

from flagreg.cli import (
    diagnose,
    diff,
    init,
    inventory,
    lists,
    lock,
    matrix,
    record,
    report,
    review,
    run,
    tune,
    vendor,
    verify,
)
from flagreg.errors import ActivationError, ManifestError
from flagreg.text import printable

app = typer.Typer(
    help="Register FlagGems kernels with PyTorch, as a TOML manifest declares.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: list[Callable[..., None]] = [
    *(review.check, review.plan, review.explain, review.schema, inventory.inventory),
    *(run.run, verify.verify, verify.merge, lock.lock, diagnose.diagnose, tune.tune, record.record),
    *(diff.diff, report.report, matrix.matrix, lists.export, init.init),
]
for _command in _COMMANDS:
    app.command()(_command)
app.command("import")(lists.import_list)
app.add_typer(vendor.app, name="vendor")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a reason may be in any script
    try:
        app(prog_name="flagreg")
    except (ManifestError, ActivationError) as error:
        print(printable(str(error)), file=sys.stderr)
        sys.exit(1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
