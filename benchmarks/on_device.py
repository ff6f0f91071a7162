"""How many of real models' calls stay on the device, and whether the models are right.

    python benchmarks/on_device.py gcu300 --simulate [--defects] [--families] [--survey] [--compile]
    python benchmarks/on_device.py my.toml

`--survey` trains the architectures of architectures.py, in place of the other steps. Each step runs
in float32, at the simulator's size, and is compared with the CPU.
"""

import argparse
import copy
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import architectures
import families
import models
import torch
from torch import nn

import flagreg
from flagreg.sim.simulator import DEFECTS
from flagreg.text import one_line

Device = torch.device | str
Step = Callable[[Device, bool], models.Results]
"""It is also told whether to compile its model."""

TOLERANCE = 1e-3
SEARCHES = {
    "greedy": {},
    "sampled": {"do_sample": True, "top_k": 9, "top_p": 0.8, "temperature": 0.7},
    "beam": {"num_beams": 3},
}
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}
ROW = "{:36} {:>8} {:>6} {:>9} {:>9} {:>9} {:>9}  {}"


def loss_of(result: Any) -> torch.Tensor:
    """A model's own loss, or else one in which all its results count."""
    if isinstance(result, torch.Tensor):
        return result
    if (loss := result.get("loss")) is not None:
        return loss.mean()
    return sum((x + 1).pow(3).mean() for x in result.values() if getattr(x, "requires_grad", 0))


def train(
    model: nn.Module, batch: families.Batch, device: Device, compiled: bool
) -> models.Results:
    """One step with dropout off, so that two devices can be compared."""
    model = copy.deepcopy(model).to(device).eval()
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.train()  # cuDNN has no backward otherwise, and these have no dropout
    getattr(model, "tie_weights", bool)()  # a move to another kind of device unties them
    optimiser = torch.optim.AdamW(model.parameters())
    result = (torch.compile(model) if compiled else model)(
        **{name: tensor.to(device) for name, tensor in batch.items()}
    )
    loss_of(result).backward()
    optimiser.step()
    return {key: p.grad for key, p in model.named_parameters() if p.grad is not None}


def generate(options: dict[str, Any], device: Device, compiled: bool) -> models.Results:
    """Only the first token's logits are compared, since two devices draw different samples."""
    model, batch = architectures.build("text", "GPT2LMHeadModel")
    given = {name: batch[name].flip(1).to(device) for name in ("input_ids", "attention_mask")}
    options = options | {"max_new_tokens": 3, "repetition_penalty": 1.2, "no_repeat_ngram_size": 2}
    if compiled:
        model.forward = torch.compile(model.forward)
    made = model.eval().to(device).generate(**given, **options, **WITH_LOGITS)
    logits = made.logits[:1] if options.get("do_sample") else made.logits
    return {f"token {n}": each for n, each in enumerate(logits)}


def steps(options: argparse.Namespace) -> Iterator[tuple[str, Step]]:
    if options.survey:
        for area, names in architectures.ARCHITECTURES.items():
            for name in names:
                yield name, partial(survey, area, name)
        return
    for name in models.NAMES:
        yield name, partial(run_tiny, name)
    for name, search in SEARCHES.items():
        yield f"gpt2-{name}", partial(generate, search)
    for model, batch in families.everything() if options.families else ():
        yield type(model).__name__, partial(train, model, batch)


def run_tiny(name: str, device: Device, compiled: bool) -> models.Results:
    return models.build(name, device, torch.float32, models.TINY, compiled=compiled)()


def survey(area: str, name: str, device: Device, compiled: bool) -> models.Results:
    return train(*architectures.build(area, name), device, compiled)


def measure(name: str, step: Step, options: argparse.Namespace) -> tuple[str, bool, bool]:
    """A step's row, whether it is right, and whether it stayed on the device."""
    defects = DEFECTS if options.defects else ()
    with flagreg.activate(
        options.manifest, simulate=options.simulate, defects=defects, record=True, strict=True
    ) as activation:
        results = step(activation.device, options.compile)
    error, _ = models.errors(results, step("cpu", False))
    places, left = Counter[str](), Counter[str]()
    for call in activation.usage()["calls"]:
        places[call["via"]] += call["count"]
        left[call["op"]] += call["count"] * (call["via"] == "cpu")
    total = places.total()
    shares = (
        1 - places["cpu"] / total,
        *(places[via] / total for via in ("provider", "vendored", "compiled")),
    )
    figures = f"{error:.1e}", total, *(f"{share:.1%}" for share in shares)
    return ROW.format(name, *figures, ", ".join(+left)), error < TOLERANCE, not places["cpu"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("manifest")
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--defects", action="store_true", help="turn on every defect model")
    parser.add_argument("--families", action="store_true", help="also train 25 other small models")
    parser.add_argument("--survey", action="store_true", help="train transformers' architectures")
    parser.add_argument("--compile", action="store_true", help="use torch.compile on the device")
    parser.add_argument("--only", nargs="+", help="the names of the steps to run")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print(
        ROW.format(
            "step", "error", "calls", "on device", "FlagGems", "vendored", "compiled", "left it"
        )
    )
    outcomes = []
    for name, step in steps(options):
        if options.only is None or name in options.only:
            try:
                row, *outcome = measure(name, step, options)
            except Exception as error:
                row, outcome = f"{name:36} FAILED: {one_line(repr(error), 200)}", [False]
            print(row, flush=True)
            outcomes.append(outcome)
    right, wholly = sum(outcome[0] for outcome in outcomes), sum(map(all, outcomes))
    print(f"{right} of {len(outcomes)} are right, and {wholly} of those never leave the device")
    sys.exit(right < len(outcomes))


if __name__ == "__main__":
    main()
