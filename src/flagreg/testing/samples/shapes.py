"""Variations of a call's shapes.

No op's shape rules are written down here. A size is changed wherever it occurs in the call, and
the reference then decides whether the result is a valid call.
"""

import itertools
import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from flagreg.compat.torch_runtime import tree_leaves
from flagreg.testing.calls import Call
from flagreg.testing.samples.forms import Inapplicable, is_pointwise

_SIZE_ARGUMENTS = frozenset(
    {"size", "input_size", "input_sizes", "output_size", "normalized_shape"}
    | {"n", "m", "steps", "N", "C", "HxW"}
)
_LARGEST = 2**22
_MOST_DIMENSIONS = 7


def _size_arguments(call: Call) -> dict[str, list[int] | int]:
    names = _SIZE_ARGUMENTS if call.operands else _SIZE_ARGUMENTS | {"end"}
    named = call.arguments.items()
    return {name: v for name, v in named if name in names and isinstance(v, int | list)}


def sizes(call: Call) -> list[int]:
    """The distinct sizes in a call, from the first operand's last dimension on."""
    found = [size for tensor in call.inputs.values() for size in reversed(tensor.shape)]
    for value in _size_arguments(call).values():
        found += reversed(value) if isinstance(value, list) else [value]
    return [size for size in dict.fromkeys(found) if size >= 0]


def _shapes(call: Call) -> list[list[int]]:
    named = list(_size_arguments(call).values())
    if call.key.startswith("eye"):
        named = [[call.value("n"), call.value("m", call.value("n"))]]
    tensors = [list(tensor.shape) for tensor in call.inputs.values()]
    return tensors + [value for value in named if isinstance(value, list)]


def with_scale_factors(call: Call, target: str) -> Call:
    """Gives an interpolation factors that round down to its sizes, and are not their ratios."""
    names = [a.name for a in call.op.arguments if a.name.startswith("scales") and not a.is_list]
    before = call.value("input_size") or call.value("self").shape
    pairs = zip(names, before[2:], call.value("output_size"), strict=True)
    factors: dict[str, float] = {name: (after + 0.7) / size for name, size, after in pairs}
    return call.having(
        factors | {"align_corners": False} if call.value("align_corners") else factors
    )


def room(call: Call, grown: list[int], elements: int) -> int:
    """The largest that some sizes can all be, before a shape in the call has this many elements."""
    limits = [
        (elements / max(math.prod(size for size in shape if size not in grown), 1)) ** (1 / times)
        for shape in _shapes(call)
        if (times := sum(size in grown for size in shape))
    ]
    return int(min(limits, default=elements))


def has_enormous_result(call: Call) -> bool:
    """Whether running a call could exhaust memory, as the outer product of long operands would."""
    with suppress(Exception):
        result = call.run_on_meta()
        return any(each.numel() > _LARGEST for each in tree_leaves(result))
    return False


def resized(call: Call, changes: dict[int, int]) -> Call:
    """Replaces each size that is a key of `changes`. Slices are drawn alike in every operand."""
    if not changes or 0 in changes or not changes.keys() <= set(sizes(call)):
        raise Inapplicable
    if any(math.prod(changes.get(n, n) for n in shape) > _LARGEST for shape in _shapes(call)):
        raise Inapplicable
    # A gradient's own sizes follow from the forward call's, and its op takes them on trust.
    holders = [sum(size in shape for shape in _shapes(call)) for size in changes]
    cut = "input_sizes" in call.arguments and any(new < old for old, new in changes.items())
    if "backward" in call.key and (min(holders) < 2 or cut):
        raise Inapplicable
    picks = {
        old: torch.cat([torch.arange(min(old, new)), torch.randint(old, (max(new - old, 0),))])
        for old, new in changes.items()
    }
    shrunk = [new for old, new in changes.items() if 0 < new < old]

    def resize(place: str, tensor: Tensor) -> Tensor:
        before = tensor.numel()
        for dim, size in enumerate(tensor.shape):
            tensor = tensor.index_select(dim, picks[size]) if size in changes else tensor
        if shrunk and place not in call.data:
            return tensor.clamp(max=min(shrunk) - 1).to(tensor.dtype)
        # With mere repeats, a kernel that reads only its first block would still find the maximum.
        if tensor.numel() > before and tensor.is_floating_point() and "backward" not in call.key:
            if "prod" in call.key:  # or the order of the factors would decide what overflows
                return tensor.sign() * tensor.abs() ** (before / tensor.numel())
            return tensor * torch.empty_like(tensor).uniform_(0.9, 1)
        return tensor

    named = {
        name: [changes.get(n, n) for n in v] if isinstance(v, list) else changes.get(v, v)
        for name, v in _size_arguments(call).items()
    }
    return call.having({at: resize(at, tensor) for at, tensor in call.inputs.items()} | named)


def as_matrices(call: Call) -> Call:
    """Gives operands of one shape two unequal dimensions, so that they can be transposed."""
    found = {tensor.shape for tensor in call.inputs.values() if tensor.ndim}
    if is_pointwise(call.key) and len(found) == 1 and (count := found.pop().numel()):
        return call.mapped(
            lambda t: t.flatten()[torch.arange(60) % count].view(3, 20) if t.ndim else t
        )
    if {tensor.ndim for tensor in call.inputs.values()} - {0} != {1} or len(sizes(call)) > 1:
        raise Inapplicable
    return call.mapped(lambda t: torch.stack([t, t.flip(0), t.roll(1)]) if t.ndim else t)


def broadcast(call: Call, place: str) -> Call:
    """Gives one operand a size of 1 where it had more, and keeps its rank."""
    tensor = call.inputs[place]
    dims = [dim for dim, size in enumerate(tensor.shape) if size > 1]
    if not dims:
        raise Inapplicable
    dim = dims[list(call.inputs).index(place) % len(dims)]
    return call.having({place: tensor.narrow(dim, 0, 1).contiguous()})


def lower_rank(call: Call, place: str) -> Call:
    tensor = call.inputs[place]
    if tensor.ndim < 2 or not tensor.numel():
        raise Inapplicable
    return call.having({place: tensor[0].clone()})


def first_element(tensor: Tensor) -> Tensor:
    if not tensor.numel():
        raise Inapplicable
    return tensor.flatten()[0].clone()


def batched(call: Call, target: str) -> Call:
    """Adds leading dimensions of unequal sizes, until the first operand has this rank."""
    main = next(iter(call.inputs.values()))
    spare = [size for size in (2, 3, 4, 5, 6, 7) if size not in sizes(call)]
    if not 0 < main.ndim < int(target) or len(lead := spare[: int(target) - main.ndim]) < 1:
        raise Inapplicable
    copies = math.prod(lead)

    def grown(place: str, tensor: Tensor) -> Tensor:
        if tensor.ndim != main.ndim:
            return tensor
        if not tensor.is_floating_point():
            # Each copy differs, and indices stay as valid as they were.
            stack = torch.stack([tensor.roll(n, -1) for n in range(copies)])
            return stack.view(*lead, *tensor.shape)
        shape = (*lead, *tensor.shape)
        return tensor * torch.empty(shape, dtype=tensor.dtype).uniform_(0.5, 1)

    named = {
        name: [*lead, *value]
        for name, value in _size_arguments(call).items()
        if name.startswith("input_size") and isinstance(value, list)
    }
    return call.having({at: grown(at, tensor) for at, tensor in call.inputs.items()} | named)


def mismatched(call: Call, place: str) -> Call:
    """Makes one operand's last dimension one shorter."""
    tensor = call.inputs[place]
    if not tensor.ndim or tensor.size(-1) < 3:
        raise Inapplicable
    return call.having({place: tensor[..., 1:].contiguous()})


def dim_out_of_range(call: Call, target: str) -> Call:
    beyond = max(tensor.ndim for tensor in call.inputs.values()) + 1
    return call.having({target: [beyond] if call.argument(target).is_list else beyond})


def unequal(call: Call, is_valid: Callable[[Call], bool]) -> Call:
    """Gives different sizes to the dimensions that are equal only by chance.

    OpInfo often has one size for a batch and for a row, and then neither can be varied alone.
    """
    for size in [size for size in sizes(call) if size > 1]:
        dims = [
            (at, d) for at, t in call.inputs.items() for d in range(t.ndim) if t.size(d) == size
        ]
        is_matched = is_pointwise(call.key) and len(dims) == len(dict(dims))
        if len(dims) > _MOST_DIMENSIONS or is_matched:
            continue
        new = next(n for n in itertools.count(size + 1) if n not in sizes(call))
        groups = (g for n in range(1, len(dims)) for g in itertools.combinations(dims, n))
        for group in groups:
            changed = call
            for place, dim in group:
                longer = changed.inputs[place].index_select(dim, torch.arange(new) % size)
                changed = changed.having({place: longer})
            if is_valid(changed):
                return unequal(changed, is_valid)
    return call
