"""Shadow mode, in this process, with kernels planted on the simulator."""

import functools
import threading
from contextlib import nullcontext

import pytest
import torch

from flagreg.dispatch import signature
from flagreg.dispatch.installation import Installation
from flagreg.testing.program import checking
from flagreg.testing.program.options import RunOptions
from flagreg.testing.program.records import Reader, Recorder
from flagreg.tools.diagnose.findings import Findings
from flagreg.tools.diagnose.shadow import sampling
from flagreg.tools.diagnose.shadow.observer import ShadowObserver

X = torch.linspace(-4, 4, 24).view(4, 6)


class Watch:
    def __init__(self, folder):
        self.recorder, self._reader, self._findings = Recorder(folder), Reader(folder), Findings()

    @property
    def findings(self):
        for record in self._reader.records():
            self._findings.on_record(record)
        self._findings.learn()
        return self._findings

    @property
    def culprits(self):
        return {finding.culprit.op: finding.culprit for finding in self.findings.with_conditions()}


@pytest.fixture
def shadowed(activate, tmp_path, monkeypatch):
    def shadowed(**options):
        watch, chosen = Watch(tmp_path), RunOptions(manifest="gcu300", **options)
        shadow = functools.partial(ShadowObserver, options=chosen, recorder=watch.recorder)
        monkeypatch.setattr(Installation, "find_observer", functools.cache(shadow))
        activate(exclusions=False)
        return watch

    return shadowed


def on_cpu(function):
    """A kernel that is right by construction, and calls no routed op."""
    return lambda *xs: function(*(x.cpu() for x in xs)).to(xs[0].device)


def test_one_fault_does_not_hide_the_next(shadowed, plant):
    plant("sin", on_cpu(lambda x: x.sin() * float("nan")))
    plant("cos", on_cpu(lambda x: x.cos() * 1.25))
    watch = shadowed()
    result = X.to("flagos").sin().exp().cos()
    assert torch.equal(result.cpu(), X.sin().exp().cos())
    sin, cos = watch.culprits.values()
    assert (sin.op, sin.error, cos.op) == ("sin.default", None, "cos.default")
    assert cos.error == pytest.approx(0.25)
    assert [(x.dtype, x.shape, x.strides) for x in cos.operands] == [("float32", (4, 6), (6, 1))]
    assert (cos.source.line.file, cos.source.line.text[:8]) == (__file__, "result =")
    assert watch.recorder.counts.checked["exp.default"] == 1


def overruns(x):
    x.as_strided((x.numel() + 1,), (1,)).copy_(torch.zeros(x.numel() + 1))
    return x.copy_(-X.flatten()[:6])


def spoils(x):
    result = on_cpu(torch.sin)(x)
    x.copy_(torch.zeros(x.shape))
    return result


def refuses(x):
    raise ValueError("unsupported")


@pytest.mark.parametrize(
    ("name", "kernel", "call", "detail"),
    [
        ("neg_", lambda x: x, lambda x: x.neg_(), "result is wrong"),
        ("neg_", overruns, lambda x: x[0].neg_(), "memory around `self` changed"),
        ("exp.out", lambda x, out: out, lambda x: torch.exp(x[0], out=x[1]), "result is wrong"),
        ("sin", spoils, torch.sin, "`self` changed"),
        ("ceil", lambda x: x, lambda x: x.round().ceil(), "shares memory"),
        ("sin", on_cpu(torch.flatten), torch.sin, "has shape (24,)"),
        ("sin", refuses, torch.sin, "ValueError: unsupported"),
    ],
)
def test_the_program_is_shielded_from_each_kind_of_fault(
    shadowed, plant, name, kernel, call, detail
):
    plant(name, kernel)
    watch, x, expected = shadowed(), X.to("flagos"), X.clone()
    assert torch.equal(call(x).cpu(), call(expected))
    assert torch.equal(x.cpu(), expected)
    ((key, culprit),) = watch.culprits.items()
    assert key.startswith(name)
    assert detail in culprit.detail


def test_right_kernels_pass_in_every_form(shadowed):
    def work(x):
        out = torch.exp(x, out=torch.empty_like(x))
        x.add_(x)[:, ::2].mul_(3)
        return out, x, x.round().argmax(1), torch.cat([x, x]), x[:0] + 1, (x > 0).any()

    watch = shadowed()
    results = [result.cpu() for result in work(X.to("flagos"))]
    torch.testing.assert_close(results, work(X.clone()), rtol=0, atol=0)
    assert {"add_.Tensor", "argmax.default", "cat.default"} <= watch.recorder.counts.checked.keys()
    assert (watch.culprits, watch.findings.unchecked) == ({}, {})


def test_the_innermost_op_is_blamed(shadowed, plant):
    plant("neg", on_cpu(torch.abs))
    plant("sin", lambda x: on_cpu(torch.sin)(x.neg().neg()))
    watch = shadowed()
    X.to("flagos").sin()
    assert list(watch.culprits) == ["neg.default"]


def test_a_backward_op_names_its_node_and_the_call_to_backward(shadowed, plant):
    plant("tanh_backward", on_cpu(torch.mul))
    watch, x = shadowed(), X.to("flagos").requires_grad_()
    x.tanh().backward(torch.ones(4, 6).to("flagos"))
    torch.testing.assert_close(x.grad.cpu(), 1 - X.tanh() ** 2)
    source = watch.culprits["tanh_backward.default"].source
    assert (source.backward, "backward(" in source.line.text) == ("TanhBackward0", True)


@pytest.mark.parametrize("widest", [1, 0.8])
def test_random_ops_are_judged_by_distribution_and_keep_the_programs_draws(shadowed, plant, widest):
    def draws():
        torch.manual_seed(1)
        return [torch.empty(2**14, device="flagos").uniform_().cpu() for _ in range(2)]

    expected = draws()
    plant("uniform_", lambda x: x.copy_(torch.rand(x.shape) * widest))
    watch = shadowed()
    torch.testing.assert_close(draws(), expected, rtol=0, atol=0)
    assert watch.recorder.counts.checked["uniform_.default"]
    assert ["distribution is off" in c.detail for c in watch.culprits.values()] == [True] * (
        widest < 1
    )


def test_the_programs_own_error_is_its_own(shadowed):
    watch = shadowed()
    with pytest.raises(RuntimeError, match="must match"):
        X.to("flagos") + X.T.to("flagos")
    assert watch.culprits == {}


def test_it_steps_aside_under_capture_and_says_so(shadowed, plant, simulator):
    plant("sin", on_cpu(torch.cos))
    watch, x, graph = shadowed(), X.to("flagos"), simulator.CUDAGraph()
    with simulator.graph(graph):
        y = x.sin()
    graph.replay()
    assert torch.equal(y.cpu(), X.sin())
    ((reason, keys),) = watch.findings.unchecked.items()
    assert ("being captured" in reason, list(keys), watch.culprits) == (True, ["sin.default"], {})


def test_with_no_previous_kernel_the_cpu_is_the_reference(shadowed, plant, monkeypatch):
    from flagreg.compat import ops

    def previous(op, key, stock=ops.Op.previous):
        missing = functools.partial(ops._no_kernel, op.key, key)
        return missing if op.key == "sinh.default" else stock(op, key)

    monkeypatch.setattr(ops.Op, "previous", previous)
    plant("sinh", on_cpu(torch.cos))
    watch = shadowed()
    assert torch.equal(X.to("flagos").sinh().cpu(), X.sinh())
    assert watch.culprits["sinh.default"].reference == "CPU"


def test_threads_take_turns(shadowed, plant):
    inside, most = [], []

    def kernel(x):
        inside.append(x)
        threading.Event().wait(0.02)
        most.append(len(inside))
        return on_cpu(torch.sin)(inside.pop())

    plant("sin", kernel)
    watch = shadowed()
    threads = [threading.Thread(target=X[:n].to("flagos").sin) for n in range(1, 5)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert (most, watch.culprits) == ([1] * 4, {})


@pytest.mark.parametrize(("every_call", "checked"), [(False, 7), (True, 100)])
def test_repeats_are_sampled(shadowed, plant, every_call, checked):
    plant("sin", on_cpu(torch.sin))
    watch, x = shadowed(every_call=every_call), X.to("flagos")
    for _ in range(100):
        x.sin()
    counts = watch.recorder.counts
    assert (counts.calls["sin.default"], counts.checked["sin.default"]) == (100, checked)


def test_sampling_is_bounded_when_no_signature_repeats():
    sampler, due = sampling.Sampler(), 0
    for n in range(1, 50_000):
        due += sampler.is_due(signature.of((torch.empty(n, device="meta"), 1 / n), {}))
    assert 16 <= due < 500
    assert len(sampler._same._counts) <= sampling._REMEMBERED


@pytest.mark.parametrize(
    ("small", "factor", "verdict"),
    [(True, 1, None), (True, 1e4, "wrong"), (False, 1, "unchecked"), (False, 1e4, "wrong")],
)
def test_an_ill_conditioned_call_gets_the_benefit_of_float64(
    shadowed, plant, monkeypatch, small, factor, verdict
):
    monkeypatch.setattr(checking, "SMALL", 8 if small else 1)
    plant("dot", on_cpu(lambda x, y: x.dot(y) + 1e-3 * factor))
    watch = shadowed()
    torch.tensor([1e4, 0.1, -1e4]).to("flagos").dot(torch.ones(3).to("flagos"))
    found = "wrong" if watch.culprits else "unchecked" if watch.findings.unchecked else None
    assert found == verdict


def test_one_wrong_element_of_a_large_result_is_found(shadowed, plant):
    plant("sin", on_cpu(lambda x: x.sin().index_fill(0, torch.tensor(2**20), 5)))
    watch = shadowed()
    torch.zeros(2**20 + 1).to("flagos").sin()
    assert "in 1 of 1048577 elements, such as 5 for 0" in watch.culprits["sin.default"].detail


@pytest.mark.parametrize(
    ("wrong", "when"),
    [
        (lambda x: not x.is_contiguous(), ["{ contiguous = false }"]),
        (lambda x: x.dtype is torch.half, ['{ dtypes = ["float16", "bfloat16"] }']),
        (lambda x: x.min() > 0, ['{ dtypes = ["floating"] }']),
    ],
)
def test_the_condition_is_the_narrowest_that_the_calls_support(shadowed, plant, wrong, when):
    plant("neg", lambda x: on_cpu(torch.clone if wrong(x) else torch.neg)(x))
    watch, x = shadowed(), X.to("flagos")
    for each in (x, x.t(), (X.abs() + 1).to("flagos").t(), x.half(), x.long()):
        each.neg()
    assert watch.culprits["neg.default"].when == when


def test_a_layout_is_not_blamed_when_other_values_pass_in_it(shadowed, plant):
    plant("neg", on_cpu(torch.clone))
    watch = shadowed()
    X.to("flagos").t().neg()
    assert watch.culprits["neg.default"].when == ["{ contiguous = false }"]
    watch.findings.depends_on_values("neg.default")
    assert watch.culprits["neg.default"].when == ['{ dtypes = ["floating"] }']


@pytest.mark.parametrize(("most_saved", "saved"), [(0, False), (95, False), (96, True)])
def test_values_are_saved_only_on_request_and_within_the_limit(shadowed, plant, most_saved, saved):
    plant("neg_", lambda x: x.copy_(torch.zeros(4, 6)))
    watch = shadowed(most_saved=most_saved)
    X.to("flagos").neg_()
    ((failure,),) = [[finding.failure for finding in watch.findings.found]]
    assert f"{X[1, 1]:.4f}"[:-1] not in failure.reproducer
    assert len(list(watch.recorder.folder.glob("*.pt"))) == saved
    if saved:
        assert torch.equal(torch.load(failure.values)["self"], X.flatten())


def test_a_reproducer_keeps_ignored_targets(shadowed, plant):
    plant("nll_loss_forward", lambda *args: refuses(args))
    watch, target = (
        shadowed(),
        torch.arange(300).remainder(7).masked_fill(torch.rand(300) < 0.5, -100),
    )
    torch.nn.functional.nll_loss(torch.randn(300, 7).to("flagos"), target.to("flagos"))
    (finding,) = watch.findings.found
    script = finding.failure.reproducer
    reference = script[script.index("def operand") : script.index("print(")]
    exec(reference, scope := {"torch": torch, "nullcontext": nullcontext})
    assert scope["expected"][1].item() == (target != -100).sum()
