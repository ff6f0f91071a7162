"""What the commands that run a user's program share: starting it, and how they exit."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from flagreg.cli.options import fail
from flagreg.cli.tools import INTERRUPTED
from flagreg.text import say

if TYPE_CHECKING:
    from flagreg.launch.settings import Settings
    from flagreg.testing.program.supervisor import Program


def prepare(
    stack: ExitStack, command: list[str], settings: "Settings", folder: Path
) -> "tuple[Program, Path]":
    """The program, whose logs go to `folder`, and a scratch folder that lasts as `stack` does."""
    from flagreg.testing.program.supervisor import Program

    temporary = tempfile.TemporaryDirectory(prefix="flagreg-", ignore_cleanup_errors=True)
    scratch = Path(stack.enter_context(temporary))
    say(f"the program's output goes to {folder}")
    return Program(command, settings, folder, scratch), scratch


@contextmanager
def failures_reported() -> Iterator[None]:
    """Ends the command with a message and a status, if its runs do not finish."""
    from flagreg.testing.program.supervisor import CannotStart, Inconclusive

    try:
        yield
    except CannotStart as error:
        fail(str(error), 2)
    except Inconclusive as problem:
        fail(str(problem), 1)
    except KeyboardInterrupt:
        fail("interrupted", INTERRUPTED)
