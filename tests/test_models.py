"""Training steps of real models are right on the simulator, under a bundled manifest."""

import runpy
from dataclasses import replace

import torch
from support import ROOT, forked

import flagreg

MANIFEST = "sm90"


@forked
def test_every_gradient_of_bert_and_llama_is_the_cpus():
    models = runpy.run_path(str(ROOT / "benchmarks" / "models.py"))
    size = replace(models["TINY"], batch=2, tokens=3)
    for name in ("bert-train", "llama-train"):
        with flagreg.activate(MANIFEST, simulate=True, record=True, strict=True) as activation:
            ours = models["build"](name, activation.device, torch.float32, size)()
        _, worst = models["errors"](ours, models["build"](name, "cpu", torch.float32, size)())
        assert worst < 1e-3, name
        on_flag_gems = [key for key, calls in activation.stats().items() if calls["kernel"]]
        assert len(on_flag_gems) >= 10, (name, on_flag_gems)
