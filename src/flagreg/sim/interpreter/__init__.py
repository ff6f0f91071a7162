"""Runs Triton kernels on the host. This package is the simulator's adapter for Triton.

It uses the builder of Triton's own interpreter, and not `TRITON_INTERPRET`: kernels stay real
`JITFunction`s, which FlagGems inspects and which can still be compiled in the same process.
"""

from flagreg.sim.interpreter.launch import Interpreter

__all__ = ["Interpreter"]
