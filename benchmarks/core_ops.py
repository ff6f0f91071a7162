"""Which Core ATen ops stay on the device in float32, on the simulator with every defect model.

    python benchmarks/core_ops.py gcu300

Each op that computes gets the ordinary call from which `verify` starts, in int32 if it takes no
floats. This shows where a call runs. `verify` shows whether it is right.
"""

import sys
import warnings

import torch
from torch import Tensor

import flagreg
from flagreg.compat import ops
from flagreg.compat.torch_runtime import tree_map
from flagreg.dispatch.accounting import computes
from flagreg.sim.simulator import DEFECTS
from flagreg.testing.samples import bases, generator, recorded
from flagreg.text import one_line


def fault(key: str, activation: flagreg.Activation) -> str | None:
    """Why an op does not count as running on the device."""
    found = bases.collect(key, 0, recorded.calls([recorded.BUNDLED], key, 0))
    samples = generator.SampleGenerator(key, found, 0, generator.SIMULATOR)
    if not (dtype := next((d for d in ("float32", "int32") if d in samples.dtypes), None)):
        return "it has no sample"

    def on_host() -> int:
        return sum(c["count"] for c in activation.usage()["calls"] if c["where"] == "host")

    call, before = samples.build(generator.SampleSpec(dtype)), on_host()
    if not call.operands and any(argument.name == "dtype" for argument in call.op.arguments):
        call = call.having({"dtype": torch.float32})
    args, kwargs = tree_map(
        lambda value: value.to(activation.device) if isinstance(value, Tensor) else value,
        call.bound_for(activation.device).split(),
    )
    try:
        call.op.dispatch(*args, **kwargs)
    except Exception as error:
        return one_line(repr(error), 100)
    return "it goes through the CPU" if on_host() > before else None


def main() -> None:
    warnings.simplefilter("ignore")
    keys = [op.key for op in ops.everything() if op.is_core and computes(op)]
    with flagreg.activate(sys.argv[1], simulate=True, defects=DEFECTS, record=True) as activation:
        faults = {key: why for key in keys if (why := fault(key, activation))}
    for key, why in faults.items():
        print(f"{key}: {why}")
    print(f"{len(keys) - len(faults)} of {len(keys)} stay on the device")


if __name__ == "__main__":
    main()
