"""Runs gfx950 assembly on the host, with NumPy for a wave's 64 lanes.

It knows the instructions that Triton emits for kernels like ours, and refuses a program with any
other. It models no timing, and runs one workgroup at a time.
"""

from flagreg.sim.wave64.launch import SCHEDULES, Schedule, launch

__all__ = ["SCHEDULES", "Schedule", "launch"]
