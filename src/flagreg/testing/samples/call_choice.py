"""Orders an op's recorded calls so that the first few differ the most. It needs no torch."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable

from flagreg.testing.samples.call_file import Item, Line, Operand


def distinct(lines: Iterable[Line]) -> list[Line]:
    """The first of each set of calls that differ only in their values, counted together."""

    def without_values(item: Item) -> Hashable:
        if isinstance(item, Operand):
            return item.dtype, item.shape, item.strides, _bits(item)
        return _kind(item) if isinstance(item, float) else repr(item)

    found: dict[Hashable, Line] = {}
    for line in lines:
        key = line.op, *((at, without_values(value)) for at, value in line.items())
        first = found.get(key)
        found[key] = first.model_copy(update={"calls": first.calls + line.calls}) if first else line
    return list(found.values())


def most_unlike(lines: Iterable[Line], most: float = math.inf) -> list[Line]:
    """Distinct calls: an ordinary one, and then each time the one that adds the most features."""
    lines = sorted(distinct(lines), key=str)
    left = dict(enumerate(map(_features, lines)))
    alike, distance = Counter(left.values()), dict.fromkeys(left, math.inf)
    chosen, seen = list[Line](), set[Hashable]()
    while left and len(chosen) < most:
        if chosen:
            best = max(left, key=lambda n: (len(left[n] - seen), distance[n], _axes(lines[n])))
        else:
            best = max(left, key=lambda n: (*_merit(lines[n]), alike[left[n]]))
        chosen.append(lines[best])
        seen |= (latest := left.pop(best))
        distance = {n: min(distance[n], len(features ^ latest)) for n, features in left.items()}
    return chosen


def _operands(line: Line) -> list[Operand]:
    return [item for _, item in line.items() if isinstance(item, Operand)]


def _merit(line: Line) -> tuple[int, ...]:
    plain = all(each.strides is None for each in _operands(line))
    return min(_axes(line), 3), plain, any(each.dtype == "float32" for each in _operands(line)[:1])


def _axes(line: Line) -> int:
    """The most axes that a kernel could not mistake for one another, in any operand."""
    return max((len(set(each.cells) - {0, 1}) for each in _operands(line)), default=0)


def _features(line: Line) -> frozenset[Hashable]:
    """What a kernel is likely to branch on, or to get wrong."""
    found: set[Hashable] = set()
    for name, item in line.items():
        if isinstance(item, Operand):
            traits = item.dtype, len(item.shape), _layout(item), _bits(item), *item.counts
            found |= {(name, trait) for trait in traits}
        else:
            found.add((name, _kind(item)))
    lists = {name: value for name, value in line.args.items() if isinstance(value, list)}
    found |= {(name, "length", min(len(value), 4)) for name, value in lists.items()}
    if operands := _operands(line):
        main = max(operands, key=lambda each: math.prod(each.shape))
        rank, size = len(main.shape), math.prod(main.shape)
        absent = frozenset(name for name, value in line.args.items() if value is None)
        found |= {(rank, main.dtype), (rank, absent), (rank, _layout(main)), (main.dtype, absent)}
        found.add(("size", size.bit_length() // 4))
        found.add(("broadcasts", any(each.shape != main.shape for each in operands)))
    return frozenset(found)


def _bits(operand: Operand) -> Hashable:
    return bool(operand.offset), operand.cpu, operand.conj, operand.neg


def _layout(operand: Operand) -> str:
    """Names a layout: `contiguous`, `channels-last`, `permuted`, `expanded` or `sliced`."""
    if operand.cells != operand.shape:
        return "expanded"
    shape, strides = operand.shape, operand.strides or ()
    axes = sorted((n for n in range(len(strides)) if shape[n] > 1), key=lambda n: strides[n])
    if any(strides[n] != math.prod(shape[m] for m in axes[:at]) for at, n in enumerate(axes)):
        return "sliced"
    if axes == sorted(axes, reverse=True):
        return "contiguous"
    return "channels-last" if len(shape) > 3 and axes[0] == 1 else "permuted"


def _kind(item: Item) -> Hashable:
    if type(item) is int:
        return "int", max(-1, min(item, 3))
    if type(item) is float:
        return "float", item if item in (0, 1) else math.copysign(2, item)
    return repr(item)
