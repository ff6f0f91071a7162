"""CUDA's autocast policy, for the simulator. PyTorch's own would need a C++ compiler."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flagreg.compat import ops, torch_runtime
from flagreg.compat.ops import Args, Kwargs, Op
from flagreg.compat.torch_runtime import tree_map
from flagreg.dispatch.operands import finder

# Which ops are cast is read from the dispatcher. Any that is not named here runs in float32.
_LOWER = """
    _convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d cudnn_convolution cudnn_convolution_transpose prelu linear einsum matmul mm mv
    bmm addmm addmv addr addbmm baddbmm chain_matmul linalg_multi_dot linalg_vecdot lstm_cell
    gru_cell rnn_relu_cell rnn_tanh_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell _cudnn_rnn
    miopen_rnn scaled_dot_product_attention _scaled_dot_product_flash_attention
"""
_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot vdot tensordot grid_sampler index_put scatter_add
"""
_FLOAT32_RESULT = """
    sum prod cumsum cumprod softmax log_softmax linalg_vector_norm linalg_matrix_norm
"""


def _is_cast(value: Any, device: str) -> bool:
    if not (isinstance(value, Tensor) and value.device.type == device):
        return False
    return value.is_floating_point() and value.dtype != torch.float64


def _cast(dtype: torch.dtype, device: str, args: Args, kwargs: Kwargs) -> Any:
    return tree_map(lambda v: v.to(dtype) if _is_cast(v, device) else v, (args, kwargs))


def _lower(op: Op, device: str, args: Args, kwargs: Kwargs) -> Any:
    return _cast(torch.get_autocast_dtype(device), device, args, kwargs)


def _float32(op: Op, device: str, args: Args, kwargs: Kwargs) -> Any:
    return _cast(torch.float32, device, args, kwargs)


def _widest(op: Op, device: str, args: Args, kwargs: Kwargs) -> Any:
    dtypes = {t.dtype for t in finder(op.arguments)(args, kwargs) if _is_cast(t, device)}
    return (_float32 if torch.float32 in dtypes else _lower)(op, device, args, kwargs)


def _float32_result(op: Op, device: str, args: Args, kwargs: Kwargs) -> Any:
    dtype = next(argument for argument in op.arguments if argument.name == "dtype")
    if op.getter(dtype)(args, kwargs) is None and _is_cast(args[0], device):
        return args, kwargs | {"dtype": torch.float32}
    return args, kwargs


def _unsafe(op: Op, device: str, args: Args, kwargs: Kwargs) -> Any:
    raise RuntimeError(f"{op.key} is unsafe to autocast; use binary_cross_entropy_with_logits")


_POLICIES = {
    **dict.fromkeys(_LOWER.split(), _lower),
    **dict.fromkeys(_WIDEST.split(), _widest),
    **dict.fromkeys(_FLOAT32_RESULT.split(), _float32_result),
    "binary_cross_entropy": _unsafe,
}


def _run(op: Op, device: str, /, *args: Any, **kwargs: Any) -> Any:
    policy = _POLICIES.get(op.key.partition(".")[0], _float32)
    with torch_runtime.without_key("AutocastPrivateUse1"):
        args, kwargs = policy(op, device, args, kwargs)
        return op.dispatch(*args, **kwargs)


def kernels(device: str) -> dict[str, Callable[..., Any]]:
    """A kernel for each op that CUDA casts."""
    return {op.key: partial(_run, op, device) for op in ops.registered_at("AutocastCUDA")}
