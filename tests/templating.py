"""What the tests of the portable templates share."""

import torch
from support import exclude

DEVICE = "flagos"
DEFECTS = ["float-modulo", "int64-fill", "zero-stride"]
OPS = (
    *("add", "addmm", "addmv", "baddbmm", "bmm", "copy", "dot", "gelu", "gelu_backward", "mean"),
    *("mm", "mv", "native_layer_norm", "_log_softmax", "_log_softmax_backward_data", "silu"),
    *("silu_backward", "_softmax", "_softmax_backward_data", "sum", "index_select", "index_add"),
    *("_weight_norm_interface_backward", "native_batch_norm", "native_batch_norm_backward"),
    *(
        "arange",
        "argmax",
        "avg_pool2d",
        "avg_pool2d_backward",
        "cat",
        "cumsum",
        "embedding_dense_backward",
        "exponential",
        "flip",
    ),
    *(
        "gather",
        "index",
        "native_dropout",
        "native_dropout_backward",
        "normal",
        "reflection_pad1d",
        "reflection_pad2d",
        "replication_pad1d",
        "replication_pad3d",
    ),
    *(
        "scatter_add",
        "sort",
        "topk",
        "uniform",
        "upsample_bicubic2d",
        "upsample_linear1d",
        "upsample_nearest1d",
        "upsample_nearest2d",
        "upsample_nearest3d",
        "_upsample_nearest_exact1d",
        "var_mean",
        "var",
    ),
)
PORTABLE = exclude(*OPS, more='instead = [{ kernel = "portable" }]')


def strided(rng, *shape, dtype=torch.float32):
    """Random values in a random layout, on the CPU and on the device, with NaN in the gaps."""
    order = rng.sample(range(len(shape)), len(shape))
    strides, span = [0] * len(shape), rng.choice([1, 1, 1, 2])
    for dim in order:
        if rng.random() > 0.1:
            strides[dim], span = span, span * shape[dim] + rng.choice([0, 0, 3, 8])
    offset = rng.choice([0, 0, 1])
    memory = torch.full((span + offset + 1,), torch.nan)
    places = torch.arange(len(memory)).as_strided(shape, strides, offset).flatten()
    memory[places] = torch.randn(len(places))
    memory = memory.to(dtype)
    return [each.as_strided(shape, strides, offset) for each in (memory, memory.to(DEVICE))]


def both(function, *pairs, **tolerance):
    right, ours = (function(*side) for side in zip(*pairs, strict=True))
    torch.testing.assert_close(ours, right, check_device=False, equal_nan=True, **tolerance)
    return ours


def on_both(*tensors):
    return [(tensor, tensor.to(DEVICE)) for tensor in tensors]


def with_gradients(function):
    def run(grad, *inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        result = function(*inputs)
        return result, torch.autograd.grad(result, inputs, grad)

    return run
