"""What flagreg has to know of an op, and cannot read from its schema, tags or meta kernel."""

from enum import Enum, auto
from functools import cache

from flagreg.aten.names import family
from flagreg.compat.ops import Op


class Trait(Enum):
    KEEPS_CHANNELS_LAST = auto()
    """Its real kernels give a channels-last result for such an input, and its meta one may not."""
    WIDER_ON_DEVICES = auto()
    """A GPU has it for more dtypes than the CPU does, and models rely on that."""
    SIZED_BY_NUMBERS = auto()
    """Its numbers decide how large its result is."""
    SIZED_BY_VALUES = auto()
    """Its meta kernel raises for want of a tensor's values, as if it refused the call."""
    DEPENDS_ON_DTYPE = auto()
    """Its result depends on the dtype's spacing, largest value or epsilon, or on its rounding."""
    ELEMENTWISE = auto()
    """It refuses overlap as a pointwise op does, although it lacks that tag."""
    UNIFORM = auto()
    """Every element gets the same value, so it may write to an expanded tensor."""
    FLAT_STATISTICS = auto()
    """A kernel may save its statistics flat, as PyTorch's own gradient reads them."""
    NORM = auto()
    """Its kernel and its decomposition differ on an empty input."""
    INDEXES_PADDING = auto()
    """Its decomposition gives a negative index for a dilated window that holds only padding."""
    UNDECLARED_VIEW = auto()
    """Its result shares its operand's memory, although its schema does not say so."""
    ROUNDS_OPERANDS = auto()
    """Its kernel rounds both sides to one dtype, and its decomposition does not."""
    ROUNDS_NUMBERS = auto()
    """It rounds a number to the common dtype, as comparisons do and other arithmetic does not."""
    NOT_GENERATED = auto()
    """Off a GPU, its routed kernel is better than the code that Inductor would generate."""
    CONTIGUOUS_OUT = auto()
    """An `out=` that it resizes is contiguous, although its own result is not."""
    EMPTY_DIMS_ARE_NONE = auto()
    """An empty `dim` reduces nothing, where for other reductions it stands for all."""
    MISREADS_NEGATIVE_DIMS = auto()
    """In torch 2.11, its meta kernel and its decomposition keep such a dimension of size 1."""


def _with_backward(*names: str) -> tuple[str, ...]:
    return (*names, *(f"{name}_backward" for name in names))


def _ranked(*patterns: str) -> tuple[str, ...]:
    return _with_backward(*(pattern.format(rank) for pattern in patterns for rank in "23"))


_NORMS = _with_backward("native_batch_norm", "native_group_norm")
_LAYER_NORM = _with_backward("native_layer_norm")
OPS: dict[Trait, tuple[str, ...]] = {
    Trait.KEEPS_CHANNELS_LAST: (
        *_with_backward("convolution", "batch_norm", "_batch_norm_impl_index"),
        *("_convolution", "convolution_overrideable", "convolution_backward_overrideable"),
        *_ranked("conv{}d", "conv_transpose{}d", "slow_conv_dilated{}d", "slow_conv_transpose{}d"),
        *("_slow_conv2d_forward", "_slow_conv2d_backward", "slow_conv3d_forward"),
        *_ranked("avg_pool{}d", "adaptive_avg_pool{}d", "_adaptive_avg_pool{}d", "max_unpool{}d"),
        *_ranked("max_pool{}d", "max_pool{}d_with_indices", "adaptive_max_pool{}d"),
        *_ranked("fractional_max_pool{}d", "upsample_nearest{}d", "_upsample_nearest_exact{}d"),
        *_with_backward("upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
        *_with_backward("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
        *_with_backward("_upsample_lanczos2d_aa"),
        *_ranked("reflection_pad{}d", "replication_pad{}d"),
        *("pad", "constant_pad_nd", "floor_divide", "group_norm", *_NORMS),
        *("_native_batch_norm_legit", "_native_batch_norm_legit_no_training"),
        *("_batch_norm_no_update", "_batch_norm_with_update"),
        *("batch_norm_elemt", "batch_norm_backward_elemt"),
        *("channel_shuffle", "native_channel_shuffle", "pixel_shuffle", "pixel_unshuffle"),
    ),
    Trait.WIDER_ON_DEVICES: ("histc",),
    Trait.SIZED_BY_NUMBERS: ("arange",),
    Trait.SIZED_BY_VALUES: ("repeat_interleave",),
    Trait.DEPENDS_ON_DTYPE: (
        *("nextafter", "nan_to_num", "frexp", "rms_norm", "_fused_rms_norm"),
        *("hardshrink", "hardshrink_backward", "softshrink_backward"),
    ),
    Trait.ELEMENTWISE: ("copy_.default", "normal", "bernoulli.out"),
    Trait.UNIFORM: ("fill", "zero", "masked_fill"),
    Trait.FLAT_STATISTICS: _LAYER_NORM,
    Trait.NORM: (*_NORMS, *_LAYER_NORM),
    Trait.INDEXES_PADDING: ("max_pool2d_with_indices", "max_pool3d_with_indices"),
    Trait.UNDECLARED_VIEW: (
        *("lift.default", "_unsafe_view.default", "unsafe_chunk.default"),
        *("unsafe_split.Tensor", "unsafe_split_with_sizes.default"),
    ),
    Trait.ROUNDS_OPERANDS: ("isin",),
    Trait.ROUNDS_NUMBERS: ("fmod", "remainder", "pow"),
    Trait.NOT_GENERATED: (
        *("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "_int_mm", "_weight_int8pack_mm"),
        *("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "topk", "bucketize"),
        *("_convolution", *_with_backward("convolution", "grid_sampler_2d")),
        *(
            "im2col",
            "col2im",
            "unfold_backward",
            "max_pool2d_with_indices",
            "max_pool3d_with_indices",
        ),
        *_ranked("avg_pool{}d", "_adaptive_avg_pool{}d", "adaptive_max_pool{}d"),
        *_ranked("fractional_max_pool{}d", "upsample_nearest{}d", "_upsample_nearest_exact{}d"),
        *_ranked("reflection_pad{}d", "replication_pad{}d"),
        *_with_backward("reflection_pad1d", "replication_pad1d", "upsample_linear1d"),
        *_with_backward("upsample_nearest1d", "_upsample_nearest_exact1d"),
        *_with_backward("upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
    ),
    Trait.CONTIGUOUS_OUT: (
        "_fft_r2c",
        "linalg_solve_triangular",
        "nonzero_static",
        "triangular_solve",
    ),
    Trait.EMPTY_DIMS_ARE_NONE: ("any", "all"),
    Trait.MISREADS_NEGATIVE_DIMS: ("linalg_vector_norm", "norm"),
}
"""The families and overloads that have each."""


@cache
def traits(op: Op) -> frozenset[Trait]:
    own = {op.key, family(op.key)}
    return frozenset(trait for trait, names in OPS.items() if not own.isdisjoint(names))
