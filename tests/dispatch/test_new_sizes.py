"""A trace that serves many sizes and numbers gives the stock path's bits at each of them."""

import contextlib
import math
import random
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from replaying import X, bits, cache_of, fast, patch, repairing
from support import exclude
from targets import BOTH, on

from flagreg.compat.symbolic import numbers, program
from flagreg.compat.symbolic.program import Recorder, Register

PLANS = [
    lambda a, b, x: (-(-a // 16), a % b, (a - 40) // -3, (a - 40) % -7, a * b - b),
    lambda a, b, x: (min(a, b), max(a * 2, 64), sorted([a, b, 20])[1], abs(b - a)),
    lambda a, b, x: (1 << (a - 1).bit_length(), (a | a >> 1) + 1, a & 15, b << 2),
    lambda a, b, x: (math.ceil(a / b), math.floor(x * a), math.trunc(-x), x / b - a),
    lambda a, b, x: (a if isinstance(a, int) and a > 30 else b, x if type(x) in {float} else 0),
    lambda a, b, x: ({a // 32: 1}.get(0, 2), len(range(b // 40)), math.gcd(a % 4, 2), f"{a > x}"),
    lambda a, b, x: (
        (a + 60) * 2**56 > 5,
        a < math.inf,
        x == 2.5 or x * -0.0,
        a**2 if b == 1 else 0,
    ),
]


def run(recorded, inputs):
    """A program's registers, or None if a guard fails."""
    own = [*inputs, *recorded.registers[len(inputs) :]]
    for name, left, right, result in recorded.instructions:
        if result:
            own[result] = program.ARITHMETIC[name](own[left], own[right])
        if not (
            program.fits(own[result]) if result else program.GUARDS[name](own[left], own[right])
        ):
            return None
    return own


def drawn(draw):
    return [draw.randint(1, 70), draw.randint(1, 70), draw.choice([2.5, -draw.random(), 40.0])]


@pytest.mark.parametrize("plan", PLANS)
def test_a_program_gives_what_python_does_wherever_its_guards_pass(plan):
    draw, served = random.Random(0), 0
    for _ in range(20):
        recorder = Recorder(drawn(draw), [True] * 3)
        results = plan(*map(numbers.wrap, recorder.inputs))
        places = [
            numbers.in_register(each) if numbers.is_symbolic(each) else each for each in results
        ]
        for inputs in (drawn(draw) for _ in range(100)):
            if (registers := run(recorder.program(), inputs)) is not None:
                found = tuple(registers[p.at] if isinstance(p, Register) else p for p in places)
                assert repr(found) == repr(plan(*inputs))
                served += 1
    assert served > 10


CALLS = {
    "cat": lambda x, y, n, f: torch.cat([x, y[:, :1]], 1),
    "a copy": lambda x, y, n, f: x.t().clone(memory_format=torch.contiguous_format),
    "a cast": lambda x, y, n, f: x.half(),
    "arange": lambda x, y, n, f: torch.arange(n, n + x.size(1), device=x.device),
    "cumsum": lambda x, y, n, f: (x > f).cumsum(1),
    "a comparison": lambda x, y, n, f: x.int() <= n,
    "alpha": lambda x, y, n, f: x.sub_(y[0], alpha=f),
    "a fill": lambda x, y, n, f: x.fill_(f),
    "softmax": lambda x, y, n, f: x.softmax(1),
    "a sum": lambda x, y, n, f: x.sum(1),
    "a product": lambda x, y, n, f: x @ y.t(),
    "an index": lambda x, y, n, f: x.index_select(1, y[0].sign().abs().long()),
    "attention": lambda x, y, n, f: F.scaled_dot_product_attention(
        y[None, None, :1, :2], *[x.t()[None, None, :, :2]] * 2
    ),
}
PORTABLE = exclude(
    *("add", "sub", "arange", "cat", "copy", "_to_copy", "cumsum", "fill", "gt", "le", "mm", "sum"),
    *("_softmax", "index_select"),
    more='instead = [{ kernel = "portable" }]',
)


@contextlib.contextmanager
def checking_specialisation():
    """Fails a launch of a kernel that Triton would have compiled for other kinds of argument."""
    from flagreg.sim.interpreter.launch import _Compiled

    def kinds(function, values):
        for parameter, value in zip(function.params, values, strict=True):
            if hasattr(value, "data_ptr"):
                yield value.data_ptr() % 16 == 0
            elif type(value) is int and not parameter.is_constexpr:
                exact = not parameter.do_not_specialize and (value == 1, value % 16 == 0)
                yield -(2**31) <= value < 2**31, exact
            else:
                yield value if parameter.is_constexpr else type(value)

    def compile_(self, interpreter, function, arguments, options):
        create(self, interpreter, function, arguments, options)
        self.kinds = list(kinds(function, arguments.values()))

    def run(self, *arguments):
        if len(values := arguments[9:]) == len(self.kinds):
            faults.extend([self.name] * (list(kinds(self.function, values)) != self.kinds))
        relaunch(self, *arguments)

    create, relaunch, faults = _Compiled.__init__, _Compiled.run, []
    with mock.patch.multiple(_Compiled, __init__=compile_, run=run):
        yield
    assert faults == []


def drawn_call(draw, turn):
    """A layout, an integer and a float. At first they only grow, as in generation."""
    if turn < 6:
        return ((2, 35 + 2 * turn), (35 + 2 * turn, 1), 0), 3 + 2 * turn, 0.1 + turn / 100
    shape = draw.choice([2, 2, 3]), draw.choice([2, 16, 33, 48, 51, 100, 129])
    layout = shape, (shape[1] + draw.choice([0, 0, 3, 16]), 1), draw.choice([0, 0, 0, 1, 4])
    whole = draw.choice([5, 16, 200, -5, 2**24])
    return layout, whole, draw.choice([draw.random(), 0.3, 0.0, -0.0, 1.0, -3.5, math.inf])


def unserved(target, cache, calls, seed):
    """Holds calls to the stock path's bits. Returns those whose sixth size still ran Python."""
    from triton.runtime import KernelInterface

    draw, found, stock = random.Random(seed), [], KernelInterface.__getitem__
    memory = torch.randn(2, 2000, generator=torch.Generator().manual_seed(seed)) * 40
    noting = mock.patch.object(KernelInterface, "__getitem__", autospec=True, side_effect=stock)
    with checking_specialisation(), warnings.catch_warnings(), noting as launched:
        warnings.simplefilter("ignore")
        for name, call in calls.items():
            cache.clear()
            for turn in range(12 if target.simulated else 30):
                (layout, *others), results = drawn_call(draw, turn), []
                for block in (cache.paused(), contextlib.nullcontext()):
                    with cache.paused():
                        x, y = (each.as_strided(*layout) for each in target.put(*memory))
                    launched.reset_mock()
                    with block:
                        result = call(x, y, *others)
                    ran_python = launched.called
                    with cache.paused():
                        results.append(bits([result, x]))
                assert results[0] == results[1], (name, layout, others)
                found += [name] * (turn == 5 and ran_python)
    return found


@on(*BOTH)
def test_the_portable_kernels_are_replayed_at_new_sizes(target):
    activation, cache = repairing(target, PORTABLE)
    with activation:
        assert (slow := unserved(target, cache, CALLS, 1)) == [], slow


@on(*BOTH)
def test_flag_gems_kernels_are_replayed_at_new_sizes_and_numbers(target):
    calls = {
        "a number": lambda x, y, n, f: torch.sub(x, f, alpha=n),
        "broadcast": lambda x, y, n, f: x.t() * y[:, 0],
    }
    activation, cache = fast(target)
    with activation:
        assert (slow := unserved(target, cache, calls, 1)) == [], slow


def test_a_kernels_own_python_is_followed_at_each_size_and_number(activate, plant):
    import flag_gems

    def kernel(x, slope):
        return flag_gems.ops.add(x, float(0) + sum(plan(x.size(0), x.stride(0), slope)[:3]))

    plant("leaky_relu", kernel)
    cache, draw = cache_of(activate(patch(), record=False)), random.Random(0)
    memory = torch.zeros(5000).to("flagos")
    for plan in PLANS[:5]:
        cache.clear()
        for size, stride, slope in (drawn(draw) for _ in range(25)):
            found = F.leaky_relu(memory.as_strided([size], [stride]), slope)
            assert found.cpu()[0] == torch.tensor(float(sum(plan(size, stride, slope)[:3])))
    assert cache.compiled.replays > 10


def test_a_branch_that_a_symbolic_number_would_skip_is_not_skipped(activate, plant):
    import flag_gems

    plant("leaky_relu", lambda x, n: flag_gems.ops.add(x, -n if type(n) is float and n > 9 else n))
    activate(patch(), record=False)
    x = torch.zeros(1).to("flagos")
    assert [F.leaky_relu(x, float(n)).item() for n in range(2, 12)] == [*range(2, 10), -10, -11]


@on(*BOTH)
def test_a_number_that_a_manifest_diverts_is_diverted_after_many_that_it_does_not(target):
    (x,) = target.put(torch.full((3,), 2.0**-10).half())
    with repairing(target)[0]:
        for number in (*(2.0 + n for n in range(8)), 65536.0, *range(2, 10), 65536):
            assert (x * number).cpu().tolist() == [number / 1024] * 3


@on(*BOTH)
def test_a_diverted_call_of_a_new_size_asks_python_only_where_a_condition_may_change(target):
    more = exclude("neg", when="numel = { min = 50 }")
    (activation, cache), (x,) = fast(target, more=more), target.put(torch.ones(200))
    with activation, target.launches() as launched:
        for size in range(199, 49, -1):
            x[:size].neg()
        assert (launched, cache.compiled.counts()["diverted"] < 10) == ([], True)
        assert x[:49].neg().cpu().tolist() == [-1] * 49
        assert len(launched) == 1


@on(*BOTH)
def test_a_list_of_many_tensors_is_replayed_with_new_floats(target):
    count = 24 if target.simulated else 300
    expected, ones = list(X.flatten().repeat(7)[: 2 * count].view(-1, 2)), torch.ones(2)
    weights, (others,) = target.put(*expected), target.put(ones)
    activation, cache = repairing(target)
    with activation:
        for step in range(2, 7):
            factors = [step / (at + 9) for at in range(count)]
            before = cache.compiled.replays
            torch._foreach_addcmul_(weights, [others] * count, [others] * count, factors)
            expected = [each + factor for each, factor in zip(expected, factors, strict=True)]
        assert cache.compiled.replays == before + 1
    torch.testing.assert_close([weight.cpu() for weight in weights], expected)


@on(*BOTH)
def test_a_call_that_pytorch_refuses_is_refused_after_many_like_it(target):
    (x,) = target.put(torch.ones(400))
    with repairing(target, PORTABLE)[0]:
        for n in range(35, 50, 2):
            x[:n].add(x[100 : 100 + n]), x[:n].add_(x[100 : 100 + n]), x[:n].fill_(n / 7)
        with pytest.raises(RuntimeError, match="must match"):
            x[:51].add(x[100:153])
        with pytest.raises(RuntimeError, match="single memory location"):
            x[:111].add_(x[100:211])
        with pytest.raises(RuntimeError, match="overflow"):
            x[:51].fill_(1e300)
