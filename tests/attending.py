"""What the tests of attention share."""

import importlib
import math

import torch
from targets import decibels

import flagreg
from flagreg.dispatch import vendored


def reference(q, k, v, causal=False, scale=None, layout="bshd"):
    """In float64, from the definition."""
    order = (0, 2, 1, 3) if layout == "bshd" else (0, 1, 2, 3)
    q, k, v = (tensor.cpu().double().permute(order) for tensor in (q, k, v))
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if causal:
        seen = torch.ones(scores.shape[2:], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
        scores = scores.masked_fill(~seen, -math.inf)
    return (scores.softmax(3) @ v).permute(order)


def operands(B=1, Sq=33, Skv=40, Hq=2, Hkv=1, D=64, dtype=torch.float16):
    shapes = (B, Sq, Hq, D), (B, Skv, Hkv, D), (B, Skv, Hkv, D)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def strided(target, tensor, strides, offset=0):
    """A copy on the device, in memory that is otherwise untouched."""
    span = offset + 1 + sum((n - 1) * s for n, s in zip(tensor.shape, strides, strict=True))
    memory = torch.empty(span, dtype=tensor.dtype, device=target.device)
    return memory.as_strided(tensor.shape, strides, offset).copy_(tensor)


def gluon(*tensors, **options):
    return flagreg.attention(*tensors, backend="gluon", **options)


def is_right(result, *tensors, **options):
    assert result.dtype == tensors[0].dtype
    return decibels(result, reference(*tensors, **options)) > 40


def vendored_module(name):
    package = vendored.active.kernels["attention"]["gluon"].entry.launch.__module__
    return importlib.import_module(f"{package.rpartition('.')[0]}.{name}")
