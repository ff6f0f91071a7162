"""The `flagreg` command."""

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
    streams,
    tune,
    vendor,
    verify,
    warm,
)
from flagreg.errors import ActivationError, ManifestError
from flagreg.text import inert, one_line, say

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
    *(diff.diff, report.report, matrix.matrix, lists.export, init.init, warm.warm, warm.build),
]
for _command in _COMMANDS:
    app.command()(_command)
app.command("import")(lists.import_list)
app.add_typer(vendor.app, name="vendor")


def main() -> None:
    installed = streams.install()
    try:
        app(prog_name="flagreg")
    except (ManifestError, ActivationError) as error:
        print(inert(str(error)), file=sys.stderr)
        sys.exit(1)
    except OSError as error:
        say(one_line(str(error)))
        sys.exit(2)
    except SystemExit as stopped:
        sys.stdout.flush()
        if failed := next((stream.error for stream in installed if stream.error), None):
            say(str(failed))
            sys.exit(stopped.code or 2)
        raise
