"""Is a Llama right under `flagreg run`? Needs a GPU with 80 GB.

    python benchmarks/llama.py [MANIFEST]

The same unmodified program runs natively in float32, natively in bfloat16, and in bfloat16 under
the manifest. The float32 run shows how large bfloat16's own error is. The exit status is 1 if the
manifest's error is more than 1.5 times native's, or if most calls did not run on FlagGems.
"""

import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, LlamaConfig
from workloads import LLAMA, llama

CONFIG = LlamaConfig(**LLAMA)


class LaunchCounter(TorchDispatchMode):
    """Counts the calls that compute something, by whether they launched a Triton kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.launches, self.calls = 0, Counter[bool]()
        triton.knobs.runtime.launch_enter_hook.add(self._launched)

    def _launched(self, metadata: object) -> None:
        self.launches += 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, result = self.launches, op(*args, **(kwargs or {}))
        if not (op.is_view or "empty" in op.name() or "_unsafe_view" in op.name()):
            self.calls[self.launches > before] += 1
        return result


def program(dtype: str, folder: Path, name: str) -> None:
    """The program under test. It does not import flagreg."""
    weights, short, batch = torch.load(folder / "inputs.pt", mmap=True)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(CONFIG, dtype=getattr(torch, dtype))
    model.load_state_dict(weights)
    short, batch = short.cuda(), batch.cuda()
    with torch.no_grad():
        results = {"logits": model(short).logits.cpu()}
        with LaunchCounter() as forward:
            model(short)
    if name != "stock":
        loss = model.train()(batch, labels=batch).loss
        loss.backward()
        results["loss"] = loss.detach().cpu()
        results |= {key: parameter.grad.cpu() for key, parameter in model.named_parameters()}
        with LaunchCounter() as step:
            model(batch, labels=batch).loss.backward()
        results["calls"] = {"forward": dict(forward.calls), "training step": dict(step.calls)}
    torch.save(results, folder / f"{name}.pt")


def error(value: torch.Tensor, reference: torch.Tensor) -> float:
    value, reference = value.cuda().double(), reference.cuda().double()
    return ((value - reference).norm() / reference.norm()).item()


def main(manifest: str = "sm90") -> int:
    flagreg = [sys.executable, "-m", "flagreg", "run", manifest, "--strict"]
    runs = {
        "exact": ([], "float32"),
        "native": ([], "bfloat16"),
        "ours": ([*flagreg, "--report", "--"], "bfloat16"),
        "stock": ([*flagreg, "--no-exclusions", "--"], "bfloat16"),
    }
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        weights = llama("cpu", torch.bfloat16).state_dict()
        tokens = [torch.randint(CONFIG.vocab_size, shape) for shape in ((1, 16), (4, 2048))]
        torch.save((weights, *tokens), f"{folder}/inputs.pt")
        processes = {}
        for name, (prefix, dtype) in runs.items():
            cache = ["env", f"FLAGGEMS_CACHE_DIR={folder}/{name}"]  # they would fight over one
            command = [*cache, *prefix, sys.executable, __file__, "--program", dtype, folder, name]
            processes[name] = subprocess.Popen(command)
        statuses = {name: process.wait() for name, process in processes.items()}
        exact, native, ours = (torch.load(f"{folder}/{name}.pt") for name in list(runs)[:3])
        stock = f"exit status {statuses['stock']}"
        if not statuses["stock"]:
            stock = f"{error(torch.load(f'{folder}/stock.pt')['logits'], exact['logits']):.3g}"

    calls = ours.pop("calls")
    errors = {key: (error(native[key], exact[key]), error(ours[key], exact[key])) for key in ours}
    gradients = [key for key in errors if key not in ("logits", "loss")]
    worst = max(gradients, key=lambda key: errors[key][1] / errors[key][0])
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"relative error against float32: native, {manifest}; and between those two")
    for key in ("logits", "loss", worst):
        between = error(ours[key], native[key])
        print(f"  {key}: {errors[key][0]:.3g}, {errors[key][1]:.3g}; {between:.3g}")
    print(f"  ({worst} is the worst of {len(gradients)} gradients)")
    print(f"logits with --no-exclusions: {stock}")
    for work, counts in calls.items():
        print(f"{work}: {counts.get(True, 0)} of {sum(counts.values())} calls ran on FlagGems")
    right = all(errors[key][1] <= 1.5 * errors[key][0] for key in ("logits", *gradients))
    return int(not right or any(c.get(True, 0) <= c.get(False, 0) for c in calls.values()))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--program"]:
        program(sys.argv[2], Path(sys.argv[3]), sys.argv[4])
    else:
        sys.exit(main(*sys.argv[1:]))
