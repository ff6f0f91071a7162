"""Builds samples from files of recorded calls: the bundled models', and a user's own."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from flagreg.compat import ops
from flagreg.testing.calls import Call
from flagreg.testing.samples import call_choice, call_file, call_values
from flagreg.testing.samples.call_agreement import reconciled
from flagreg.testing.samples.call_file import DEVICE, Constant, Line, Operand, Special, Value
from flagreg.text import one_line

BUNDLED = Path(__file__).with_name("models.jsonl")
"""The calls of real architectures, which benchmarks/record_models.py writes."""


def calls(paths: Sequence[Path], key: str, seed: int) -> list[Call]:
    """An op's calls on the CPU, the most unlike one another first.

    Raises `ValueError`, with the file and the line, if one cannot be built.
    """
    origins = [
        (f"{path}:{number}", line)
        for path in paths
        for number, line in call_file.read(path).get(key, {}).items()
    ]
    found = []
    for line in call_choice.most_unlike(line for _, line in origins):
        try:
            found.append(build(line, seed))
        except Exception as error:
            where = next(where for where, each in origins if each is line)
            cause = one_line(str(error), 300)
            raise ValueError(f"{where}: cannot build this call to {key}: {cause}") from error
    return found


def build(line: Line, seed: int, device: torch.device | None = None) -> Call:
    """One line's call, on the CPU or on a device. Its values depend on the line and the seed."""
    _check_names(line)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {line}".encode()))
    on_cpu = set()

    def value(place: str, stored: Value) -> Any:
        match stored:
            case list():
                return [value(f"{place}[{n}]", item) for n, item in enumerate(stored)]
            case Operand():
                on_cpu.update([place] * stored.cpu)
                if device and not stored.cpu:
                    return call_values.draw_on(device, stored, generator)
                return call_values.draw(stored, generator)
            case Constant(torch=name):
                return (device or torch.device("cpu")) if name == DEVICE else getattr(torch, name)
            case Special(number=number):
                return float(number) if isinstance(number, str) else complex(*number)
        return stored

    arguments = {name: value(name, stored) for name, stored in line.args.items()}
    return reconciled(Call(line.op, arguments, frozenset(on_cpu)))


def _check_names(line: Line) -> None:
    op = ops.op(line.op)
    if unknown := line.args.keys() - {argument.name for argument in op.arguments}:
        raise ValueError(f"it has no argument `{min(unknown)}`")
    if missing := {a.name for a in op.arguments if op.is_required(a)} - line.args.keys():
        raise ValueError(f"`{min(missing)}` is missing")
