"""The adapter for Triton's compiler: compiles a kernel or reads its IR, with no device."""

import importlib
import inspect
import re
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import triton
from triton._C.libtriton import ir, passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

_TARGET = GPUTarget("cuda", 80, 32)  # any target will do: nothing is lowered past Triton's own IR
_verdicts: dict[Hashable, frozenset[str]] = {}
_compiled: dict[Hashable, Any] = {}


@cache
def _binder(function: Any, target: Any) -> Any:
    return create_function_from_signature(function.signature, function.params, make_backend(target))


def _bind(
    function: Any, target: Any, arguments: dict[str, Any], settings: dict[str, Any]
) -> tuple[Hashable, Callable[[], tuple[Any, Any]]]:
    """Returns a launch's specialisation key, and a function that gives its source and options."""
    bound, specialisation, rest = _binder(function, target)(**arguments)

    def specialise() -> tuple[Any, Any]:
        # Here, so that `verify` can import this module beside a Triton that has no Gluon.
        from triton.experimental.gluon._runtime import GluonASTSource

        backend = make_backend(target)
        options, *source = function._pack_args(backend, settings, bound, specialisation, rest)
        return (GluonASTSource if function.is_gluon() else ASTSource)(function, *source), options

    return (function, target, str(specialisation), str(settings)), specialise


def has_block_pointers() -> bool:
    """Whether a block pointer is a type of the IR. Triton 3.8 emulates them, and 3.9 has none."""
    return hasattr(ir.builder, "create_make_block_ptr")


def target_of(arch: str) -> Any:
    if arch.startswith("gfx"):
        return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    return GPUTarget("cuda", int(arch[2:].removesuffix("a")), 32)


def compile_for(
    arch: str, function: Any, arguments: dict[str, Any], options: dict[str, Any]
) -> Any:
    """The kernel that a launch would run on a GPU such as `gfx950` or `sm90`."""
    target = target_of(arch)
    key, specialise = _bind(function, target, arguments, options)
    if key not in _compiled:
        source, parsed = specialise()
        _compiled[key] = triton.compile(source, target=target, options=vars(parsed))
    return _compiled[key]


def uses(function: Any, arguments: dict[str, Any]) -> frozenset[str]:
    """Finds which of the features that some compilers lack a launch needs.

    Each is a value of `compiler-cannot`, or a function such as `libdevice.log1p`.
    """
    key, specialise = _bind(function, _TARGET, arguments, {"sanitize_overflow": False})
    if key not in _verdicts:
        text = _text(*specialise(), make_backend(_TARGET))
        given = (arguments[p.name] for p in function.params if not p.is_constexpr)
        symbols = re.findall(r'symbol = "(\w+)"', text)
        found: dict[str, object] = {
            "tuple-arguments": any(isinstance(value, tuple) for value in given),
            "64-bit-arguments": _takes_64_bits(text),
            **{f"libdevice.{_libdevice_names().get(each, each)}": True for each in symbols},
            "int64-widening": _widens(text),
            "float-modulo": re.search(r'arith\.remf|symbol = "\w*fmodf?"', text),
        }
        _verdicts[key] = frozenset(limit for limit, present in found.items() if present)
    return _verdicts[key]


def _text(source: Any, options: Any, backend: Any) -> str:
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    codegen = backend.get_codegen_implementation(options)
    module = source.make_ir(_TARGET, options, codegen, backend.get_module_map(), context)
    manager = ir.pass_manager(context)
    passes.common.add_inliner(manager)
    passes.common.add_canonicalizer(manager)
    passes.ttir.add_combine(manager)
    passes.common.add_cse(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "flagreg")
    return str(module.str_nodebug())


@cache
def _libdevice_names() -> dict[str, str]:
    """Triton's name for each of CUDA's and HIP's symbols, such as `erf` for `__nv_erff`."""
    names: dict[str, str] = {}
    for backend in ("cuda", "hip"):
        module = importlib.import_module(f"triton.language.extra.{backend}.libdevice")
        for definition in inspect.getsource(module).split("\ndef ")[1:]:
            for symbol in re.findall(r'"(__\w+)"', definition):
                names.setdefault(symbol, definition.partition("(")[0])
    return names


def _takes_64_bits(text: str) -> bool:
    """Whether a kernel has a 64-bit scalar parameter, or one that points at 64-bit elements."""
    return bool(re.search(r"tt\.func public .*%[\w.]+: (!tt\.ptr<)?[if]64\b", text))


def _widens(text: str) -> bool:
    """Whether an integer is extended to 64 bits, other than for a block pointer."""
    text = re.sub(r".*make_tensor_ptr.*", "", text)
    widened = re.findall(r"(%[\w.]+) = arith\.ext[su]i .* to (?:tensor<[\dx]*)?i64", text)
    # A value that appears once is defined, and used by block pointers alone.
    return any(len(re.findall(rf"{re.escape(value)}\b", text)) > 1 for value in widened)
