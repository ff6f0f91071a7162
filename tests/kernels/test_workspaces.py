"""Workspace policies, on a GPU's graphs and on the simulator's model of them."""

import gc
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from targets import BOTH, HARDWARE, SIMULATED, on

import flagreg
from flagreg.device import workspaces

# The tests' own arithmetic stays off FlagGems.
NATIVE = '[provider]\nexisting-kernels = "keep"\n'
POLICIES = ("per-graph", "keep-alive")
LAUNCH = 2**20 + 256


def policy(name, max_bytes=2**30):
    return (
        f'{NATIVE}[workspace.split-k]\ncapture = {{ policy = "{name}", max-bytes = {max_bytes} }}\n'
    )


def captured_bytes(expected, name="split-k"):
    """A runtime reports a destroyed graph from another thread, a moment later."""
    gc.collect()
    deadline = time.monotonic() + 5
    while flagreg.workspace(name).nbytes()["captured"] != expected and time.monotonic() < deadline:
        time.sleep(0.01)
    return flagreg.workspace(name).nbytes()["captured"]


def forget_what_was_kept():
    gc.collect()
    workspaces._held.clear()


class Job:
    """Launches of split-K. Their values are small integers, so every result is exact."""

    def __init__(self, target, launches=2):
        self.target = target
        self.rows, columns, self.depth = (5, 40, 512) if target.simulated else (8, 384, 7168)
        self.weight = torch.randint(-1, 2, (columns, self.depth)).float()
        (self.placed,) = target.put(self.weight.half())
        self.inputs = target.put(
            *(torch.zeros(self.rows, self.depth).half() for _ in range(launches))
        )

    def launch(self):
        self.results = [flagreg.linear(x, self.placed, backend="split-k") for x in self.inputs]

    def capture(self, **options):
        self.graph = self.target.host.CUDAGraph()
        with self.target.host.graph(self.graph, **options):
            self.launch()
        return self

    def feed(self):
        values = [torch.randint(-1, 2, x.shape).float() for x in self.inputs]
        self.expected = [value @ self.weight.T for value in values]
        for x, value in zip(self.inputs, values, strict=True):
            x.copy_(value.half())

    def is_right(self):
        pairs = zip(self.results, self.expected, strict=True)
        return all(torch.equal(result.cpu().float(), expected) for result, expected in pairs)

    def replays_right(self, times=1):
        for _ in range(times):
            self.feed()
            self.graph.replay()
            if not self.is_right():
                return False
        return True


def survives_poisoned_counters(target):
    job, stream = Job(target), target.host.Stream()
    target.host.synchronize()
    with target.host.stream(stream):
        job.launch()
        flagreg.workspace("split-k").acquire()["counters"].fill_(1000)
    target.host.synchronize()
    return job.capture(stream=stream).replays_right(3 if target.simulated else 1000)


@on(*BOTH)
@pytest.mark.parametrize("name", POLICIES)
def test_replay_does_not_depend_on_the_eager_counters(target, name):
    with target.activate(policy(name)):
        assert survives_poisoned_counters(target)


@on(*BOTH)
def test_the_same_fails_under_a_naive_cached_workspace(target):
    with target.activate(NATIVE), pytest.MonkeyPatch.context() as patch:
        patch.setattr(flagreg.workspace("split-k")._graphs, "capturing", lambda: False)
        assert not survives_poisoned_counters(target)


@on(*BOTH)
def test_eager_launches_reuse_one_buffer_for_each_stream(target):
    job = Job(target)
    with target.activate(record=True) as act:
        workspace = flagreg.workspace("split-k")
        assert workspace.nbytes()["eager"] == 0
        job.launch()
        before, address = act.stats(), workspace.acquire()["counters"].data_ptr()
        with target.launches() as launched:
            job.launch()
        assert (launched, act.stats()) == (["split_k"] * 2, before)
        assert workspace.acquire(target.device)["counters"].data_ptr() == address
        assert not workspace.acquire()["counters"].cpu().any()
        assert workspace.nbytes()["eager"] == LAUNCH
        with target.host.stream(target.host.Stream()):
            assert workspace.acquire()["counters"].data_ptr() != address
        assert workspace.nbytes()["eager"] == 2 * LAUNCH
    assert workspace.nbytes()["eager"] == 0
    with pytest.raises(flagreg.WorkspaceError, match="not active"):
        workspace.acquire()


@on(SIMULATED)
def test_each_device_has_its_own_buffers(target):
    x, weight = (torch.ones(5, 512).half().to("flagos:1") for _ in range(2))
    with target.activate():
        assert (flagreg.linear(x, weight, backend="split-k").cpu() == 512).all()
        workspace = flagreg.workspace("split-k")
        assert [workspace.acquire(d)["partials"].device.index for d in (None, "flagos:1")] == [0, 1]
        assert workspace.nbytes()["eager"] == 2 * LAUNCH
        with pytest.raises(flagreg.WorkspaceError, match="not cpu"):
            workspace.acquire("cpu")


@on(*BOTH)
@pytest.mark.parametrize("name", POLICIES)
def test_each_captured_launch_has_its_own_counters_and_every_replay_zeroes_them(target, name):
    graphs, launches = [target.host.CUDAGraph() for _ in range(2)], 140
    with target.activate(policy(name) + "buffers.partials.size = 4"):
        counters = [flagreg.workspace("split-k").acquire()["counters"]]
        for graph in graphs:
            with target.host.graph(graph):
                counters += [
                    flagreg.workspace("split-k").acquire()["counters"] for _ in range(launches)
                ]
    starts = torch.tensor(sorted(each.data_ptr() for each in counters))
    assert starts.diff().min() >= counters[0].nbytes
    for _ in range(2):
        for each in counters:
            each.fill_(7)
        graphs[0].replay()
        zeroed = [not each.cpu().any() for each in counters]
        assert zeroed == [False] + [True] * launches + [False] * launches


@on(*BOTH)
def test_capture_as_the_very_first_call(target):
    job = Job(target)
    # A depth that no other test has, so that even compiling happens under capture.
    job.weight, job.placed = job.weight[:, :-1], job.placed[:, :-1]
    job.inputs = [x[:, :-1] for x in job.inputs]
    with target.activate():
        job.capture()
        assert flagreg.workspace("split-k").nbytes()["eager"] == 0
    assert job.replays_right(3)


@on(*BOTH)
@pytest.mark.parametrize("name", POLICIES)
def test_graphs_that_share_a_pool_replay_in_any_order(target, name):
    jobs, order = [Job(target) for _ in range(4)], random.Random(0)
    with target.activate(policy(name)):
        pool = jobs[0].capture().graph.pool()
        for job in jobs[1:]:
            job.capture(pool=pool)
        del jobs[1], job
        jobs.append(Job(target).capture(pool=pool))
        for _ in range(1 if target.simulated else 50):
            for job in order.sample(jobs, len(jobs)):
                job.feed()
                job.graph.replay()
            assert all(job.is_right() for job in jobs)


@on(*BOTH)
def test_streams_and_threads_at_once(target):
    # PyTorch captures one graph at a time. The other threads go on launching meanwhile.
    capturing, start = threading.Lock(), threading.Barrier(4, timeout=60)

    def work(job, stream):
        with target.host.stream(stream):
            start.wait()
            for _ in range(1 if target.simulated else 20):
                job.feed()
                for _ in range(1 if target.simulated else 20):
                    job.launch()
                assert job.is_right()
                with capturing:
                    if target.simulated:
                        job.capture(stream=stream)
                    else:  # torch.cuda.graph would synchronise the device
                        job.graph = torch.cuda.CUDAGraph()
                        job.graph.capture_begin(capture_error_mode="thread_local")
                        job.launch()
                        job.graph.capture_end()
                assert job.replays_right(1 if target.simulated else 3)

    jobs, streams = [Job(target) for _ in range(4)], [target.host.Stream() for _ in range(4)]
    target.host.synchronize()
    with target.activate(NATIVE), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, jobs, streams))
        assert flagreg.workspace("split-k").nbytes()["eager"] == 4 * LAUNCH


@on(HARDWARE)
def test_branches_of_one_graph_and_whole_graphs_run_side_by_side(target):
    jobs, streams = [Job(target, 8) for _ in range(6)], [torch.cuda.Stream() for _ in range(6)]
    forked = torch.cuda.CUDAGraph()
    with target.activate(NATIVE):
        with torch.cuda.graph(forked):
            for job, stream in zip(jobs[:3], streams, strict=False):
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    job.launch()
            for stream in streams[:3]:
                torch.cuda.current_stream().wait_stream(stream)
        graphs = [forked, *(job.capture().graph for job in jobs[3:])]
    for _ in range(10):
        for job in jobs:
            job.feed()
        torch.cuda.synchronize()
        for graph, stream in list(zip(graphs, streams, strict=False)) * 20:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert all(job.is_right() for job in jobs)


@on(*BOTH)
def test_memory_is_flat_as_graphs_come_and_go(target):
    forget_what_was_kept()
    job, stream, held = Job(target), target.host.Stream(), []
    with target.activate(NATIVE):
        for cycle in range(30 if target.simulated else 2000):
            job.capture(stream=stream)
            if not target.simulated:
                job.graph.replay()
                torch.cuda.synchronize()  # a replay that is queued keeps its graph alive
            if cycle % 10 == 9:
                reserved = 0 if target.simulated else torch.cuda.memory_reserved()
                held.append((sum(h.nbytes for h in workspaces._held.values()), reserved))
        assert job.replays_right()
        # The graph before may not have been reported as destroyed yet.
        assert max(ours for ours, _ in held) < 4 * LAUNCH
        assert held[-1][1] <= held[0][1]
        del job
        assert captured_bytes(0) == 0


@on(SIMULATED)
def test_other_threads_go_on_while_a_full_workspace_waits(target):
    first, second, seen = Job(target, 1), Job(target, 1), []

    def sleep(seconds):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(flagreg.workspace("split-k").nbytes).result(20)["captured"])
        first.graph.reset()

    forget_what_was_kept()
    with target.activate(policy("per-graph", 3 * 2**19)), pytest.MonkeyPatch.context() as patch:
        first.capture()
        patch.setattr(workspaces, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: 0))
        assert second.capture().replays_right()
    assert len(seen) == 1
    assert seen[0] >= LAUNCH


@on(*BOTH)
@pytest.mark.parametrize("name", POLICIES)
def test_running_out_is_an_error_at_capture(target, name):
    forget_what_was_kept()
    jobs = [Job(target, 1) for _ in range(3)]
    with target.activate(policy(name, 5 * 2**19)):
        jobs[0].capture(), jobs[1].capture()
        with pytest.raises(flagreg.WorkspaceError, match=r"run out: .* 2,621,440 bytes"):
            jobs[2].capture()
        assert jobs[0].replays_right()
        assert jobs[1].replays_right()
        del jobs[0].graph
        if name == "per-graph":
            assert jobs[2].capture().replays_right()
    if name == "keep-alive":  # the limit holds for the process, whatever is activated again
        with target.activate(policy(name, 5 * 2**19)), pytest.raises(flagreg.WorkspaceError):
            jobs[2].capture()


@pytest.mark.long
@on(*BOTH)
@pytest.mark.parametrize("name", POLICIES)
def test_closing_frees_nothing_that_a_live_graph_uses(target, name):
    forget_what_was_kept()
    job = Job(target)
    with target.activate(policy(name)):
        job.capture()
        held = flagreg.workspace("split-k").nbytes()["captured"]
    gc.collect()
    with target.activate(policy(name)):
        assert flagreg.workspace("split-k").nbytes()["captured"] == held > 0
        bystander = flagreg.workspace("split-k").acquire()["partials"].fill_(5)
        assert job.replays_right(2)
        assert (bystander.cpu() == 5).all()
        del job
        assert captured_bytes(left := 0 if name == "per-graph" else held) == left


@on(SIMULATED)
def test_the_model_faults_on_memory_that_was_freed_too_soon(target):
    with target.activate(NATIVE):
        job = Job(target).capture()
        forget_what_was_kept()
        with pytest.raises(RuntimeError, match="memory that has been freed"):
            job.graph.replay()


@on(*BOTH)
def test_a_workspace_of_ones_own(target):
    overlay = """
        [workspace.maxima]
        scope = "launch"
        buffers.top = { dtype = "float32", size = 3, initial = -inf }
        buffers.seen = { dtype = "uint8", size = 5, initial = 255 }
        capture = { policy = "per-graph", max-bytes = 1024 }
        [workspace.scratch]
        buffers.any = { dtype = "bfloat16", size = 7 }
    """
    graph = target.host.CUDAGraph()
    with target.activate(NATIVE + overlay):
        maxima, scratch = flagreg.workspace("maxima"), flagreg.workspace("scratch")
        maxima.acquire()["top"].zero_()
        eager, shared = maxima.acquire(), scratch.acquire()["any"]
        with target.host.graph(graph):
            recorded, private = maxima.acquire(), scratch.acquire()["any"]
        graph.replay()
        for buffers in (eager, recorded):
            assert buffers["top"].cpu().tolist() == [float("-inf")] * 3
            assert buffers["seen"].cpu().tolist() == [255] * 5
        assert (private.shape, private.dtype) == ((7,), torch.bfloat16)
        assert private.data_ptr() != shared.data_ptr()
        assert maxima.nbytes() == {"eager": 0, "captured": 1024}
        with pytest.raises(flagreg.WorkspaceError, match="did you mean `maxima`"):
            flagreg.workspace("maxim")


@on(SIMULATED)
def test_a_device_that_cannot_follow_graphs_says_which_policy_it_can_serve(target):
    from flagreg.device.graphs import Graphs

    for name in POLICIES:
        with target.activate(policy(name)):
            workspace = flagreg.workspace("split-k")
            graphs = workspace._graphs
            workspace._graphs = Graphs(graphs.name, graphs.host, graphs.capturing)
            if name == "keep-alive":
                assert Job(target).capture().replays_right()
            else:
                with pytest.raises(flagreg.WorkspaceError, match='policy = "keep-alive"'):
                    Job(target).capture()


def test_there_is_no_workspace_without_a_manifest():
    with pytest.raises(flagreg.WorkspaceError, match="no manifest is active"):
        flagreg.workspace("split-k")


@on(*BOTH)
def test_threads_on_one_stream_keep_their_own_scratch_and_pass_it_on(target):
    def between_two_launches():
        flagreg.workspace("split-k").acquire()["partials"][:4].fill_(2)

    with target.activate(NATIVE):
        (scratch := flagreg.workspace("split-k").acquire()["partials"][:4]).fill_(1)
        for _ in range(3):
            (thread := threading.Thread(target=between_two_launches)).start()
            thread.join()
        assert scratch.tolist() == [1] * 4
        assert flagreg.workspace("split-k").nbytes()["eager"] == 2 * LAUNCH
