"""The simulator: a PyTorch device in host memory, whose Triton kernels are interpreted."""

from flagreg.sim.simulator import DEFECTS, Simulator, accelerator_for

__all__ = ["DEFECTS", "Simulator", "accelerator_for"]
