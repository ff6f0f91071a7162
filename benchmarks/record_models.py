"""Writes the bundled file of recorded calls, from small models that run on the CPU.

    python benchmarks/record_models.py [FILE]

It needs transformers. `flagreg record` sees the ops that FlagGems has, and this sees every aten op.
"""

import copy
import math
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import families
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn, optim
from torch.nn.attention import SDPBackend, sdpa_kernel

from flagreg.compat import ops
from flagreg.compat.torch_runtime import DispatchMode
from flagreg.rules import inventory
from flagreg.testing.calls import Call
from flagreg.testing.program.sampling import Representatives
from flagreg.testing.samples import call_choice, call_file, call_summary, recorded
from flagreg.testing.samples.call_file import Line, Operand

PROVIDED = {key for table in inventory.load().tables.values() for key in table}
MOST_CALLS, MOST_UNPROVIDED = 12, 3
"""For an op that FlagGems has a kernel for, and for any other."""
MOST_ELEMENTS = 8192
# Allocations, views that the schema does not declare, and reading a number.
UNWANTED = re.compile(r"(new_)?empty|resize|_unsafe_view|unsafe_(split|chunk)|_local_scalar|set_")
COMPOSITE = "CompositeImplicitAutograd"
OPTIMISERS = [
    partial(optim.AdamW, amsgrad=True),
    partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True, weight_decay=0.01),
    *(optim.AdamW, optim.Adagrad, optim.Adadelta, optim.Adamax, optim.NAdam, optim.Adafactor),
    partial(optim.RMSprop, centered=True, momentum=0.9),
]


class EveryOp(DispatchMode):
    """Records each aten call. Where autograd is off, it also sees composites and their insides."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: defaultdict[str, list[Line]] = defaultdict(list)
        self._seen = Representatives()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = ops.op_of(func), kwargs or {}
        if func.namespace != "aten":
            return func(*args, **kwargs)
        is_composite = op.decomposes_at("CPU")
        computes = not (is_composite or op.is_view or UNWANTED.match(op.key))
        if (computes or op.key in PROVIDED) and self._seen.find(op, args, kwargs).is_new:
            # Here the CPU stands for the device.
            call = Call(op.key, Call.bind(op, args, kwargs).arguments)
            with suppress(call_summary.Unrecordable):
                self.lines[op.key].append(call_summary.line_of(call))
        if is_composite and not op.is_view:
            with self:
                return op.run_kernel(COMPOSITE, *args, **kwargs)
        result = op.dispatch(*args, **kwargs)
        # What fresh memory holds would change the file from run to run.
        return result.zero_() if "empty" in op.key else result


@contextmanager
def like_a_device() -> Iterator[None]:
    """Turns off the paths that only the CPU has, and gives dropout the op that a GPU uses."""

    def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(x, p, True)[0] if training and p else x

    before, F.dropout = F.dropout, dropout
    try:
        with torch.backends.mkldnn.flags(enabled=False), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        F.dropout = before


def converted(
    model: nn.Module, batch: families.Batch, dtype: torch.dtype, *, channels_last: bool
) -> tuple[nn.Module, families.Batch]:
    def convert(tensor: Tensor) -> Tensor:
        layouts = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
        layout = layouts.get(tensor.ndim, torch.preserve_format)
        return tensor.to(dtype, memory_format=layout) if tensor.is_floating_point() else tensor

    model = copy.deepcopy(model).to(dtype)
    for parameter in model.parameters():
        parameter.data = convert(parameter.data)
    return model, {name: convert(tensor) for name, tensor in batch.items()}


def exercise(model: nn.Module, batch: families.Batch, number: int, mode: EveryOp) -> None:
    """Trains a model and runs it, in each precision and layout."""
    for parameter in model.parameters():  # a norm's ones and a bias's zeros would hide faults
        parameter.data += 0.1 * torch.randn_like(parameter)
    layouts = [False, True][: 1 + any(tensor.ndim > 3 for tensor in batch.values())]
    precisions = (torch.float32, False), (torch.bfloat16, False), (torch.float32, True)
    for turn, (dtype, autocast) in enumerate(precisions):
        for channels_last in layouts:
            own, given = converted(model, batch, dtype, channels_last=channels_last)
            run = torch.autocast("cpu", torch.bfloat16, enabled=autocast)(own)
            choice = OPTIMISERS[(number + turn) % len(OPTIMISERS)]
            optimiser = choice(own.parameters(), foreach=autocast)
            own.train()
            with mode:
                result = run(**given)
                # As a loss scaler does. Gradients near zero would pass any comparison.
                (getattr(result, "loss", result) * 256).backward()
                nn.utils.clip_grad_norm_(own.parameters(), 1e4, foreach=autocast)
                nn.utils.clip_grad_value_(own.parameters(), 50, foreach=autocast)
                optimiser.step()
                optimiser.step()
                optimiser.zero_grad(set_to_none=False)
            own.eval()
            with torch.inference_mode(), mode:
                run(**given)
                if "input_ids" in given and hasattr(own, "generate") and not autocast:
                    generate(own, given)


def generate(model: Any, batch: families.Batch) -> None:
    prompt = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"].flip(1)}
    model.config.output_router_logits = False
    sampling = {"do_sample": True, "top_k": 9, "top_p": 0.9, "temperature": 0.7}
    for how in ({"min_new_tokens": 2}, sampling | {"repetition_penalty": 1.2}, {"num_beams": 2}):
        model.generate(**prompt, **how, max_new_tokens=3, pad_token_id=0)


def call_directly() -> None:
    """Makes the calls that neither these models nor OpInfo make on the CPU."""
    aten = torch.ops.aten
    for dtype in (torch.float32, torch.bfloat16):
        new = partial(torch.randn, dtype=dtype)
        for window in ([3, 3], [2, 2], [1, 1]), ([2, 3], [2, 1], [0, 1], [2, 1], True):
            image = new(2, 3, 9, 14)
            pooled = aten.max_pool2d(image, *window)
            with suppress(NotImplementedError):  # of PyTorch's own devices, only MPS has a kernel
                aten.max_pool2d_backward(new(pooled.shape), image, *window)
        ends = torch.tensor([5, 6, 19], dtype=torch.int32)
        aten._grouped_mm(new(19, 24), new(3, 24, 40), ends)
        aten._grouped_mm(new(3, 7, 24), new(3, 40, 24).mT)
        tokens = torch.randint(11, (3, 7))
        for padding, by_frequency in ((-1, False), (int(tokens[0, 0]), True)):
            aten.embedding_backward(new(3, 7, 10), tokens, 11, padding, by_frequency, False)
        for shape, dim in (((6, 10), 0), ((6, 10), 1), ((12, 3, 5, 7), 0)):
            direction = new(shape)
            lengths = new([n if axis == dim else 1 for axis, n in enumerate(shape)])
            weight, norms = aten._weight_norm_interface(direction, lengths, dim)
            aten._weight_norm_interface_backward(new(weight.shape), direction, lengths, norms, dim)
    for bounds in ((2, 100), (None, None)):
        aten._functional_sym_constrain_range_for_size(7, *bounds, torch.randn(3))


def chosen(key: str, lines: list[Line]) -> list[Line]:
    def cost(line: Line) -> tuple[int, int]:
        sizes = [math.prod(item.shape) for _, item in line.items() if isinstance(item, Operand)]
        return max(sizes, default=0), len(sizes)

    small = [line for line in lines if cost(line)[0] <= MOST_ELEMENTS and cost(line)[1] <= 14]
    small = small or [min(lines, key=cost)]
    return call_choice.most_unlike(small, MOST_CALLS if key in PROVIDED else MOST_UNPROVIDED)


def main() -> None:
    path, mode = Path(sys.argv[1]) if sys.argv[1:] else recorded.BUNDLED, EveryOp()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    transformers.set_seed(0)
    warnings.simplefilter("ignore")
    with like_a_device():
        for number, (model, batch) in enumerate(families.everything()):
            print(type(model).__name__, flush=True)
            exercise(model, batch, number, mode)
    with torch.inference_mode(), mode:
        call_directly()
    lines = [line for key in sorted(mode.lines) for line in chosen(key, mode.lines[key])]
    call_file.write(path, lines)
    provided = len(PROVIDED & mode.lines.keys())
    print(f"{len(lines)} calls to {len(mode.lines)} ops, of which FlagGems has {provided}")


if __name__ == "__main__":
    main()
