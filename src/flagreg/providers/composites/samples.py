"""The calls to play: the samples of PyTorch's OpInfo database, and some that it lacks."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from flagreg.compat import torch_runtime

Samples = Iterator[Callable[[], object]]

_SAMPLES_PER_ENTRY = 200
_DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bool)


@cache
def sources() -> list[Callable[[], Samples]]:
    return [*(partial(_of_entry, entry) for entry in torch_runtime.op_infos()), _others]


def _of_entry(entry: Any) -> Samples:
    functions = [entry.op, *(alias.op for alias in entry.aliases)]
    dtypes = [dtype for dtype in _DTYPES if dtype in entry.supported_dtypes("cpu")]
    with suppress(Exception):  # some generators need SciPy, or a GPU
        samples = entry.sample_inputs_func(entry, "cpu", dtypes[0], False)
        for sample in itertools.islice(samples, _SAMPLES_PER_ENTRY):
            for function in functions:
                yield partial(function, sample.input, *sample.args, **sample.kwargs)


def _others() -> Samples:
    steps = torch.ones(3, 2, 4)
    packed = nn.utils.rnn.pack_padded_sequence(steps, [3, 2])
    for activation in ("tanh", "relu"):
        yield partial(nn.RNNCell(4, 4, nonlinearity=activation), steps[0])
        yield from (partial(nn.RNN(4, 4, nonlinearity=activation), x) for x in (steps, packed))
    for layer, cell in ((nn.LSTM, nn.LSTMCell), (nn.GRU, nn.GRUCell)):
        yield partial(cell(4, 4), steps[0])
        yield from (partial(layer(4, 4), x) for x in (steps, packed))
    yield partial(nn.utils.rnn.pack_padded_sequence, steps, [3, 2])
    yield partial(nn.utils.rnn.pad_sequence, list(steps))
    yield partial(nn.functional.affine_grid, torch.ones(1, 2, 3), [1, 1, 2, 2], align_corners=False)
    yield partial(nn.Linear(4, 4), torch.ones(2, 3, 2, 4).transpose(0, 2))
    for function in (torch.clip, torch.clip_):
        yield partial(function, steps.clone(), 0, 1)
