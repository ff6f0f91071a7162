"""Calls that between them reach every portable kernel, for three kinds of chip.

`tests/repairs/test_limits.py` runs them under the defect models. As a script, this records their
launches on the simulator, for `portable_replay.py`:

    python tests/portable_calls.py LAUNCHES
"""

import ctypes
import inspect
import pickle
import re
import sys
import tempfile
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from support import drop, left_the_device

import flagreg
from flagreg.sim import DEFECTS

aten = torch.ops.aten


def on(x, values, dtype=None):
    return torch.tensor(values, dtype=dtype).to(x.device)


def with_gradients(function, *operands):
    operands = [each.detach().requires_grad_() for each in operands]
    result = function(*operands)
    return result, torch.autograd.grad(result, operands, result.detach())


def each_of(names, prepare=lambda x: (x,)):
    return {name: lambda x, name=name: getattr(torch, name)(*prepare(x)) for name in names.split()}


def of_two(x):
    return x, x.flip(0)


def of_integers(x):
    return on(x, [7, -7, 6, 0], torch.int32), on(x, [2, 2, 3, 5], torch.int32)


def wide(x):
    return on(x, [2**40, -1, 3])


def in_range(draws, low, high):
    """Draws differ from the CPU's, so what is compared is that they vary within their range."""
    draws = draws.cpu()
    return bool(low <= draws.min() < draws.max() <= high)


def attend(x, *bias, **options):
    return with_gradients(partial(F.scaled_dot_product_attention, **options), x, x, x, *bias)


def stepped(x, kind, **options):
    weights, scaler = [each.clone() for each in x], torch.amp.GradScaler(x.device.type, 2.0)
    for weight in weights:
        weight.grad = scaler.scale(weight)
    scaler.step(kind(weights, 0.1, fused=True, **options))
    scaler.update()
    return weights


def in_pieces(call):
    """Makes a call as if offsets overflowed at 150 elements."""
    (operands,) = (
        module for name, module in [*sys.modules.items()] if name.endswith(".portable.operands")
    )
    with mock.patch.object(operands, "MOST", 150):
        return call()


def is_refused(call):
    try:
        call().cpu()
    except (IndexError, RuntimeError):
        return True
    return False


# Each takes a float32 tensor of shape (3, 4, 16), with values between -1 and 1.
FUNCTIONS = {
    **each_of("exp exp2 expm1 log log2 log10 log1p rsqrt sinh cosh tanh asinh atanh"),
    **each_of("sin cos tan asin acos atan erf erfc erfinv lgamma"),
    **each_of("pow atan2 hypot", of_two),
    "acosh": lambda x: (x + 2).acosh(),
}
FORMULAS = {
    **each_of("sqrt floor ceil trunc round abs neg sign sigmoid isnan logical_not"),
    **each_of("copysign fmax fmin remainder floor_divide ne le logical_xor", of_two),
    **each_of("addcmul addcdiv lerp clamp", lambda x: (x, x[0], x[1])),
    "truncating division": lambda x: x.div(0.3, rounding_mode="trunc"),
    "integer division": lambda x: torch.floor_divide(*of_integers(x)),
    "integer power": lambda x: torch.pow(*of_integers(x)),
    "bitwise": lambda x: ~torch.bitwise_xor(*of_integers(x)),
    "relu": lambda x: with_gradients(F.relu, x),
    "gelu": lambda x: with_gradients(F.gelu, x),
    "gelu with tanh": lambda x: with_gradients(lambda x: F.gelu(x, approximate="tanh"), x),
    "silu": lambda x: with_gradients(F.silu, x),
    "gradients of gates": lambda x: (aten.sigmoid_backward(x, x), aten.tanh_backward(x, x)),
    "triangle": lambda x: x.tril(1),
    "histogram": lambda x: torch.histc(x, 5, -1, 1),
    "uniform": lambda x: in_range(torch.empty_like(x).uniform_(2, 3), 2, 3),
    "normal": lambda x: in_range(torch.randn_like(x), -6, 6),
    "exponential": lambda x: in_range(torch.empty_like(x).exponential_(), 0, 20),
    "dropout": lambda x: in_range(with_gradients(partial(F.dropout, p=0.5), x)[1][0], -4, 4),
    "random integers": lambda x: in_range(torch.randint_like(x, 9, dtype=torch.int32), 0, 8),
}
TEMPLATES = {
    "transposed": lambda x: x.mT.contiguous(),
    "half precision": lambda x: x.half().permute(2, 0, 1)[::2] * x[0, :, 0].bfloat16(),
    "int64 as words": lambda x: wide(x).flip(0),
    "index": lambda x: with_gradients(lambda x: x[:, on(x, [2, 0, -1, 2])], x),
    "scatter": lambda x: x.index_copy(1, on(x, [3, 1]), x[:, :2]),
    "scattered extremes": lambda x: x[0, 0].scatter_reduce(0, on(x, [1, 1, 4]), x[1, 0], "amax"),
    "mask": lambda x: (x > 0).nonzero(),
    "loss": lambda x: with_gradients(lambda x: F.cross_entropy(x[0], on(x, [1, -100, 4, 0])), x),
    "a checked total": lambda x: torch.repeat_interleave(on(x, [2, 0, 1]), output_size=3),
    "a bad index": lambda x: is_refused(lambda: x.index_select(0, on(x, [0, 3]))),
    "reductions": lambda x: (x.sum(0), x.prod(2), x.amin((0, 2)), x.var(1)),
    "extremes": lambda x: tuple(x.max(2)),
    "scans": lambda x: (x.cumsum(2), x.cumprod(2), x.cummax(2).values, x.cummin(2).values),
    "sort": lambda x: (x.sort().indices, x.topk(2).values),
    "a long sort": lambda x: x.repeat(1, 1, 320)[0, 0].half().sort(stable=True).indices,
    "the top of a long row": lambda x: x.repeat(1, 1, 320)[0, 0].topk(3).values,
    "in pieces": lambda x: in_pieces(lambda: (x.var(), x.view(-1, 2)[on(x, [90, -3])])),
    "a long variance": lambda x: x.repeat(1, 1, 3000).var(),
    "average pooling": lambda x: with_gradients(lambda x: F.avg_pool2d(x, 3, 2, 1), x),
    "adaptive pooling": lambda x: with_gradients(lambda x: F.adaptive_avg_pool2d(x, (3, 5)), x),
    "reflection": lambda x: with_gradients(lambda x: F.pad(x, (2, 3), "reflect"), x),
    **{
        mode: lambda x, mode=mode: with_gradients(
            partial(F.interpolate, scale_factor=1.5, mode=mode), x[None].permute(0, 3, 1, 2)
        )
        for mode in ("nearest", "bilinear", "bicubic")
    },
    "RMS norm": lambda x: with_gradients(lambda x, w: F.rms_norm(x, [16], w), x, x[0, 0]),
    "softmax": lambda x: with_gradients(lambda x: x.softmax(2), x),
    "layer norm": lambda x: with_gradients(
        lambda x, w, b: F.layer_norm(x, [16], w, b), x, x[0, 0], x[0, 1]
    ),
    "product": lambda x: x @ x.mT,
    "product with a bias": lambda x: torch.addmm(
        x[0, 0].half(), x[0].T.half(), x[1].half(), beta=2, alpha=0.5
    ),
    "grouped product": lambda x: with_gradients(
        lambda a, b: torch._grouped_mm(a, b, on(x, [5, 5, 16], torch.int32)),
        *(x[0].T.contiguous(), x),
    ),
    "batch norm": lambda x: with_gradients(
        lambda x, w: F.batch_norm(x, *x.detach()[:2, 0, :4].clone(), w, w, True), x, x[0, 0, :4]
    ),
    "max pooling": lambda x: with_gradients(lambda x: F.max_pool2d(x, 3, 2, 1), x),
    "group norm": lambda x: with_gradients(lambda x, w: F.group_norm(x, 2, w, w), x, x[0, 0, :4]),
    "weight norm": lambda x: with_gradients(torch._weight_norm, x, x[:, :1, :1].contiguous()),
    "convolution": lambda x: with_gradients(partial(F.conv1d, padding=1), x, x[..., :3]),
    "depthwise": lambda x: with_gradients(partial(F.conv1d, groups=4), x, x[0, :, None, :3]),
    "depthwise strips": lambda x: with_gradients(
        partial(F.conv2d, groups=3), x[None].mT, x[:, None, :3, :3]
    ),
    "lists": lambda x: [
        torch._foreach_sub(torch._foreach_sub(list(x), 2.0), list(x), alpha=3),
        torch._foreach_mul(list(x), x[0, 0, 0]),
        torch._foreach_norm(list(x)),
        torch._foreach_reciprocal(torch._foreach_neg(torch._foreach_pow(2.0, list(x)))),
        torch._foreach_zero_(list(x.clone())),
    ],
}
MODEL_OPS = {
    **{
        f"complex {name}": lambda x, name=name: getattr(torch, name)(torch.polar(x.abs(), x))
        for name in ("sgn", "sqrt", "exp", "log", "reciprocal", "abs", "neg", "isnan")
    },
    **{
        f"complex {name}": lambda x, name=name: getattr(torch, name)(torch.complex(x, x), x[0])
        for name in ("add", "eq", "ne", "logical_and", "logical_or", "logical_xor")
    },
    **{
        f"complex {name}": lambda x, name=name: getattr(torch, name)(*torch.complex(x, x + 2))
        for name in ("addcmul", "addcdiv", "lerp")
    },
    "complex where": lambda x: torch.where(x > 0, torch.complex(x, x), 2j),
    "digamma": lambda x: (x * 9).digamma(),
    "angle": lambda x: x.angle(),
    "shrinking": lambda x: with_gradients(F.hardshrink, x),
    "fractional maxima": lambda x: F.fractional_max_pool2d(
        x, 2, (2, 5), _random_samples=x[None, :, 0, :2].abs()
    ),
    "Fourier transform": lambda x: torch.fft.irfft(torch.fft.rfft(x[0, 0], 521), 66),
    "float8": lambda x: torch.empty_like(x, dtype=torch.float8_e4m3fn).fill_(0.3).view(torch.uint8),
    "scaled product": lambda x: torch._scaled_mm(
        *(each.to(torch.float8_e5m2) for each in (x[0], x[0].repeat(4, 1).T)),
        *(x[0, 0, 0], x[0, 0, 1]),
        out_dtype=torch.float32,
    ),
    "product of bytes": lambda x: torch._int_mm(*((each * 99).char() for each in (x[0], x[0].T))),
    "int8 weight": lambda x: torch._weight_int8pack_mm(x[0], (x[1] * 9).char(), x[2, 0, :4]),
    "triangular system": lambda x: torch.linalg.solve_triangular(x[0, :, :4] + 3, x[1], upper=True),
    "grid sample": lambda x: F.grid_sample(
        x[None], x[None, ..., :2], "bicubic", "reflection", False
    ),
    "a volume's gradient": lambda x: torch.ops.aten.grid_sampler_3d_backward(
        x[None, None, :, :, :1], x[None, None], x[None, :, :, None, :3], 0, 0, False, [False, True]
    )[1],
    "ctc": lambda x: with_gradients(
        lambda x: F.ctc_loss(x.log_softmax(2), on(x, [1, 2, 2, 5]), [3] * 4, [1] * 4), x
    ),
    "embedding bags": lambda x: with_gradients(
        lambda x: F.embedding_bag(on(x, [[0, 3], [3, 3]]), x[0]), x
    ),
    "adaptive maxima": lambda x: F.adaptive_max_pool2d(x, (3, 5)),
    "medians": lambda x: (x.median(2).values, x.nanmedian(), x.logcumsumexp(1), F.pdist(x[0])),
    "other draws": lambda x: [
        in_range(draws, -1e9, 1e9)
        for draws in (x.clone().cauchy_(), x.clone().log_normal_(), x.clone().geometric_(0.3))
    ],
    "fused optimisers": lambda x: [
        stepped(x, torch.optim.AdamW, amsgrad=True),
        stepped(x, torch.optim.Adam),
        stepped(x, torch.optim.SGD, momentum=0.9),
        stepped(x, torch.optim.SGD),
    ],
    "fused Adagrad": lambda x: [
        torch._fused_adagrad_(
            *(lists := [[each] for each in (*x.abs(), x.new_ones(()))]),
            **dict.fromkeys(("lr", "lr_decay", "weight_decay", "eps"), 0.1),
            maximize=False,
        ),
        lists,
    ],
}
ATTENTION = {
    "causal attention": lambda x: attend(x.half()[None], is_causal=True),
    "attention with a mask": lambda x: attend(x[None], attn_mask=x[0, :, :4] > -0.5),
    "attention with a learned bias": lambda x: attend(x[None], x[0, :, :4]),
    "attention with dropout": lambda x: in_range(attend(x[None], dropout_p=0.3)[1][0], -9, 9),
    "decoding": lambda x: F.scaled_dot_product_attention(
        x[None, :2, :1], *[x.repeat(1, 1, 256, 1)[:, :1]] * 2, enable_gqa=True
    ),
}
PAIRS = {
    "arithmetic on pairs": lambda x: (wide(x) * wide(x).flip(0) - 3).abs() // wide(x),
    "shifts of pairs": lambda x: (wide(x) << 33, wide(x) >> 7, wide(x) < 5),
    "conversions of pairs": lambda x: (wide(x) / 2, (x * 2**40).sum(0, dtype=torch.int64)),
    "totals of pairs": lambda x: (wide(x).sum(), wide(x).prod(), wide(x).cumsum(0)),
    "extremes of pairs": lambda x: (tuple(wide(x).max(0)), wide(x).amin()),
    "pairs in order": lambda x: torch.searchsorted(wide(x).sort().values, wide(x)),
    "scattered pairs": lambda x: wide(x).index_add(0, on(x, [1, 1, 0]), wide(x)),
    "random pairs": lambda x: in_range(torch.randint(2**40, [99], device=x.device), 0, 2**40),
}
WIDE = {
    "float64": lambda x: (x.double().sigmoid() * 0.1).sqrt().round().sum(2),
    "float64 draws": lambda x: in_range(
        torch.randn_like(x.double()) + torch.rand_like(x.double()), -7, 7
    ),
    "float64 sort": lambda x: x.double().sort().indices,
    "float64 product": lambda x: x.double() @ x.double().mT,
    "complex128": lambda x: (torch.complex(x.double(), x.double() + 1) ** 2).sum(1),
    "int64": lambda x: (wide(x) * 3).cumsum(0),
}

# These reach the largest default tiles, so they are only compiled. Each takes a bfloat16 matrix.
LARGE = {
    "pointwise": lambda x: (F.gelu(x + x[0]), x.T.contiguous(), x.float().lgamma(), x.sin()),
    "index": lambda x: with_gradients(lambda x: x[x.new_empty(4096, dtype=torch.int64)], x),
    "reductions": lambda x: (x.sum(0), x.sum(1), x.max(1), x.cumsum(1), x[0].sort()),
    "softmax": lambda x: with_gradients(lambda x: x.log_softmax(1), x),
    "layer norm": lambda x: with_gradients(
        lambda x, w, b: F.layer_norm(x, [4096], w, b), x, x[0], x[1]
    ),
    "product": lambda x: (F.linear(x, x, x[0]), x.T @ x, x[:8] @ x, x.float() @ x.float()),
    "convolution": lambda x: with_gradients(
        F.conv2d, x.view(16, 256, 64, 64), x.view(-1)[: 9 * 2**16].view(256, 256, 3, 3)
    ),
    "depthwise": lambda x: with_gradients(
        partial(F.conv2d, groups=256),
        x.view(16, 256, 64, 64),
        x.view(-1)[: 49 * 256].view(256, 1, 7, 7),
    ),
    "pooling": lambda x: with_gradients(
        lambda x: F.max_pool2d(F.avg_pool2d(x, 2), 3, 2), x.view(16, 256, 64, 64)
    ),
    "statistics": lambda x: with_gradients(
        partial(F.group_norm, num_groups=32), x.view(16, 256, -1)
    ),
    "lists": lambda x: torch._foreach_addcdiv([x], [x], [x], 0.1),
    "causal attention": lambda x: attend(x.view(4, 16, 2048, 128), is_causal=True),
    "masked attention": lambda x: attend(x.view(8, 16, 2048, 64), attn_mask=x[:2048, :2048] > 0),
}

CHIPS = {
    "no libdevice": (
        "libdevice = []",
        DEFECTS,
        FUNCTIONS | FORMULAS | TEMPLATES | MODEL_OPS | ATTENTION | PAIRS,
    ),
    "gcu300": ("", DEFECTS, {name: FUNCTIONS[name] for name in ("exp", "pow")}),
    "64 bits": ("compiler-cannot = []", (), WIDE),
}
"""For each, what it changes in gcu300's `[device]`, its defect models, and its calls."""


@contextmanager
def portable_only(chip):
    """Activates gcu300 with none of FlagGems' kernels, so that every call is a portable one's."""
    device, defects, _ = CHIPS[chip]
    flagreg.activate("gcu300", simulate=True, strict=True).close()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("flag_gems._FULL_CONFIG", []),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        text = f'schema = 1\nextends = "gcu300"\n{drop("portable-arithmetic")}\n[device]\n{device}'
        (path := Path(folder, "chip.toml")).write_text(text)
        options = {"simulate": True, "record": True, "strict": True, "defects": defects}
        with flagreg.activate(path, **options) as activation:
            yield activation


def check(activation, name, call):
    """Makes a call, which must give the CPU's result and stay on the device."""
    x = torch.rand(3, 4, 16, generator=torch.Generator().manual_seed(0)) * 2 - 1
    found, right = call(x.to(activation.device)), call(x)
    options = {"check_device": False, "equal_nan": True, "atol": 2e-3, "rtol": 2e-3}
    torch.testing.assert_close(found, right, **options, msg=lambda text: f"{name}: {text}")
    assert not left_the_device(activation), (name, left_the_device(activation))


def describe(kernel):
    if Path(inspect.getfile(kernel.fn)).is_file():
        module = re.sub(r"^flagreg_vendor_\w+\.", "", kernel.fn.__module__)
        return {"name": kernel.__name__, "module": module}
    scope = {name: kernel.fn.__globals__.get(name) for name in kernel.fn.__code__.co_names}
    callees = {name: describe(f) for name, f in scope.items() if isinstance(f, triton.JITFunction)}
    return {"name": kernel.__name__, "source": inspect.getsource(kernel.fn), "callees": callees}


def record():
    """The first launch of each kernel on each set of dtypes and constants, as plain data."""
    launches, label = {}, ""

    def launch(interpreter, kernel, grid, arguments, options):
        storages = {}

        def contents():
            if label.startswith("large"):
                return None
            return [ctypes.string_at(at, storage.nbytes()) for at, storage in storages.items()]

        def plain(value):
            if isinstance(value, torch.Tensor):
                storage = value.untyped_storage()
                storages[storage.data_ptr()] = storage
                offset = value.storage_offset() * value.itemsize
                return "pointer", list(storages).index(storage.data_ptr()), offset, str(value.dtype)
            if isinstance(value, tl.dtype):
                return "dtype", value.name
            is_kernel = isinstance(value, triton.JITFunction)
            return ("kernel", describe(value)) if is_kernel else ("plain", value)

        given, before = [plain(arguments[name]) for name in kernel.arg_names], contents()
        if before is not None:
            original(interpreter, kernel, grid, arguments, options)
        form = [
            value if parameter.is_constexpr or value in (None, 1) else type(value)
            for parameter, (*_, value) in zip(kernel.params, given, strict=True)
        ]
        dtypes = [each[-1] for each in given if each[0] == "pointer"]
        found = {"label": f"{label}: {kernel.__name__}", "kernel": describe(kernel), "grid": grid}
        found |= {"arguments": given, "options": options, "before": before, "after": contents()}
        launches.setdefault((kernel, str(form), str(dtypes)), found)

    flagreg.activate("gcu300", simulate=True, strict=True).close()
    from flagreg.sim.interpreter import Interpreter

    original = Interpreter.launch
    # The simulator's two cores would get far larger tiles than a GPU or an NPU does.
    properties = torch.flagos.get_device_properties(0)
    properties.multi_processor_count = 40
    with (
        mock.patch.object(Interpreter, "launch", launch),
        mock.patch.object(torch.flagos, "get_device_properties", return_value=properties),
    ):
        for chip, (*_, calls) in CHIPS.items():
            with portable_only(chip) as activation:
                for name, call in calls.items():
                    label = f"{chip}, {name}"
                    check(activation, name, call)
        with portable_only("no libdevice") as activation:
            for name, call in LARGE.items():
                label = f"large, {name}"
                call(torch.empty(4096, 4096, dtype=torch.bfloat16, device=activation.device))
    return list(launches.values())


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(record()))
