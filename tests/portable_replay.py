"""Gives the launches that `portable_calls.py` recorded to whichever Triton is installed.

    python tests/portable_replay.py LAUNCHES sm90|gfx950|Ascend910B4|interpreter [options]

It needs no device, and to compile it needs neither torch nor flagreg. So it runs beside a vendor's
Triton. Each launch has a process of its own, since a compiler may abort.
"""

import argparse
import importlib
import linecache
import os
import pickle
import re
import signal
import sys
import types
from pathlib import Path

ROOT = Path(__file__).parents[1]
MOST_SECONDS = 300
NOT_INTERPRETED = "^large|^gcu300"
"""The launches that were never run, and those that call libdevice, which the interpreter lacks."""
NO_TOOLKIT = "path of the BiSheng compiler.*Failed to compile BiShengLIR to binary"
"""How triton-ascend ends when all is lowered to LLVM IR. Only CANN makes machine code of that."""


def kernel_of(description):
    """Imports a kernel from its file, or makes a generated one again from its source."""
    import triton
    import triton.language as tl

    if "module" in description:
        return getattr(importlib.import_module(description["module"]), description["name"])
    source, file = description["source"], f"<{description['name']}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = {name: kernel_of(callee) for name, callee in description["callees"].items()}
    scope |= {"triton": triton, "tl": tl, "__name__": "portable"}
    scope["pairs"] = importlib.import_module("portable.templates.pairs_kernel")
    exec(compile(source, file, "exec"), scope)
    return scope[description["name"]]


def arguments_of(launch, pointer):
    import triton.language as tl

    makers = {"pointer": pointer, "dtype": tl.dtype, "kernel": kernel_of, "plain": lambda x: x}
    return [makers[kind](*details) for kind, *details in launch["arguments"]]


def compile_for(arch, launch):
    """Goes through Triton's own launch path, with a driver that only names the target."""
    import triton
    from triton.backends.compiler import GPUTarget

    if arch.startswith("Ascend"):
        target = GPUTarget("npu", arch, 0)
    elif arch.startswith("gfx"):
        target = GPUTarget("hip", arch, 64)
    else:
        target = GPUTarget("cuda", int(arch.removeprefix("sm")), 32)
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )

    arguments, options = arguments_of(launch, Pointer), launch["options"]
    if not hasattr(triton.language, "add"):  # as the templates' own `launch` decides
        options.pop("sanitize_overflow", None)
    kernel_of(launch["kernel"]).run(*arguments, grid=(1,), warmup=True, **options)


class Pointer:
    """As much of a tensor as Triton's compiler looks at."""

    def __init__(self, storage, offset, dtype):
        self.data_ptr, self.dtype = lambda: offset, dtype


def complete_interpreter():
    """Mends Triton 3.1's interpreter: its bools, float arguments, loop indices and int32 sums."""
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    def scalar(value, dtype):
        data = np.array([value], interpreter._get_np_dtype(dtype))
        return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)

    def patch_language(function):
        if not function.__module__.startswith("triton."):  # it looks for the language there
            function.__globals__["tl"] = tl
        patch(function)
        function.__globals__["range"] = lambda *ends: (scalar(n, tl.int32) for n in range(*ends))

    def store_narrowly(self, pointers, value, *rest):
        value.data = value.data.astype(interpreter._get_np_dtype(value.dtype))
        return store(self, pointers, value, *rest)

    builder = interpreter.InterpreterBuilder
    store, builder.create_masked_store = builder.create_masked_store, store_narrowly
    convert, patch = interpreter._implicit_cvt, interpreter._patch_lang
    builder.get_int1_ty = lambda self: tl.int1
    builder.get_all_ones_value = lambda self, dtype: scalar(np.int8(-1), dtype).handle
    interpreter._implicit_cvt = lambda x: scalar(x, tl.float32) if type(x) is float else convert(x)
    interpreter._patch_lang = patch_language


def interpret(launch):
    """Runs a launch in Triton's interpreter, and compares all it can reach with the simulator's."""
    import torch

    def tensor(data):
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    storages, dtypes = [tensor(data) for data in launch["before"]], {}

    def pointer(storage, offset, dtype):
        dtypes[storage] = getattr(torch, dtype.removeprefix("torch."))
        return storages[storage][offset:].view(dtypes[storage])

    kernel_of(launch["kernel"])[launch["grid"]](*arguments_of(launch, pointer))
    for storage, dtype in dtypes.items():
        found, right = storages[storage].view(dtype), tensor(launch["after"][storage]).view(dtype)
        torch.testing.assert_close(found, right, equal_nan=True)


def passes(target, launch):
    sys.stdout.flush()
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    signal.alarm(MOST_SECONDS)
    try:
        interpret(launch) if target == "interpreter" else compile_for(target, launch)
    except Exception as error:
        if re.search(NO_TOOLKIT, str(error), re.DOTALL):
            os._exit(0)
        while error:  # Triton gives a line of source for each level of calls
            print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
            error = error.__cause__
        os._exit(1)
    os._exit(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("launches", type=Path)
    parser.add_argument("target")
    parser.add_argument("--only", default="", help="a pattern for the launches' labels")
    parser.add_argument("--skip", default="^$", help="a pattern for those to leave out")
    options = parser.parse_args()
    if options.target == "interpreter":
        os.environ["TRITON_INTERPRET"] = "1"
        importlib.import_module("torch")
        complete_interpreter()
        options.skip += f"|{NOT_INTERPRETED}"
    import triton

    # The packages' own modules import torch. The kernels' files need Triton alone.
    for file in (*ROOT.glob("vendor/**/__init__.py"), *ROOT.glob("src/**/__init__.py")):
        package = types.ModuleType(".".join(file.parent.relative_to(ROOT).parts[1:]))
        package.__path__ = [str(file.parent)]
        sys.modules[package.__name__] = package
    launches = pickle.loads(options.launches.read_bytes())
    launches = [each for each in launches if re.search(options.only, each["label"])]
    launches = [each for each in launches if not re.search(options.skip, each["label"])]
    failed = 0
    for launch in launches:
        if not passes(options.target, launch):
            failed += 1
            print(f"FAILED {launch['label']}")
    count = f"{len(launches) - failed} of {len(launches)} launches"
    print(f"Triton {triton.__version__}, {options.target}: {count} passed")
    sys.exit(failed > 0 or not launches)


if __name__ == "__main__":
    main()
