"""The simulator: a PyTorch device in host memory, whose Triton kernels are interpreted."""

from flagreg.sim.stack import DEFECTS, Simulator

__all__ = ["DEFECTS", "Simulator"]
