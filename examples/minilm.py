"""Embed sentences with a pretrained model on simulated gcu300. It downloads about 90 MB."""

import sys
import warnings

import torch
from transformers import AutoModel, AutoTokenizer

import flagreg

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The kernel gives the wrong result.", "A manifest says which ops stay on the host."]
MATMULS = ("addmm.default", "bmm.default")


def main() -> int:
    warnings.filterwarnings("ignore", module="triton")  # FlagGems uses deprecated Triton features
    model = AutoModel.from_pretrained(MODEL, attn_implementation="eager").eval()
    batch = AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = model(**batch).last_hidden_state
        with flagreg.activate("gcu300", simulate=True, record=True, strict=True) as act:
            result = model.to(act.device)(**batch.to(act.device)).last_hidden_state.cpu()
    print(act.report())

    difference = (result - expected).abs().max().item()
    print(f"\nOn the simulator, hidden states differ from the CPU's by at most {difference:.1e}.")
    stats = [act.stats()[key] for key in MATMULS]
    on_kernels, calls = sum(s["kernel"] for s in stats), sum(sum(s.values()) for s in stats)
    print(f"{on_kernels} of {calls} matmuls ran on Enflame's kernels.")
    return int(not (difference < 1e-4 and on_kernels == calls))


if __name__ == "__main__":
    sys.exit(main())
