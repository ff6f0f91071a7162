"""Three programs that know nothing of flagreg, for `run`, `diagnose` and `tune` to be tried on.

    python benchmarks/workloads.py {forward,training,resnet} [--steps N] [--save FILE]

`forward` is a Llama on 16 tokens, `training` its step on 4 by 2,048, and `resnet` is ResNet-50 on
32 images. All are in bfloat16, with seeded random weights. It fails if a result is not finite.
"""

import argparse
import json
import math
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, ResNetConfig, ResNetForImageClassification

NAMES = ("forward", "training", "resnet")
LLAMA = {
    "num_hidden_layers": 8,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}


def llama(device: str, dtype: torch.dtype) -> LlamaForCausalLM:
    """The weights are drawn on the CPU, so that they are the same whatever kernels are in use."""
    config = LlamaConfig(**LLAMA)
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    pool, weights = (torch.randn(2**22) * 0.02).bfloat16(), {}
    pool = pool[:-3].repeat(2 + config.vocab_size * config.hidden_size // (len(pool) - 3))
    for number, (name, blank) in enumerate(model.state_dict().items()):
        values = pool[number * 1009 :][: blank.numel()].view(blank.shape)
        weights[name] = (values + 1 if blank.ndim == 1 else values).to(dtype).to(device)
    model.load_state_dict(weights, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    return model


def build(
    name: str, device: str = "cuda", dtype: torch.dtype = torch.bfloat16
) -> Callable[[], Tensor]:
    """One step, which gives the logits, or in training the first projection's gradient."""
    torch.manual_seed(0)
    if name == "resnet":
        model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval()
        model = model.bfloat16().to(dtype).to(device)
        given = torch.randn(32, 3, 224, 224).bfloat16().to(dtype).to(device)
    else:
        model = llama(device, dtype).train(name == "training")
        shape = (4, LLAMA["hidden_size"]) if name == "training" else (1, 16)
        given = torch.randint(LLAMA["vocab_size"], shape).to(device)

    def infer() -> Tensor:
        with torch.no_grad():
            return model(given).logits

    def train() -> Tensor:
        model.zero_grad()
        loss = model(given, labels=given).loss
        loss.backward()
        return model.model.layers[0].self_attn.q_proj.weight.grad

    return train if name == "training" else infer


def try_few_configurations(most: int) -> None:
    """Cut each autotuner's search to a few, spread over its larger tiles. Hopper's `mm` has 200."""
    from triton.runtime import Autotuner

    prune = Autotuner.prune_configs

    def few(tuner: Any, kwargs: Any) -> list[Any]:
        configs = sorted(prune(tuner, kwargs), key=lambda c: math.prod(c.kwargs.values()))
        places = ((0.5 + 0.4 * n / max(most - 1, 1)) * len(configs) for n in range(most))
        return configs if len(configs) <= most else [configs[int(at)] for at in places]

    Autotuner.prune_configs = few


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--save", type=Path, help="where the last result goes")
    parser.add_argument("--configs", type=int, help="the most that an autotuner may try")
    options = parser.parse_args()
    if options.configs:
        try_few_configurations(options.configs)
    step, began = build(options.name, options.device), time.perf_counter()
    for _ in range(options.steps):
        result = step()
    result = result.cpu()
    usage = {
        "seconds": time.perf_counter() - began,
        "device_bytes": torch.cuda.max_memory_allocated() if options.device == "cuda" else 0,
        "host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }
    print(json.dumps(usage))
    if options.save:
        torch.save(result, options.save)
    assert result.isfinite().all(), "the result is not finite"


if __name__ == "__main__":
    main()
