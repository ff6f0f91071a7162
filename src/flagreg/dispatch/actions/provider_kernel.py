"""Gives a call to the provider's kernel."""

from flagreg.compat.ops import Step
from flagreg.dispatch.actions import Action
from flagreg.dispatch.observer import Target


class ProviderKernel(Action):
    calls_previous = False

    def build(self, target: Target) -> Step:
        function = self.context.kernels[target.op.key].function
        return lambda keyset, args, kwargs: function(*args, **kwargs)
