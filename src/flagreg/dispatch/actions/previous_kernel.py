"""Gives a call to the kernel that the op had before activation."""

from flagreg.compat.ops import Step
from flagreg.dispatch.actions import Action
from flagreg.dispatch.observer import Target


class PreviousKernel(Action):
    def build(self, target: Target) -> Step:
        return target.previous
