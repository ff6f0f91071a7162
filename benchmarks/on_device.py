"""How many of real models' calls stay on the device, and whether the models are right.

    python benchmarks/on_device.py gcu300 --simulate [--defects] [--families]
    python benchmarks/on_device.py my.toml

Each step runs in float32, at the simulator's size, and is compared with the CPU.
"""

import argparse
import copy
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import families
import models
import torch
from torch import nn

import flagreg
from flagreg.sim.simulator import DEFECTS
from flagreg.text import one_line

Step = Callable[[torch.device | str], models.Results]

TOLERANCE = 1e-3
ROW = "{:34} {:>8} {:>6} {:>9} {:>9} {:>9}  {}"


def train(model: nn.Module, batch: families.Batch, device: torch.device | str) -> models.Results:
    """One step with dropout off, so that two devices can be compared."""
    model = copy.deepcopy(model).to(device).eval()
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.train()  # cuDNN has no backward otherwise, and these have no dropout
    getattr(model, "tie_weights", bool)()  # a move to another kind of device unties them
    optimiser = torch.optim.AdamW(model.parameters())
    result = model(**{name: tensor.to(device) for name, tensor in batch.items()})
    getattr(result, "loss", result).backward()
    optimiser.step()
    return {key: p.grad for key, p in model.named_parameters() if p.grad is not None}


def steps(*, with_families: bool) -> Iterator[tuple[str, Step]]:
    for name in models.NAMES:
        yield (
            name,
            lambda device, name=name: models.build(name, device, torch.float32, models.TINY)(),
        )
    for model, batch in families.everything() if with_families else ():
        yield type(model).__name__, partial(train, model, batch)


def measure(name: str, step: Step, options: argparse.Namespace) -> tuple[str, bool]:
    defects = DEFECTS if options.defects else ()
    with flagreg.activate(
        options.manifest, simulate=options.simulate, defects=defects, record=True, strict=True
    ) as activation:
        results = step(activation.device)
    error, _ = models.errors(results, step("cpu"))
    places, left = Counter[str](), Counter[str]()
    for call in activation.usage()["calls"]:
        places[call["via"]] += call["count"]
        left[call["op"]] += call["count"] * (call["via"] == "cpu")
    total = places.total()
    shares = (1 - places["cpu"] / total, places["provider"] / total, places["vendored"] / total)
    figures = f"{error:.1e}", total, *(f"{share:.1%}" for share in shares)
    return ROW.format(name, *figures, ", ".join(+left)), error < TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("manifest")
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--defects", action="store_true", help="turn on every defect model")
    parser.add_argument("--families", action="store_true", help="also train 25 other small models")
    parser.add_argument("--only", nargs="+", help="the names of the steps to run")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print(ROW.format("step", "error", "calls", "on device", "FlagGems", "vendored", "left it"))
    failed = False
    for name, step in steps(with_families=options.families):
        if options.only is None or name in options.only:
            try:
                row, is_right = measure(name, step, options)
            except Exception as error:
                row, is_right = f"{name:34} FAILED: {one_line(repr(error), 200)}", False
            print(row, flush=True)
            failed |= not is_right
    sys.exit(failed)


if __name__ == "__main__":
    main()
