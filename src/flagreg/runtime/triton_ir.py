"""The adapter for Triton's compiler: reads a kernel's IR, with no device and no toolchain."""

import re
from typing import Any

from triton._C.libtriton import ir, passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from flagreg.manifest.models import Limit

_TARGET = GPUTarget("cuda", 80, 32)  # any target will do: nothing is lowered past Triton's own IR
_verdicts: dict[tuple[Any, str], frozenset[Limit]] = {}


def uses(function: Any, arguments: dict[str, Any]) -> frozenset[Limit]:
    """What a launch asks of the compiler, among the things that some compilers cannot do."""
    backend = make_backend(_TARGET)
    bind = create_function_from_signature(function.signature, function.params, backend)
    bound, specialisation, options = bind(**arguments)
    key = (function, str(specialisation))
    if key not in _verdicts:
        settings = {"sanitize_overflow": False}
        options, *source = function._pack_args(backend, settings, bound, specialisation, options)
        text = _text(ASTSource(function, *source), backend, options)
        found: dict[Limit, object] = {
            "int64-widening": _widens(text),
            "float-modulo": re.search(r'arith\.remf|symbol = "\w*fmodf?"', text),
        }
        _verdicts[key] = frozenset(limit for limit, present in found.items() if present)
    return _verdicts[key]


def _text(source: Any, backend: Any, options: Any) -> str:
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


def _widens(text: str) -> bool:
    """Whether an integer is extended to 64 bits, other than for a block pointer."""
    text = re.sub(r".*make_tensor_ptr.*", "", text)
    widened = re.findall(r"(%[\w.]+) = arith\.ext[su]i .* to (?:tensor<[\dx]*)?i64", text)
    # A value that appears once is defined, and used by block pointers alone.
    return any(len(re.findall(rf"{re.escape(value)}\b", text)) > 1 for value in widened)
