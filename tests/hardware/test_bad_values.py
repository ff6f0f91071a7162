"""Bad values on a real GPU, where launches are asynchronous and the record is in pinned memory."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from bad_values import CASES, assert_untouched, run
from support import isolated

import flagreg
from flagreg.dispatch.checks import Checks, allowed

pytestmark = pytest.mark.hardware("sm90")

SOME = "embedding", "upper word", "gather", "index", "scatter_", "cross_entropy", "short source"
WAITS = [
    lambda x: x.cpu(),
    lambda x: x[0, 0].item(),
    lambda x: x.tolist(),
    lambda x: bool(x[0, 0]),
    lambda x: torch.empty(1, 16).copy_(x),
    lambda x: torch.empty(1, 16, pin_memory=True).copy_(x),
    lambda x: torch.equal(x, x),
    lambda x: torch.cuda.synchronize(),
    lambda x: torch.cuda.current_stream().synchronize(),
    lambda x: torch.cuda.current_stream().record_event().synchronize(),
    lambda x: torch.accelerator.synchronize(),
    lambda x: torch.accelerator.current_stream().synchronize(),
    lambda x: torch.accelerator.current_stream().record_event(torch.Event()).synchronize(),
]


def refused(row):
    return pytest.raises(IndexError, match=f"embedding: index {row} .* 3 rows")


@isolated
def test_a_bad_value_raises_and_the_process_goes_on():
    with flagreg.activate("sm90-bare", record=True, strict=True) as act:
        for case in map(CASES.get, (*SOME, "weight of nan", "no weight")):
            ours, right = (run(case, case.good, device)[0] for device in ("cuda", "cpu"))
            torch.testing.assert_close(ours.cpu(), right)
            # PyTorch's own kernel would end the process.
            native = [call["op"] for call in act.usage()["calls"] if call["via"] == "native"]
            assert not any(map(allowed.describer, native)), native
            memory = None
            with pytest.raises(flagreg.BadValueError, match=case.says):  # noqa: PT012
                result, memory = run(case, case.bad, "cuda")
                result.cpu()
            if memory is not None:
                assert_untouched(memory)


@isolated
def test_the_check_waits_for_nothing_in_graphs_and_in_replays():
    table = torch.ones(3, 16, device="cuda")
    rows = [torch.tensor([row], device="cuda") for row in range(5)]
    index, graph = rows[0].clone(), torch.cuda.CUDAGraph()
    act = flagreg.activate("sm90", strict=True)

    with torch.cuda.graph(graph):  # the record does not exist yet
        result = F.embedding(index, table)
    for row in (3, 0, 4):
        index.copy_(rows[row])
        graph.replay()
        with refused(row) if row > 2 else contextlib.nullcontext():
            assert result.tolist() == [[1] * 16]

    for _ in range(4):
        F.embedding(rows[0], table)
    for wait in WAITS:
        wait(result)
    Checks._on_device = None  # from here on, the trace must do it
    for wait in WAITS:
        torch.cuda._sleep(50_000_000)
        result = F.embedding(rows[3], table)
        assert not torch.cuda.current_stream().query()
        with refused(3):
            wait(result)
        wait(result)

    assert torch.tensor(2**63 + 1, dtype=torch.uint64, device="cuda").item() == 2**63 + 1
    F.embedding(rows[4], table)
    with refused(4):
        act.close()
    assert_that_each_replay_draws_new_numbers()


def assert_that_each_replay_draws_new_numbers():
    x, graph = torch.empty(256, device="cuda"), torch.cuda.CUDAGraph()
    with flagreg.activate("sm90", strict=True):
        with torch.cuda.graph(graph):
            draws = x.uniform_(), torch.empty_like(x).exponential_(), torch.rand_like(x)
        first, second = ((graph.replay(), [t.tolist() for t in draws])[1] for _ in range(2))
    assert all(old != new for old, new in zip(first, second, strict=True))
