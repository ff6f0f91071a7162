"""The plugin for vLLM and SGLang, which call `register` in each of a server's processes."""

import os
import sys

VARIABLE = "FLAGREG_MANIFEST"

_registered = False


def register() -> None:
    """Applies the manifest that `$FLAGREG_MANIFEST` names, as `flagreg run` would.

    Raises:
        SystemExit: the manifest is invalid, or its stack is broken. SGLang would log any other
            error, and go on to serve without the manifest.
    """
    global _registered
    # Under `flagreg run`, that command's manifest is in force already.
    if _registered or "FLAGREG_RUN" in os.environ or not os.environ.get(VARIABLE, "").strip():
        return
    from flagreg.errors import ManifestError
    from flagreg.launch.bootstrap import sitecustomize
    from flagreg.launch.settings import for_manifest
    from flagreg.rules.check import check

    try:
        checked = check(os.environ[VARIABLE].strip())
    except ManifestError as error:
        sys.exit(f"flagreg: ${VARIABLE}: {error}")
    for problem in checked.problems:
        print(problem, file=sys.stderr)
    settings = for_manifest(checked.manifest, simulate=False)
    os.environ[VARIABLE] = settings["manifest"]  # a worker may start in another folder
    _registered = True
    # A server's front end may run on a machine that has no device.
    sitecustomize.watch({**settings, "allow_absent": True})
