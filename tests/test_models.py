"""Training steps of real models are right on the simulator, under the bundled manifest."""

import runpy

import pytest
import torch
from support import ROOT

import flagreg


@pytest.mark.parametrize("name", ["bert-train", "llama-train"])
def test_every_gradient_is_the_cpus(simulator, name):
    models = runpy.run_path(str(ROOT / "benchmarks" / "models.py"))

    def gradients(device):
        return models["build"](name, device, torch.float32, models["TINY"])()

    with flagreg.activate("gcu300", simulate=True, record=True, strict=True) as activation:
        ours = gradients(activation.device)
    _, worst = models["errors"](ours, gradients("cpu"))
    assert worst < 1e-3
    on_flag_gems = {key for key, calls in activation.stats().items() if calls["kernel"]}
    assert len(on_flag_gems) >= 10, on_flag_gems
