"""A tuned kernel that does not restore its output between a tuner's trials."""

import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": block}) for block in (512, 1024)], key=[])
@triton.jit
def negate(x, out, count, IN_PLACE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store((x if IN_PLACE else out) + at, -1.0 * tl.load(x + at, at < count), at < count)
