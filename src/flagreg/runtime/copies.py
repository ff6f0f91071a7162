"""Copies to, from and within the device, with nothing but the runtime's `Memcpy`."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from flagreg.compat.device import with_lazy_bits
from flagreg.compat.numbers import WIDEST
from flagreg.dispatch.operands import is_dense, is_expanded, span
from flagreg.dispatch.overlap import partly_overlap
from flagreg.runtime.host import Host

_TO_DEVICE, _TO_HOST, _WITHIN = 1, 2, 3
_MOSTLY_GAPS = 4
"""A view whose span is so many times its elements is gathered on the device, if that can be."""


class Copier:
    """What `Memcpy` cannot do, such as a cast or a change of layout, is done on the host.

    `on_host` wraps such a copy if it is within one device, where it is no transfer.
    """

    def __init__(
        self, host: Host, native: Any, on_host: Callable[[Any], AbstractContextManager[None]]
    ) -> None:
        self._host, self._native, self._on_host = host, native, on_host
        self._writing = threading.RLock()

    def copy_from(self, source: Any, target: Tensor, non_blocking: bool = False) -> Tensor:
        if not isinstance(source, Tensor):
            source = torch.tensor(source, dtype=WIDEST[type(source)], device="cpu")
        if not (source.is_cpu or self._is_ours(source)):
            source = source.cpu()
        is_within = source.device == target.device
        if is_expanded(target) or (is_within and partly_overlap(target, source)):
            raise RuntimeError(
                "unsupported operation: the written-to tensor overlaps itself or the source, so "
                "some elements refer to a single memory location. Clone it first"
            )
        if _are_alike(source, target) and (is_within or source.is_cpu or target.is_cpu):
            self._move(target, source, non_blocking=non_blocking)
        elif not self._is_ours(target):
            target.copy_(self._download(source))
        else:
            with self._on_host((target, source)) if is_within else nullcontext():
                values = (
                    source if source.is_cpu else self._download(source, may_gather=not is_within)
                )
                self._upload(values, target, may_scatter=not is_within)
        return target

    def item(self, tensor: Tensor) -> Any:
        return self._download(tensor).item()

    def _is_ours(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._host.name

    def _download(self, tensor: Tensor, *, may_gather: bool = True) -> Tensor:
        is_sparse = span(tensor.shape, tensor.stride()) > _MOSTLY_GAPS * tensor.numel()
        if is_sparse and may_gather and self._host.triton_driver:
            tensor = tensor.contiguous()
        self._move(mirror := _mirror(tensor), tensor)
        return mirror

    def _upload(self, values: Tensor, target: Tensor, *, may_scatter: bool) -> None:
        if is_dense(target):
            self._move(target, _mirror(target).copy_(values))
        elif may_scatter and self._host.triton_driver:
            target.copy_(values.to(target.device, target.dtype))
        else:
            # The gaps are written back too, so nothing else may write to them meanwhile.
            with self._writing:
                self._native.synchronize(target.device.index)
                self._move(target, self._download(target, may_gather=False).copy_(values))

    def _move(self, target: Tensor, source: Tensor, *, non_blocking: bool = False) -> None:
        """Copies the bytes that one tensor spans to another with the same layout."""
        ours, length = source if target.is_cpu else target, span(source.shape, source.stride())
        for each in (target, source) if length else ():
            if (each.storage_offset() + length) * each.itemsize > each.untyped_storage().nbytes():
                raise RuntimeError("a tensor reaches beyond its storage, which has been resized")
        kind = _TO_HOST if target.is_cpu else _TO_DEVICE if source.is_cpu else _WITHIN
        if kind == _WITHIN and target.data_ptr() == source.data_ptr():
            return
        with nullcontext() if kind == _TO_HOST else self._writing:
            addresses, size = (target.data_ptr(), source.data_ptr()), length * source.itemsize
            self._native.copy(*addresses, size, kind, ours.device.index, non_blocking)


def _mirror(tensor: Tensor) -> Tensor:
    """An empty tensor on the CPU with the same layout, gaps included."""
    memory = torch.empty(span(tensor.shape, tensor.stride()), dtype=tensor.dtype, device="cpu")
    return with_lazy_bits(memory.as_strided(tensor.shape, tensor.stride()), like=tensor)


def _are_alike(source: Tensor, target: Tensor) -> bool:
    """Whether the same bytes mean the same values in both, and there are no gaps."""
    forms = [(t.shape, t.dtype, t.is_conj(), t.is_neg()) for t in (source, target)]
    strides = zip(source.shape, source.stride(), target.stride(), strict=False)
    return forms[0] == forms[1] and all(n < 2 or a == b for n, a, b in strides) and is_dense(source)
