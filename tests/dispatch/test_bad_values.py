"""Values that PyTorch refuses are refused, and never reach a kernel."""

import contextlib
import json
import random
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from bad_values import CASES, assert_untouched, run
from support import ROOT, launches, python

import flagreg
from flagreg import BadValueError
from flagreg.aten.names import family
from flagreg.compat import checks_kernel, ops
from flagreg.dispatch.checks import Checks, allowed, faults, scan
from flagreg.sim.simulator import DEFECTS

aten = torch.ops.aten
# The bundled manifest leaves these to PyTorch's own kernels, which have their own messages.
ON_THE_CPU = {"bernoulli", "repeats", "total of repeats"}
# PyTorch trusts these, since its own forward op has checked or made them.
TRUSTED = {"embedding's gradient", "pooling's gradient"}
FAST = '[[patch]]\nname = "fast-launch"\nreason = "To test it."\ncompiled = true\n'


def lookup(*rows, device="flagos"):
    return F.embedding(torch.tensor(rows).to(device), torch.ones(3, 2).to(device))


def refused(value=3):
    return pytest.raises(IndexError, match=f"embedding: index {value} .* 3 rows")


class TestUnderTheGcusLimits:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def activation(simulator):
        with flagreg.activate("gcu300", simulate=True, defects=DEFECTS, strict=True) as act:
            yield act

    @pytest.fixture
    def checks(self, activation):
        return Checks(activation._installation.accelerator)

    @pytest.mark.parametrize("name", CASES)
    def test_each_case(self, name):
        case, memory = CASES[name], None
        if name not in TRUSTED:
            with pytest.raises((IndexError, RuntimeError)):
                run(case, case.bad, "cpu")
        with pytest.raises(RuntimeError, match=None if name in ON_THE_CPU else case.says):  # noqa: PT012
            result, memory = run(case, case.bad, "flagos")
            result.cpu()
        if memory is not None:
            assert_untouched(memory)
        ours, right = (run(case, case.good, device)[0] for device in ("flagos", "cpu"))
        torch.testing.assert_close(ours.cpu(), right)

    @pytest.mark.parametrize(
        "wait",
        [
            lambda x: x.cpu(),
            lambda x: x.to("cpu", torch.float16),
            lambda x: x[0, 0].item(),
            lambda x: x.tolist(),
            lambda x: str(x),
            lambda x: bool(x[0, 0]),
            lambda x: torch.empty(1, 2).copy_(x),
            lambda x: torch.equal(x, x),
            lambda x: torch.allclose(x, x),
            lambda x: torch.special.i0e(x),  # through the CPU
            lambda x: torch.flagos.synchronize(),
            lambda x: torch.flagos.current_stream().synchronize(),
            lambda x: torch.flagos.Event().synchronize(),
            lambda x: torch.accelerator.synchronize(),
        ],
    )
    def test_each_wait_raises_once(self, wait):
        result = lookup(3)
        with refused():
            wait(result)
        wait(result)

    def test_the_first_op_at_fault_is_the_one_reported(self):
        lookup(*[0] * 1500, 3).index_select(0, torch.tensor([-1]).to("flagos")), lookup(0)
        with refused(3):
            torch.flagos.synchronize()
        torch.flagos.synchronize()

    def test_a_call_with_a_wrong_shape_too_raises_once(self):
        x, index = torch.ones(1, 1).to("flagos"), torch.ones(2, 2).long().to("flagos")
        with pytest.raises(RuntimeError):
            x.gather(1, index)
        torch.flagos.synchronize()

    def test_a_replay_of_a_graph_raises(self):
        index, table = torch.tensor([1]).to("flagos"), torch.ones(3, 2).to("flagos")
        with torch.flagos.graph(graph := torch.flagos.CUDAGraph()):  # it fails on any wait
            result = F.embedding(index, table)
        for row in (3, 0, 5, 2):
            index.copy_(torch.tensor([row]))
            graph.replay()
            raises = pytest.raises(RuntimeError, match=f"index {row} is out of range")
            with raises if row > 2 else contextlib.nullcontext():
                assert result.tolist() == [[1, 1]]

    def test_a_fault_follows_its_result_to_another_device(self):
        result = lookup(3, device="flagos:1").to("flagos:0")
        with pytest.raises(BadValueError, match="on flagos:1"):
            result.cpu()

    def test_a_thread_does_not_take_the_fault_of_another_threads_device(self, monkeypatch):
        lookup(0, device="flagos:1")
        monkeypatch.setattr(faults._records[torch.device("flagos:1")], "users", set())
        launched, looked, errors = threading.Event(), threading.Event(), []

        def work():
            lookup(0, device="flagos:1").cpu()
            result = lookup(3, device="flagos:1")
            launched.set()
            looked.wait(60)
            with refused() as error:
                result.cpu()
            errors.append(error)

        (thread := threading.Thread(target=work)).start()
        assert launched.wait(60)
        try:
            lookup(0).cpu()
        finally:
            looked.set()
            thread.join()
        assert errors

    @pytest.mark.parametrize(
        ("call", "says"),
        [
            (lambda x: x.normal_(0, -1.5), "normal_: `std` .* -1.5"),
            (lambda x: x.bernoulli_(1.5), "bernoulli_.* 1.5"),
            (lambda x: x.exponential_(0), "`lambd` must be above 0"),
            (lambda x: x[torch.tensor([4])], "index 4 .* size 4"),
            (lambda x: x[:0].gather(0, torch.tensor([0]).to(x.device)), "index 0 .* size 0"),
        ],
    )
    def test_what_the_host_knows_raises_at_once(self, call, says):
        with pytest.raises(BadValueError, match=says):
            call(torch.ones(4).to("flagos"))

    def test_any_layout_is_scanned_whole_and_no_further(self, checks, monkeypatch):
        monkeypatch.setattr(scan, "MOST", 64)  # so that some need several launches
        draw, op = random.Random(0), ops.op("take.default")
        for _ in range(40):
            sizes = [draw.randint(1, 3) for _ in range(draw.randint(0, 5))]
            steps = [draw.randint(1, 2) for _ in sizes]
            order, dtype = (
                draw.sample(range(len(sizes)), len(sizes)),
                draw.choice([torch.int32, None]),
            )
            cut = (..., *(slice(None, None, step) for step in steps))
            whole = torch.full(
                [n * step for n, step in zip(sizes, steps, strict=True)], 99, dtype=dtype
            )
            right = whole[cut].random_(-5, 5).permute(order)
            if is_bad := draw.random() < 0.5:
                right[tuple(map(draw.randrange, right.shape))] = -6
            index = whole.to("flagos")[cut].permute(order).expand(2, *right.shape)
            safe = checks.sanitised(op, {"self": torch.empty(5), "index": index})["index"]
            with pytest.raises(IndexError, match=" -6 ") if is_bad else contextlib.nullcontext():
                torch.flagos.synchronize()
            assert safe.stride(0) == 0
            assert torch.equal(safe[1].cpu(), (right % 5).masked_fill(right == -6, 0))

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
    def test_each_float_is_held_to_its_last_bit(self, checks, dtype):
        op, limits = ops.op("bernoulli.default"), torch.finfo(dtype)
        good = torch.tensor([0, -0.0, limits.tiny / 2, 1], dtype=dtype)
        safe = checks.sanitised(op, {"self": good.to("flagos")})["self"]
        assert torch.equal(safe.cpu(), good)
        for bad in (1 + limits.eps, -limits.tiny / 2, torch.nan, -torch.nan, torch.inf):
            checks.sanitised(op, {"self": torch.tensor([0, bad], dtype=dtype).to("flagos")})
            with pytest.raises(BadValueError, match=f"has {bad}".replace("+", ".")):
                torch.flagos.synchronize()

    @pytest.mark.parametrize(
        ("key", "args", "says"),
        [
            ("one_hot.default", ([0, 3], 3), "index 3 .* 3 classes"),
            ("bincount.default", ([1, -2],), "at least 0, but has -2"),
            ("put_.default", ([1.0, 2.0], [-3], [1.0]), "index -3"),
            ("index_reduce_.default", ([1.0], 0, [1], [1.0], "prod"), "index 1"),
            ("_embedding_bag.default", ([[1.0]], [0, 0], [0, 3]), "0 and 2, but has 3"),
            ("embedding_renorm_.default", ([[1.0]], [-1, -2], 1.0, 2.0), "index -2"),
            ("multi_margin_loss.default", ([[1.0, 2.0]], [2]), "target 2"),
            ("multilabel_margin_loss_forward.default", ([[1.0, 2.0]], [[-1, 2]], 1), "target 2"),
            ("max_unpool2d.default", ([[[1.0]]], [[[4]]], (2, 2)), "index 4"),
            ("poisson.default", ([1.0, -1.0],), "has -1.0"),
            ("lu_unpack.default", ([[1.0]], torch.tensor([0], dtype=torch.int32)), "has 0"),
            ("_assert_async.default", ([False],), "must be true"),
        ],
    )
    @pytest.mark.parametrize("place", ["flagos", "cpu"])
    def test_ops_that_other_kernels_may_serve(self, checks, key, args, says, place):
        op = ops.op(key)
        args = [torch.tensor(each) if isinstance(each, list) else each for each in args]
        with pytest.raises((IndexError, RuntimeError)):
            op.overload(*args)
        args = [each.to(place) if isinstance(each, torch.Tensor) else each for each in args]
        with pytest.raises(BadValueError, match=says):  # noqa: PT012
            checks.sanitised(op, op.bind(args, {}))
            torch.flagos.synchronize()

    def test_a_check_that_does_not_compile_is_made_on_the_host(self, checks, monkeypatch):
        def refuse(*args, **kwargs):
            raise RuntimeError("cannot compile")

        monkeypatch.setattr(checks_kernel.check_range, "run", refuse, raising=False)
        call = {"self": torch.empty(5), "index": torch.tensor([-1, 5]).to("flagos")}
        with pytest.warns(flagreg.FlagregWarning), pytest.raises(IndexError, match="index 5"):
            checks.sanitised(ops.op("take.default"), call)


def test_every_op_with_indices_that_flaggems_has_is_in_the_table():
    for file in (ROOT / "src/flagreg/ops").glob("*.json"):
        inventory = json.loads(file.read_text())
        keys = {key for table in inventory["tables"].values() for key in table} & {*ops.schemas()}
        assert len(keys) > 300
        for key in keys:
            names = {a.name for a in ops.arguments(key) if a.is_tensor and not a.is_out}
            if names & {"index", "indices", "repeats", "sorter", "offs", "pivots", "LU_pivots"}:
                assert allowed.describer(key), key


def test_the_table_names_arguments_that_every_overload_has():
    stand_ins = {"Tensor": torch.zeros(2, 2, 2), "ScalarType": None}
    described = [op for op in ops.everything() if allowed.describer(op.key)]
    assert {family(op.key) for op in described} == {*allowed.FAMILIES}
    for op in described:
        call = {a.name: stand_ins.get(a.type, 1) for a in op.arguments}
        call |= {a.name: [call[a.name]] * 2 for a in op.arguments if a.is_list}
        assert {each.argument for each in allowed.describer(op.key)(call)} <= {*call}, op.key


def test_a_replayed_call_is_checked_without_python(activate, monkeypatch):
    activate(FAST, record=False)
    for _ in range(4):
        lookup(0).cpu()
    monkeypatch.setattr(Checks, "sanitised", None)
    with launches() as names:
        result = lookup(3)
    assert names[0] == "check_range"
    with refused():
        result.cpu()


def test_a_kernel_that_launches_nothing_is_not_replayed_for_its_check(activate, plant):
    calls = []
    plant("scatter_.src", lambda x, *others: calls.append(1) or x)
    activate(FAST, record=False)
    x, index = torch.ones(2).to("flagos"), torch.tensor([0]).to("flagos")
    for _ in range(5):
        x.scatter_(0, index, x[:1].clone())
    assert len(calls) == 5


def test_a_kernels_own_wait_is_no_reason_to_fall_back(activate, plant):
    plant("gelu.default", lambda x, **options: x.cpu().to(x.device))
    activate()
    result = lookup(3)
    with refused():
        F.gelu(result)


def test_a_library_gets_no_chance_to_swallow_the_error(activate):
    import flag_gems

    activate()
    lookup(3)
    exec(compile("torch.flagos.synchronize()", flag_gems.__file__, "exec"))
    with refused():
        torch.flagos.synchronize()


def test_an_in_place_kernel_that_raises_still_falls_back(activate, plant):
    def broken(*args):
        raise ValueError("no")

    plant("scatter_.src", broken)
    activate()
    x, source = torch.zeros(2).to("flagos"), torch.ones(1).to("flagos")
    with warnings.catch_warnings(action="ignore"):
        assert x.scatter_(0, torch.tensor([1]).to("flagos"), source).tolist() == [0, 1]
        with pytest.raises(BadValueError, match="index 2"):
            x.scatter_(0, torch.tensor([2]).to("flagos"), source)


def test_closing_raises_what_is_pending_and_undoes_everything(activate):
    def waits():
        return [torch.Event.synchronize, torch.flagos.Stream.synchronize, torch.flagos.synchronize]

    before, act = waits(), activate()
    assert all(old != new for old, new in zip(before, waits(), strict=True))
    lookup(3)
    with refused():
        act.close()
    assert (act.active, waits()) == (False, before)


def test_a_program_that_never_looks_fails_at_exit(bare):
    source = """
        import sys, torch, flagreg
        device = flagreg.activate(sys.argv[1], simulate=True, strict=True).device
        torch.nn.functional.embedding(torch.tensor([3]).to(device), torch.ones(3, 2).to(device))
        print("done")
    """
    result = python(source, bare)
    assert (result.returncode, result.stdout) == (1, "done\n")
    assert "embedding: index 3" in result.stderr
