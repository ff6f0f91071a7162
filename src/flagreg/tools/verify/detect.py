"""For `nox -s hw-tests`: prints the first manifest whose hardware is here, or why none is."""

import sys

from flagreg.errors import ManifestError
from flagreg.manifest import loading
from flagreg.sim import accelerator_for

ABSENT = 3


def main(references: list[str]) -> int:
    reasons = []
    for reference in references or loading.bundled():
        try:
            accelerator = accelerator_for(loading.draft(reference).manifest(), simulate=False)
        except ManifestError as error:
            print(error)
            return 1
        if not (absent := accelerator.start()):
            print(reference)
            return 0
        reasons.append(f"{reference}: {absent}")
    print("; ".join(reasons))
    return ABSENT


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
