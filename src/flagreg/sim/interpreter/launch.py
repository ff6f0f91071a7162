"""Launches kernels: checks their devices, converts their arguments, and runs each program."""

import math
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.language.semantic import TritonSemantic
from triton.runtime.jit import JITFunction, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from flagreg.compat import torch_runtime
from flagreg.compat.ops import Kwargs
from flagreg.compat.torch_runtime import tree_leaves
from flagreg.compat.triton_launch import tensor_behind
from flagreg.dispatch.operands import span
from flagreg.manifest.models import Device
from flagreg.sim import graphs
from flagreg.sim.faults import DeviceFault
from flagreg.sim.host import Host
from flagreg.sim.interpreter import (
    block_types,
    budget,
    compiling,
    defects,
    dialects,
    gluon,
    language,
)
from flagreg.sim.interpreter.builder import handle_of

# The block volume at which a program's arithmetic takes as long as interpreting its statements.
_BREAK_EVEN = 2**14
_STEPS_FOR_A_TRIAL = 4000
_BUFFER_BYTES = 2**31
_BEFORE_ARGUMENTS = 5  # a launcher takes the function, two kinds of metadata and two hooks


class _Compiled(CompiledKernel):  # type: ignore[misc]
    """Stands for a compiled kernel, which FlagGems and `fast-launch` keep and launch again."""

    module = src = metadata = packed_metadata = None

    def __init__(
        self, interpreter: "Interpreter", function: Any, arguments: Kwargs, options: Kwargs
    ) -> None:
        self.function, self.name = function, function.__name__
        self._interpreter, self._options = interpreter, options
        self._constants = {p.name: arguments[p.name] for p in function.params if p.is_constexpr}
        self._bools = [name for name, value in arguments.items() if type(value) is bool]
        # AMD's compiler addresses a small storage with 32-bit offsets.
        found = {name: tensor_behind(value) for name, value in arguments.items()}
        self._narrow = [
            name
            for name, tensor in (found.items() if str(interpreter.arch).startswith("gfx") else ())
            if tensor is not None and tensor.untyped_storage().nbytes() < _BUFFER_BYTES
        ]

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any) -> None:
            driver = triton.runtime.driver.active
            stream = driver.get_current_stream(driver.get_current_device())
            self.launch_metadata(grid, stream, *args)
            self._launch(grid, stream, args)

        return launch

    def run(self, x: int, y: int, z: int, stream: Any, *rest: Any) -> None:
        self._launch((x, y, z), stream, rest[_BEFORE_ARGUMENTS:])

    def _launch(self, grid: Any, stream: Any, args: tuple[Any, ...]) -> None:
        if stream != graphs.current_stream().number:  # it would race with the host's work
            raise DeviceFault("the simulator launches on the current stream alone")
        names = self.function.arg_names
        if len(args) < len(names):  # some FlagGems releases leave the constants out
            names = [name for name in names if name not in self._constants]
        arguments = self._constants | dict(zip(names, args, strict=True))
        # A parameter that was compiled for a bool keeps one bit of an integer, as on an H100.
        arguments |= {n: bool(arguments[n] & 1) for n in self._bools if type(arguments[n]) is int}
        for name in self._narrow:
            if isinstance(tensor := arguments[name], torch.Tensor) and (
                span(tensor.shape, tensor.stride()) * tensor.element_size() >= _BUFFER_BYTES
            ):
                raise DeviceFault(f"{self.name} was compiled for a `{name}` of less than 2 GiB")
        self._interpreter.launch(self.function, grid, arguments, self._options)


class Interpreter:
    def __init__(self, host: Host, arch: str | None, *, has_dialect: bool) -> None:
        self.host, self.arch = host, arch
        self._dialect = dialects.naming_extensions if has_dialect else nullcontext
        self.defects: frozenset[str] = frozenset()
        self.device: Device | None = None
        """As the active manifest describes it."""
        self._tuning = threading.local()

    def install(self) -> None:
        """Makes every Triton launch in this process run in the interpreter."""

        def run(function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> _Compiled:
            known = {name: value for name, value in kwargs.items() if name in function.arg_names}
            options = {name: value for name, value in kwargs.items() if name not in known}
            bound = function.signature.bind(*args, **known)
            bound.apply_defaults()
            arguments = dict(bound.arguments)
            compiled = _Compiled(self, function, arguments, options)
            if not warmup:
                for hook in function.pre_run_hooks:
                    hook(*args, **kwargs)
                compiled[grid(arguments) if callable(grid) else grid](*arguments.values())
            return compiled

        language.install()
        block_types.install()
        JITFunction.run = run
        triton.runtime.Autotuner.do_bench = staticmethod(self.benchmark)

    def benchmark(self, launch: Callable[[], None], quantiles: Any = None, **times: Any) -> Any:
        """Goes through Triton's benchmark with empty launches, and returns a modelled cost.

        The autotuner then meets the driver's events and flushes, and picks what interprets fastest.
        """
        costs = self._tuning.costs = []
        try:
            triton.testing.do_bench(launch, warmup=0, rep=0)
        finally:
            self._tuning.costs = None
        return [costs[0]] * len(quantiles) if quantiles else costs[0]

    def trial(self, launch: Callable[[], None]) -> None:
        """Makes a tuner's one trial launch, or gives up if its configuration is slow here."""
        self.benchmark(launch)
        with budget.at_most(min(budget.left(), _STEPS_FOR_A_TRIAL)):
            launch()

    def launch(
        self, function: Any, grid: Any, arguments: dict[str, Any], options: dict[str, Any]
    ) -> None:
        self._check_devices(function, _tensors(arguments))
        grid = (*map(int, grid), 1, 1)[:3]
        if (costs := getattr(self._tuning, "costs", None)) is not None:
            self._check_grid(function, grid)
            constants = [arguments[p.name] for p in function.params if p.is_constexpr]
            blocks = [value for value in constants if type(value) is int and value > 0]
            costs.append(math.prod(grid) * (1 + math.prod(blocks) / _BREAK_EVEN))
            return
        run = self._prepare(function, options, arguments)
        if hook := triton.knobs.runtime.launch_enter_hook:
            metadata = {"name": function.__name__, "function": function, "arguments": arguments}
            hook(SimpleNamespace(get=lambda: metadata | {"stream": 0}))
        self._check_grid(function, grid)
        if graph := graphs.recording():
            graph.record(lambda **given: self._prepare(function, options, given)(grid), **arguments)
        else:
            run(grid)

    def _prepare(self, function: Any, options: Kwargs, arguments: Kwargs) -> Callable[[Any], None]:
        """Does what a compiler would. The result takes a grid, and runs it."""
        storages = [tensor.untyped_storage() for tensor in _tensors(arguments)]
        spans = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        if function.is_gluon():  # Triton's interpreter does not run Gluon
            execute = gluon.prepare(self.arch, function, arguments, options, spans)
        else:
            if "compile" in self.defects:
                compiling.check(str(self.arch), function, arguments, options)
            defects.check(self.defects, self.device, function, arguments)
            builder = defects.builder(self.defects, spans)
            builder.is_amd = str(self.arch).startswith("gfx")
            execute = partial(self._interpret, function, builder, arguments)

        def run(grid: Any) -> None:
            with torch_runtime.outside_modes():  # a real kernel's arithmetic is no aten op
                execute(grid)

        return run

    def _interpret(self, function: Any, builder: Any, arguments: dict[str, Any], grid: Any) -> None:
        constant = {p.name for p in function.params if p.is_constexpr}
        language.running.semantic = semantic = TritonSemantic(builder)
        try:
            builder.set_grid_dim(*grid)
            arguments = {
                name: value if name in constant else _argument(value, semantic)
                for name, value in arguments.items()
            }
            builder.bind(arguments)

            def run(program: budget.Program) -> None:
                builder.set_grid_idx(*program)
                language.run(function, **arguments)

            with np.errstate(all="ignore"), self._dialect():
                budget.run_grid(grid, run)
        finally:
            language.running.semantic = None

    def _check_grid(self, function: Any, grid: tuple[int, ...]) -> None:
        if self.device and self.device.refuses(grid):
            raise RuntimeError(
                f"Triton Error [simulator]: invalid argument: the grid of {function.__name__} is "
                f"{grid}, and the device's limits are {self.device.grid_limits}"
            )

    def _check_devices(self, function: Any, tensors: list[torch.Tensor]) -> None:
        """Refuses an operand on another device, on which host memory would not fault."""
        driver = triton.runtime.driver.active
        current = torch.device(self.host.name, driver.get_current_device())
        for tensor in tensors:
            if tensor.dtype in self.host.packed_dtypes():
                raise DeviceFault(
                    f"the simulator refuses to launch {function.__name__} on {tensor.dtype}, "
                    "which this host packs into half its size"
                )
            if tensor.device.type != current.type:
                raise ValueError(f"a pointer argument is on {tensor.device}, out of Triton's reach")
            if tensor.device != current:
                raise DeviceFault(
                    f"the simulator refuses to launch {function.__name__} on {current}, "
                    f"with an operand on {tensor.device}"
                )


def _tensors(arguments: dict[str, Any]) -> list[torch.Tensor]:
    found = map(tensor_behind, tree_leaves(arguments))
    return [tensor for tensor in found if tensor is not None]


def _argument(value: Any, semantic: Any) -> Any:
    """A launch argument as the kernel sees it."""
    if isinstance(value, tuple):
        return tuple(_argument(item, semantic) for item in value)
    if isinstance(value, TensorDescriptor):
        strides = [*_argument(tuple(value.strides[:-1]), semantic), tl.constexpr(1)]
        base, shape = _argument((value.base, tuple(value.shape)), semantic)
        block = [tl.constexpr(size) for size in value.block_shape]
        return semantic.make_tensor_descriptor(base, list(shape), strides, block, value.padding)
    if hasattr(value, "data_ptr"):
        number = value.data_ptr()
    elif isinstance(value, int | float):
        number = value
    elif value is None or isinstance(value, str | tl.constexpr | tl.dtype | JITFunction):
        return value
    else:
        raise TypeError(f"Triton cannot pass a {type(value).__name__} to a kernel")
    dtype = tl.str_to_ty(mangle_type(value), None)
    return tl.tensor(handle_of(np.array([number]), dtype), dtype)
