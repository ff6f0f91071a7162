"""A reproducer's made-up operands leave its call valid."""

import math

import pytest
import torch

from flagreg.testing import reproducer_values
from flagreg.testing.calls import Call
from flagreg.testing.reproducer_values import made_up, written_out

N = 5000


def rebuilt(call, values=made_up):
    scope = {"torch": torch, "nan": math.nan, "inf": math.inf}
    exec(reproducer_values.UNPACKED, scope)
    memory = {at: eval(values(call, at), scope) for at in call.operands}
    return call.having(
        {
            at: torch.as_tensor(memory[at], dtype=t.dtype).as_strided(t.shape, t.stride())
            for at, t in call.operands.items()
        }
    )


def loss(ignored, rows=N):
    target = torch.randint(7, (rows,)).masked_fill(torch.rand(rows) < 0.3, ignored)
    given = {"self": torch.randn(rows, 7), "target": target, "weight": None, "reduction": 1}
    return Call("nll_loss_forward.default", given | {"ignore_index": ignored})


def column_of_a_table():
    table = torch.stack([torch.randint(9, (N,)), torch.full((N,), 10**6)], 1)
    return Call("index_select.default", {"self": torch.randn(9), "dim": 0, "index": table[:, 0]})


def bags():
    given = {"weight": torch.randn(9, 2), "indices": torch.randint(9, (2 * N,))}
    return Call("_embedding_bag.default", given | {"offsets": torch.arange(N) * 2})


def masked(length):
    mask = torch.rand(length) < 0.5
    given = {"self": torch.zeros(length), "indices": [mask], "values": torch.randn(int(mask.sum()))}
    return Call("index_put.default", given)


def repeated():
    repeats = torch.randint(4, (N,))
    return Call("repeat_interleave.Tensor", {"repeats": repeats, "output_size": int(repeats.sum())})


def divided():
    divisors = torch.randint(1, 4, (N,)) * (torch.randint(2, (N,)) * 2 - 1)
    return Call("remainder.Tensor", {"self": torch.arange(N), "other": divisors})


CALLS = {
    "-100": lambda: loss(-100),
    "255": lambda: loss(255),
    "long targets": lambda: loss(-100, 2**18),
    "gaps": column_of_a_table,
    "offsets": bags,
    "mask": lambda: masked(N),
    "long mask": lambda: masked(2**19),
    "repeats": repeated,
    "divisors": divided,
}


@pytest.mark.parametrize("values", [made_up, written_out])
@pytest.mark.parametrize("name", CALLS)
def test_the_op_accepts_the_operands(name, values):
    torch.manual_seed(0)
    call = CALLS[name]()
    real, again = call.run(), rebuilt(call, values).run()
    assert [t.shape for t in again[:1]] == [t.shape for t in real[:1]]


def test_labels_are_made_up_and_ignored_ones_stay_in_place():
    call = loss(-100)
    real, again = call.arguments["target"], rebuilt(call).arguments["target"]
    assert torch.equal(real == -100, again == -100)
    assert (real != again).sum() > N / 2


def test_what_has_one_right_answer_still_has():
    given = {"self": torch.zeros(N), "dim": 0, "index": torch.randperm(N), "src": torch.randn(N)}
    assert len(rebuilt(Call("scatter.src", given)).arguments["index"].unique()) == N
    given = {"self": torch.randn(3), "boundaries": torch.randn(2 * N).sort().values[::2]}
    assert (rebuilt(Call("bucketize.Tensor", given)).arguments["boundaries"].diff() >= 0).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("hidden", [-math.inf, math.nan, "least"])
def test_an_additive_mask_is_kept(dtype, hidden):
    mask = torch.full(
        (80, 80), torch.finfo(dtype).min if hidden == "least" else hidden, dtype=dtype
    )
    again = rebuilt(Call("neg.default", {"self": mask.triu(1)})).arguments["self"]
    torch.testing.assert_close(again, mask.triu(1), rtol=0, atol=0, equal_nan=True)


def test_signs_stay_signs_and_complex_numbers_complex():
    signs = torch.randn(N).sign()
    assert rebuilt(Call("neg.default", {"self": signs})).run().unique().tolist() == [-1, 1]
    numbers = torch.complex(torch.rand(N), torch.rand(N) + 5)
    assert rebuilt(Call("neg.default", {"self": numbers})).run().imag.max() <= -5


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float8_e4m3fn, torch.int64])
@pytest.mark.parametrize("shape", [(), (0, 3), (N,)])
def test_any_operand_has_an_expression(dtype, shape):
    call = Call("clone.default", {"self": torch.full(shape, 3).to(dtype)})
    for values in (made_up, written_out):
        assert rebuilt(call, values).run().float().eq(3).all()
