import functools

import pytest
from support import python


@functools.cache
def _why_not():
    source = """
        from flagreg.check import check
        from flagreg.runtime.stack import Stack
        stack = Stack(check("sm90").manifest.device)
        print(stack.missing() or stack.connect() or "", end="")
    """
    result = python(source)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(autouse=True)
def _needs_hopper():
    if reason := _why_not():
        pytest.skip(f"needs a Hopper GPU: {reason}")
