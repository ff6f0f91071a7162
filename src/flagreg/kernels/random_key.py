"""`flagreg.random_key`."""

import torch
from torch import Generator, Tensor

from flagreg.device import random_keys


def random_key(like: Tensor, generator: Generator | None = None) -> Tensor:
    """Two int32 words on the device of `like`, for a counter-based generator to use as its key.

    They follow `torch.manual_seed` or `generator`, and are new at each replay of a graph.

    Raises:
        NotImplementedError: the generator, or the graph being captured, is of an unknown kind.
    """
    if generator is not None:
        return random_keys.key(like, generator)
    found: Tensor = torch.ops.flagreg.random_key.default(like)
    return found
