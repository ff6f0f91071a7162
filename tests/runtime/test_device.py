"""The device that flagreg makes from a runtime library: memory, copies, streams and generators."""

import copy
import ctypes
import gc
import io
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from toys import ACME, FULL, LEAST, on

ANY = FULL, LEAST, ACME
MB = 2**20


def view(draw, flat, may_negate):
    """A view of shape (3, 4), in some layout."""
    strides = draw.choice([(4, 1), (1, 3), (9, 2), (1, 7), (40, 1)])
    found = flat.as_strided((3, 4), strides, draw.choice([0, 1, 5]))
    return torch._neg_view(found) if may_negate and draw.random() < 0.2 else found


@on(*ANY)
def test_a_copy_in_any_direction_and_layout_changes_only_its_target(toy):
    places = ["cpu", *(f"{toy.name}:{index}" for index in range(toy.host.device_count()))][:3]
    dtypes = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]

    def copied(seed, here, there):
        draw = random.Random(seed)
        kinds = draw.choice(dtypes[:-1]), draw.choice(dtypes)
        source = torch.arange(100).to(kinds[0]).to(here)
        target = torch.full((100,), 1).to(kinds[draw.random() < 0.5]).to(there)
        values = view(draw, source, torch.bool not in kinds)
        view(draw, target, torch.bool not in kinds).copy_(
            values[0] if draw.random() < 0.2 else values, draw.random() < 0.5
        )
        return target.cpu()

    with toy.activate():
        for seed, pair in enumerate(list(itertools.product(places, places)) * 12):
            assert torch.equal(copied(seed, *pair), copied(seed, "cpu", "cpu")), (seed, pair)
        z = torch.tensor([1 + 2j], device=toy.name)
        assert (z.conj().cpu().item(), z.conj().item()) == (1 - 2j, 1 - 2j)


@on(*ANY)
def test_calls_that_a_real_device_refuses_are_refused(toy):
    x = torch.arange(6.0, device=toy.name)
    refused = {
        "same device": lambda: x + torch.ones(6),
        "single memory location": lambda: x[1:].copy_(x[:-1]),
        "must match": lambda: x.copy_(torch.ones(5)),
        "device type for generator": lambda: x.normal_(generator=torch.Generator()),
        "there is no": lambda: torch.empty(1, device=f"{toy.name}:99"),
    }
    for message, call in refused.items():
        with pytest.raises(RuntimeError, match=message):
            call()
    assert (x + torch.tensor(1.0))[torch.tensor([5])].tolist() == [6]


@on(*ANY)
def test_freed_memory_is_counted_reused_and_given_back(toy):
    host, draw, live = toy.host, random.Random(0), {}
    gc.collect()
    host.empty_cache()
    start, reserved = host.memory_allocated(), host.memory_reserved()
    host.reset_peak_memory_stats()
    for number in range(300):
        size = draw.choice([1, 700, 90_000, MB, 3 * MB]) + draw.randrange(600)
        live[number % 251] = torch.full((size,), number % 251, dtype=torch.uint8).to(toy.name)
        if len(live) > 12:
            value = draw.choice(list(live))
            assert live.pop(value).cpu().unique().tolist() == [value]
    wanted = sum(tensor.numel() for tensor in live.values())
    assert wanted <= host.memory_allocated() - start <= host.max_memory_allocated() - start
    assert host.memory_allocated() == torch.accelerator.memory_allocated()
    assert host.max_memory_reserved() - reserved <= 64 * MB
    live.clear()
    assert (host.memory_allocated(), host.memory_reserved() > reserved) == (start, True)
    host.empty_cache()
    assert host.memory_reserved() == reserved
    assert toy.runtime is None or toy.runtime.toy_used(0) == reserved


@on(FULL, LEAST)
def test_the_cache_is_emptied_before_memory_runs_out(toy):
    def block(megabytes):
        return torch.empty(megabytes * MB, dtype=torch.uint8, device="toy:1")

    block(100), block(100)
    kept = block(200), block(45), block(2)  # the last has no room for a segment to share
    with pytest.raises(torch.OutOfMemoryError, match="toy:1 is out of memory"):
        block(30)
    del kept
    assert block(240).numel() == 240 * MB
    toy.host.empty_cache()


@on(*ANY)
def test_a_storage_can_be_resized_to_nothing_and_back(toy):
    x = torch.arange(1000.0).to(toy.name)
    tail, storage, before = x[990:], x.untyped_storage(), toy.host.memory_allocated()
    assert x.resize_(5000)[:1000].tolist()[990:] == tail.tolist() == [*range(990, 1000)]
    storage.resize_(0)
    assert toy.host.memory_allocated() < before
    with pytest.raises(RuntimeError, match="storage"):
        x.cpu()
    storage.resize_(20_000)
    assert (x.copy_(torch.ones(5000)).sum().item(), tail.tolist()) == (5000, [1] * 10)
    assert torch.empty(0, device=toy.name).set_(storage, 0, (9000,))[:2].tolist() == [1, 1]
    assert x.set_().numel() == 0


@on(*ANY)
def test_tensors_are_saved_loaded_and_copied_with_their_views(toy):
    x, file = torch.arange(12.0).view(3, 4).to(toy.name), io.BytesIO()
    torch.save([x, x[:, 1]], file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    on_cpu = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    for (whole, column), device in ((loaded, x.device), (copy.deepcopy([x, x[:, 1]]), x.device)):
        whole.add_(1)
        assert (column.device, column.tolist()) == (device, [2, 6, 10])
    assert (on_cpu[1].is_cpu, on_cpu[1].tolist()) == (True, [1, 5, 9])
    assert f"device='{toy.name}:0'" in repr(getattr(on_cpu[0], toy.name)())


@on(*ANY)
def test_streams_and_events_order_copies(toy):
    host, side = toy.host, toy.host.Stream()
    source, result = torch.arange(9.0).pin_memory(), torch.zeros(9, pin_memory=True)
    assert (source.is_pinned(), source[3:].is_pinned(), torch.ones(1).is_pinned()) == (1, 1, 0)
    start, end = host.Event(enable_timing=True), torch.Event(toy.name, enable_timing=True)
    with host.stream(side):
        assert host.current_stream() == torch.accelerator.current_stream() == side
        start.record()
        x = source.to(toy.name, non_blocking=True)
        end.record()
    assert host.current_stream() == host.default_stream() != side
    assert toy.build != FULL or not (end.query() or side.query())
    host.current_stream().wait_stream(side)
    result.copy_(x, non_blocking=True)
    host.current_stream().synchronize()
    assert (result.tolist(), end.query(), side.query()) == (source.tolist(), True, True)
    assert (
        torch.Event.elapsed_time(end, end)
        == 0
        < start.elapsed_time(side.record_event(host.Event(True)))
    )


@on(FULL)
def test_memory_that_a_stream_still_uses_is_not_handed_out(toy):
    side, result = toy.host.Stream(), torch.zeros(300, pin_memory=True)
    x = torch.ones(300).to("toy")
    with side:
        result.copy_(x, non_blocking=True)
        y = torch.full((300,), 2.0).pin_memory().to("toy", non_blocking=True)
    x.record_stream(side)
    del x
    others = [torch.full((300,), 9.0).pin_memory().to("toy") for _ in range(9)]
    torch.accelerator.synchronize()
    assert [t.unique().tolist() for t in (result, y.cpu(), others[0].cpu())] == [[1], [2], [9]]


@on(FULL, LEAST)
def test_each_thread_has_its_own_current_device(toy):
    def work(index):
        torch.accelerator.set_device_index(index % 2)
        x = torch.full((50,), index, device="toy")
        return x.device.index, (x + x.to(f"toy:{1 - index % 2}").to(x.device)).sum().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(20))) == [(n % 2, 100 * n) for n in range(20)]
    with toy.host.device(1):
        assert torch.ones(1, device="toy").device.index == 1
    assert (toy.host.current_device(), torch.accelerator.device_count()) == (0, 2)


@on(*ANY)
def test_draws_follow_the_devices_generators_and_leave_the_cpus_alone(toy):
    def draws(**how):
        x = torch.ones(64, device=toy.name)
        found = [
            torch.randn(64, device=toy.name, **how),
            torch.randperm(64, device=toy.name, **how),
        ]
        return torch.stack([*found, *([] if how else [torch.dropout(x, 0.5, True)])]).cpu()

    with toy.activate():
        torch.manual_seed(1)
        on_cpu, state, first = torch.get_rng_state(), toy.host.get_rng_state(), draws()
        assert not (first == draws()).all(1).any()
        assert torch.equal(on_cpu, torch.get_rng_state())
        toy.host.set_rng_state(state)
        assert torch.equal(first, draws())
        own = torch.Generator(toy.name).manual_seed(5)
        first, offset = draws(generator=own), own.get_offset()
        assert (offset > 0, own.initial_seed()) == (True, 5)
        assert torch.equal(first, draws(generator=own.manual_seed(5)))


@on(FULL, LEAST)
def test_a_failed_call_is_named(toy):
    ctypes.c_int.in_dll(toy.runtime, "toy_next_error").value = 77
    named = "toyMemcpyAsync failed with error 77: on fire" if toy.build == FULL else "toyMemcpy fai"
    with pytest.raises(RuntimeError, match=named):
        torch.ones(2).to("toy")
    assert torch.ones(2).to("toy").tolist() == [1, 1]
    if toy.build == LEAST:
        with pytest.raises(NotImplementedError, match="no toyMemGetInfo"):
            toy.host.mem_get_info()
    else:
        assert toy.host.get_device_properties(0).total_memory == 256 * MB
