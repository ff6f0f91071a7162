"""Six steps of real models with seeded random weights, at a GPU's size and at the simulator's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

NAMES = (
    *("llama-generate", "llama-train", "moe-forward"),
    *("bert-train", "vit-forward", "resnet-train"),
)
IGNORED = -100
CLASSES = 11

Results = dict[str, Tensor]


@dataclass(frozen=True)
class Size:
    batch: int
    tokens: int
    new_tokens: int
    vocabulary: int
    layers: int
    heads: int
    head: int
    inner: int
    experts: int
    images: int
    picture: tuple[int, int]
    patch: int
    stages: tuple[int, ...]

    @property
    def encoder(self) -> dict[str, int]:
        return {
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "hidden_size": self.heads * self.head,
            "intermediate_size": self.inner,
        }

    @property
    def decoder(self) -> dict[str, int]:
        shared = {"num_key_value_heads": self.heads // 2, "head_dim": self.head}
        return self.encoder | shared | {"vocab_size": self.vocabulary}


FULL = Size(
    batch=4,
    tokens=256,
    new_tokens=16,
    vocabulary=32000,
    layers=4,
    heads=8,
    head=128,
    inner=2048,
    experts=8,
    images=16,
    picture=(128, 128),
    patch=8,
    stages=(64, 128, 256),
)
# Sizes differ from one another, so that a kernel which mistakes one axis for another is wrong.
TINY = Size(
    batch=3,
    tokens=5,
    new_tokens=2,
    vocabulary=53,
    layers=1,
    heads=2,
    head=12,
    inner=40,
    experts=4,
    images=2,
    picture=(18, 24),
    patch=6,
    stages=(6, 10),
)


def architecture(kind: str, size: Size) -> nn.Module:
    """A model with float32 weights on the CPU."""
    if kind == "resnet":
        config = transformers.ResNetConfig(
            layer_type="basic",
            embedding_size=size.stages[0],
            hidden_sizes=list(size.stages),
            depths=[min(size.layers, 2)] * len(size.stages),
            num_labels=CLASSES,
        )
        return transformers.ResNetForImageClassification(config)
    pictures = {"image_size": size.picture, "patch_size": size.patch, "num_labels": CLASSES}
    words = {"vocab_size": size.vocabulary, "max_position_embeddings": 2 * size.tokens + 3}
    experts = {
        "num_experts": size.experts,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": size.heads * size.head,
    }
    name, options = {
        "llama": ("LlamaForCausalLM", size.decoder),
        "moe": ("Qwen3MoeForCausalLM", size.decoder | experts),
        "bert": ("BertForMaskedLM", size.encoder | words),
        "vit": ("ViTForImageClassification", size.encoder | pictures),
    }[kind]
    model = getattr(transformers, name)
    return model(model.config_class(**options))


def text(size: Size) -> dict[str, Tensor]:
    """A batch whose last sequence is padded."""
    ids = torch.randint(3, size.vocabulary, (size.batch, size.tokens))
    attended = torch.ones_like(ids)
    attended[-1, -2:] = 0
    labels = ids.where(attended.bool(), IGNORED)
    return {"input_ids": ids, "attention_mask": attended, "labels": labels}


def pictures(size: Size) -> dict[str, Tensor]:
    pixels = torch.randn(size.images, 3, *size.picture)
    return {"pixel_values": pixels, "labels": torch.randint(CLASSES, (size.images,))}


def build(
    name: str, device: Any, dtype: torch.dtype, size: Size, *, compiled: bool = False
) -> Callable[[], Results]:
    """One step, which gives the logits or every gradient. Each dtype starts from the same values.

    In bfloat16, BERT keeps float32 weights and runs under autocast.
    """
    kind, job = name.split("-")
    autocast = kind == "bert" and dtype is torch.bfloat16
    stored = torch.float32 if autocast else dtype

    torch.manual_seed(0)
    batch = pictures(size) if kind in ("vit", "resnet") else text(size)
    batch = {
        key: (each.bfloat16().to(stored) if each.is_floating_point() else each).to(device)
        for key, each in batch.items()
    }
    # Dropout stays off, since kernels draw different numbers. Batch norm uses the batch.
    model = architecture(kind, size).bfloat16().to(stored).to(device).train(kind == "resnet")
    model.tie_weights()  # a move to another kind of device unties them
    if compiled:
        model.forward = torch.compile(model.forward)
    optimiser = torch.optim.AdamW(model.parameters(), lr=0)

    def train() -> Results:
        model.zero_grad()
        run = torch.autocast(torch.device(device).type, dtype)(model) if autocast else model
        run(**batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e6)
        optimiser.step()
        return {key: p.grad for key, p in model.named_parameters() if p.grad is not None}

    @torch.no_grad()
    def forward() -> Results:
        return {"logits": model(**{k: v for k, v in batch.items() if k != "labels"}).logits}

    def generate() -> Results:
        # The tokens are forced, so that a near tie cannot send two runs down different paths.
        prompt, forced = batch["input_ids"][:1, :8], batch["input_ids"][1]

        def force(ids: Tensor, scores: Tensor) -> Tensor:
            return scores.index_fill(1, forced[ids.size(1) % len(forced)], 1e4)

        made = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=size.new_tokens,
            logits_processor=[force],
            pad_token_id=0,
            return_dict_in_generate=True,
            output_logits=True,
        )
        return {f"token {n}": logits for n, logits in enumerate(made.logits)}

    return {"train": train, "forward": forward, "generate": generate}[job]


def errors(results: Results, reference: Results) -> tuple[float, float]:
    """The relative error of all the results together, and that of the worst. NaN is infinite."""
    pairs = [(results[key].cpu().double(), each.cpu().double()) for key, each in reference.items()]
    wrong = torch.stack([(ours - right).norm() for ours, right in pairs]).nan_to_num(torch.inf)
    sizes = torch.stack([right.norm() for _, right in pairs])
    # Some gradients are zero but for rounding, such as that of the keys' bias.
    worst = (wrong / sizes.clamp(min=1e-3 * sizes.max())).max()
    return float(wrong.norm() / sizes.norm()), float(worst)
