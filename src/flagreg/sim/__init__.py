"""The simulator: a PyTorch device in host memory, whose Triton kernels are interpreted."""

from flagreg.sim.simulator import COMPILE, DEFECTS, MODELS, Simulator, accelerator_for, can_compile

__all__ = ["COMPILE", "DEFECTS", "MODELS", "Simulator", "accelerator_for", "can_compile"]
