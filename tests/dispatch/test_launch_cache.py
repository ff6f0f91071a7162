"""FlagGems' launch path: its tables, what they are keyed by, and the warnings on the way."""

import gc
import runpy
import sys
import types
import warnings

import pytest
import torch
import triton
import triton.language as tl
from support import python
from targets import SIMULATED, on

from flagreg.compat import cuda_launch, specialisation, triton_ir, tuners
from flagreg.providers.flag_gems import launching

LARGE = 2**29 + 2**20  # float32 elements, of which only the touched pages take memory


@triton.jit
def first(source, target, step):
    tl.store(target, tl.load(source + step))


@triton.jit
def through_a_block_pointer(x):
    block = tl.make_block_ptr(x, (4,), (1,), (0,), (4,), (0,))
    tl.store(block, tl.load(block) + 1)


@triton.jit
def fill(x, size, BLOCK: tl.constexpr):
    tl.store(x, size)


def entries(kernel):
    return sum(map(len, kernel.kernel_cache))


@on(SIMULATED)
def test_a_large_table_does_not_get_the_binary_of_a_small_one(target):
    from flag_gems.utils import libentry

    from flagreg.sim.faults import DeviceFault

    small, large = (torch.empty(size, device=target.device) for size in (8, LARGE))
    small[4:5], large[4:5] = target.put(torch.tensor([1.0]), torch.tensor([2.0]))
    (result,) = target.put(torch.zeros(1))
    stock, guarded = libentry()(first), libentry()(first)
    stock[(1,)](small, result, 4)
    with pytest.raises(DeviceFault, match="less than 2 GiB"):
        stock[(1,)](large, result, 4)
    with target.activate(exclusions=False):
        for table, value in [(small, 1), (large, 2)] * 2:
            guarded[(1,)](table, result, 4)
            assert result.item() == value
        assert entries(guarded) == 2
        large[-8:] = (row := torch.arange(8.0)).to(target.device)
        for table in (large[-8:].clone(), large):
            (last,) = target.put(torch.tensor([len(table) // 8 - 1]))
            assert torch.equal(torch.embedding(table.view(-1, 8), last).cpu()[0], row)


@pytest.mark.parametrize(
    "methods",
    [
        {"get_tensor_specialization": lambda self, arg, **options: (len(arg), options["align"])},
        {"get_arg_specialization": lambda self, arg, ty, **options: (len(arg), options["align"])},
        {"compute_spec_key": lambda self, arg, align: (len(arg), align)},
    ],
)
def test_any_backend_is_asked_in_the_way_of_its_triton(simulator, monkeypatch, methods):
    common = {"__init__": lambda self, target: None, "supports_target": lambda target: True}
    backend = types.SimpleNamespace(compiler=type("Backend", (), common | methods))
    monkeypatch.setattr(triton.backends, "backends", {"acme": backend})
    assert specialisation.of_pointers()(torch.ones(3)) == (3, True)


@on(SIMULATED)
def test_descriptors_of_two_dtypes_do_not_share_a_binary(target):
    from flag_gems.utils import libentry
    from triton.tools.tensor_descriptor import TensorDescriptor

    @libentry()
    @triton.jit
    def takes(descriptor):
        pass

    with target.activate():
        for x in target.put(torch.ones(16, 16), torch.ones(16, 16).half(), torch.ones(16, 16)):
            takes[(1,)](TensorDescriptor.from_tensor(x, [16, 16]))
    assert entries(takes) == 2


@pytest.mark.filterwarnings("ignore:warmup, rep")
def test_no_table_grows_with_the_shapes(activate, monkeypatch):
    from flag_gems.utils import libentry, libtuner
    from flag_gems.utils.libentry import libcache

    monkeypatch.setattr(launching, "_CAPACITY", 4)
    monkeypatch.setattr(tuners, "_MOST_RESULTS", 4)
    activate(exclusions=False)
    configs = [triton.Config({"BLOCK": size}) for size in (1, 2)]
    kernels = [libentry()(tune(configs, ["size"])(fill)) for tune in (triton.autotune, libtuner)]
    x = torch.zeros(1, dtype=torch.int32).to("flagos")
    for size in range(2, 14):
        for kernel in kernels:
            kernel[(1,)](x, size)
            assert x.item() == size
    gc.collect(0)
    assert all(0 < size <= 5 for size in (*map(entries, kernels), len(kernels[0].fn.cache)))
    assert not libcache.benchmark_cache_pool


@on(SIMULATED)
def test_only_the_deprecations_in_flaggems_kernels_are_silenced(target):
    from flag_gems.utils import libentry

    (x,) = target.put(torch.ones(4, 4))
    activation = target.activate(defects=["compile"], exclusions=False)
    with activation, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runpy.run_path(sys.modules["flag_gems.ops.mm"].__file__)  # it makes tuners
        with target.launches() as launched:
            x.abs()
        assert (len(launched), [str(each.message) for each in caught]) == (1, [])
        for kernel in (through_a_block_pointer, libentry()(through_a_block_pointer)):
            caught.clear()
            kernel[(1,)](x)
            assert "make_block_ptr is deprecated" in str(caught[0].message)
    assert tl.core.warn is warnings.warn


def test_a_deprecation_is_silenced_before_triton_has_compiled_anything():
    source = """
        from flagreg.compat import changes, deprecations
        deprecations.silence(changes.Changes(), lambda file: True)
        from triton.compiler.code_generator import warnings
        for message in ("`and` is deprecated", "something else"):
            warnings.warn_explicit(message, UserWarning, "kernel.py", 1)
    """
    assert python(source).stderr == "kernel.py:1: UserWarning: something else\n"


def test_the_simulator_names_a_triton_without_block_pointers(activate, monkeypatch):
    from flag_gems.utils.codegen_config_utils import get_codegen_config

    assert triton_ir.has_block_pointers()
    monkeypatch.setattr(triton_ir, "has_block_pointers", lambda: False)
    monkeypatch.setattr(get_codegen_config(), "prefer_block_pointer", True)
    with pytest.warns(Warning, match=r"install triton<3\.8"):
        activate()


@pytest.mark.parametrize("parameters", ["arg, metadata", "arg, metadata, _"])
def test_a_descriptor_is_encoded_by_either_of_tritons_signatures(monkeypatch, parameters):
    from triton.backends.nvidia import driver

    monkeypatch.setattr(driver, "make_tensordesc_arg", eval(f"lambda {parameters}: [arg]"))
    encoded = type("Map", (), {"__slots__": [f"word_{n}" for n in range(30)]})()
    assert cuda_launch._encoded(encoded, {}) == bytes(128)
