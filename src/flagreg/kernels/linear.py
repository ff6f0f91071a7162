"""`flagreg.linear`."""

import math

import torch
from torch import Tensor

from flagreg.aten.interfaces import LINEAR
from flagreg.kernels.selection import Operation


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str | None = None
) -> Tensor:
    """Computes x weight^T + bias, as `F.linear` does. A kernel sees `x` as M rows of K.

    Args:
        backend: a kernel of the active manifest, or `"torch"`. By default it is the first kernel
            that takes the call and is not opt-in, and failing that PyTorch's own.

    Raises:
        EnvelopeError: the backend does not take this call. Nothing has been launched.
    """
    if x.ndim in (0, 2):
        return _operation((x, weight, bias), backend)
    rows = x.shape[:-1]
    result = _operation((x.reshape(math.prod(rows), x.shape[-1]), weight, bias), backend)
    return result.view((*rows, *result.shape[1:]))


_operation = Operation(LINEAR, torch.nn.functional.linear)
