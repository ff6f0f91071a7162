"""torch's global flags, which a kernel's Python may read. `route/flags.h` reads the same."""

from collections.abc import Callable
from functools import partial

import torch

_GETTERS = (
    "_get_deterministic_algorithms",
    "_get_deterministic_algorithms_warn_only",
    "_get_deterministic_fill_uninitialized_memory",
    "_get_cublas_allow_fp16_reduced_precision_reduction",
    "_get_cublas_allow_bf16_reduced_precision_reduction",
    "_get_cublas_allow_fp16_accumulation",
    "_get_cudnn_enabled",
    "_get_cudnn_deterministic",
    "_get_flash_sdp_enabled",
    "_get_mem_efficient_sdp_enabled",
    "_get_math_sdp_enabled",
    "_get_cudnn_sdp_enabled",
    "_get_overrideable_sdp_enabled",
    "_get_math_sdp_allow_fp16_bf16_reduction",
)
# A setting that is not made inherits from its backend's, and then from the generic one. The CPU's
# products tell "medium" from "high".
_PRECISIONS = (("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn"), ("mkldnn", "matmul"))


def _readers() -> list[Callable[[], object]]:
    found: list[Callable[[], object]] = [torch.get_default_dtype, torch.is_grad_enabled]
    found += [getattr(torch._C, name) for name in _GETTERS if hasattr(torch._C, name)]
    # The older getters raise once a program has used `fp32_precision`.
    if precision := getattr(torch._C, "_get_fp32_precision_getter", None):
        return found + [partial(precision, *setting) for setting in _PRECISIONS]
    return [*found, torch.get_float32_matmul_precision, torch._C._get_cudnn_allow_tf32]


_READERS = _readers()


def current() -> list[object]:
    return [read() for read in _READERS]
