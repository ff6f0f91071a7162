"""The kernel that writes a random key. `flagreg.device.random_keys` launches it."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["first", "second"])
def write_key(key, base, first, second):
    """Writes two words, plus those of any `base`, which then moves on."""
    if base is not None:
        turn = tl.load(base + 1)
        first, second = first + tl.load(base), second + turn
        tl.store(base + 1, turn + 1)
    tl.store(key, first)
    tl.store(key + 1, second)
