"""Steps of unmodified models at the sizes that people run, with seeded random weights.

`STEPS[name](dtype)` builds one on the GPU. It returns what to compare: logits, or every gradient.
Weights and inputs are rounded to bfloat16, so a float32 step is the exact form of the same work.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

Step = Callable[[], Sequence[Tensor]]


class Target:
    """Where the next step is built, and whether a model of transformers' is compiled."""

    device, is_compiled = "cuda", False


def _model(kind: str, config: str, dtype: torch.dtype, **sizes: Any) -> nn.Module:
    """In evaluation mode, so that there is no dropout."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = getattr(transformers, kind)(getattr(transformers, f"{config}Config")(**sizes))
    model = model.bfloat16().to(Target.device, dtype).eval()
    getattr(model, "tie_weights", bool)()  # a move to another kind of device unties them
    if Target.is_compiled:
        model.compile()
    return model


def _integers(low: int, high: int, *shape: int) -> Tensor:
    return torch.randint(low, high, shape).to(Target.device)


def _signal(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).bfloat16().to(Target.device, dtype)


def _trained(model: nn.Module, loss: Callable[[], Tensor]) -> Step:
    """With clipping and AdamW, at a rate of 0 so that every step has the same gradients."""
    weights = list(model.parameters())
    optimiser = torch.optim.AdamW(weights, lr=0.0)

    def step() -> list[Tensor]:
        optimiser.zero_grad()
        loss().backward()
        nn.utils.clip_grad_norm_(weights, 1e6)
        optimiser.step()
        return [weight.grad for weight in weights if weight.grad is not None]

    return step


def _language(model: nn.Module, batch: int, length: int) -> Step:
    ids = _integers(3, model.config.vocab_size, batch, length)
    return _trained(model, lambda: model(ids, labels=ids).loss)


def _decoder(family: str, dtype: torch.dtype, width: int, layers: int, **more: Any) -> nn.Module:
    sizes = {
        "hidden_size": width,
        "intermediate_size": width * 7 // 2,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 128,
        "num_key_value_heads": width // 512,
        "vocab_size": 49_152,
        "max_position_embeddings": 16_384,
        "tie_word_embeddings": True,
    }
    return _model(f"{family}ForCausalLM", family, dtype, **sizes | more)


def llama_train(dtype: torch.dtype) -> Step:
    return _language(_decoder("Llama", dtype, 2048, 6), 4, 2048)


def llama_prefill(dtype: torch.dtype) -> Step:
    model, ids = _decoder("Llama", dtype, 4096, 4), _integers(3, 49_152, 1, 6144)
    return torch.no_grad()(lambda: [model(ids, logits_to_keep=16).logits])


def llama_generate(dtype: torch.dtype) -> Step:
    """24 tokens for 16 prompts that are padded on the left."""
    model, ids = _decoder("Llama", dtype, 4096, 4), _integers(3, 49_152, 16, 1024)
    mask = torch.ones(16, 1024, dtype=torch.int64)
    for row in range(16):
        mask[row, : 8 * row] = 0
    options = {"attention_mask": mask.to(Target.device), "do_sample": False, "pad_token_id": 0}
    options |= dict.fromkeys(("min_new_tokens", "max_new_tokens"), 24)
    options |= dict.fromkeys(("output_logits", "return_dict_in_generate"), True)
    return lambda: model.generate(ids, **options).logits[:1]


def moe_train(dtype: torch.dtype) -> Step:
    experts = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
    untied = {"vocab_size": 32_000, "tie_word_embeddings": False}
    return _language(_decoder("Qwen3Moe", dtype, 2048, 2, **experts, **untied), 8, 1024)


def bert_train(dtype: torch.dtype) -> Step:
    """Its weights stay in float32, under autocast. Its rows are padded on the right."""
    model, ids = _model("BertForMaskedLM", "Bert", torch.float32), _integers(3, 30_522, 32, 512)
    mask = torch.ones(32, 512, dtype=torch.int64)
    for row in range(32):
        mask[row, 512 - 7 * row :] = 0
    mask = mask.to(Target.device)

    @torch.autocast(Target.device, torch.bfloat16, enabled=dtype is torch.bfloat16)
    def loss() -> Tensor:
        return model(ids, mask, labels=ids.masked_fill(mask == 0, -100)).loss

    return _trained(model, loss)


def vit_train(dtype: torch.dtype) -> Step:
    model = _model("ViTForImageClassification", "ViT", dtype, num_labels=1000)
    pictures, classes = _signal(dtype, 96, 3, 224, 224), _integers(0, 1000, 96)
    return _trained(model, lambda: F.cross_entropy(model(pictures).logits.float(), classes))


def _classified(model: nn.Module, pictures: Tensor) -> Step:
    classes, logits = _integers(0, 1000, len(pictures)), []

    def loss() -> Tensor:
        found = model(pictures).logits
        logits[:] = [found.detach()]
        return F.cross_entropy(found.float(), classes)

    step = _trained(model, loss)
    return lambda: step() and logits


def resnet_train(dtype: torch.dtype) -> Step:
    """ResNet-50, channels-last. Its gradients are chaotic in bfloat16, so it gives its logits."""
    model = _model("ResNetForImageClassification", "ResNet", dtype, num_labels=1000).train()
    model.to(memory_format=torch.channels_last)
    return _classified(
        model, _signal(dtype, 128, 3, 224, 224).to(memory_format=torch.channels_last)
    )


def t5_train(dtype: torch.dtype) -> Step:
    """An encoder and a decoder, with a learned bias in attention."""
    sizes = {"d_model": 1024, "d_ff": 4096, "num_heads": 16, "num_layers": 6}
    model = _model("T5ForConditionalGeneration", "T5", dtype, decoder_start_token_id=0, **sizes)
    source, target = _integers(3, 32_128, 24, 512), _integers(3, 32_128, 24, 256)
    return _trained(model, lambda: model(source, labels=target).loss)


def mistral_train(dtype: torch.dtype) -> Step:
    """A window of a quarter of the length."""
    return _language(_decoder("Mistral", dtype, 2048, 4, sliding_window=1024), 2, 4096)


def whisper_train(dtype: torch.dtype) -> Step:
    sizes = {"d_model": 768, "encoder_ffn_dim": 3072, "encoder_attention_heads": 12}
    model = _model("WhisperForAudioClassification", "Whisper", dtype, encoder_layers=8, **sizes)
    sound, classes = _signal(dtype, 16, 80, 3000), _integers(0, 2, 16)
    return _trained(model, lambda: F.cross_entropy(model(sound).logits.float(), classes))


def wav2vec2_train(dtype: torch.dtype) -> Step:
    """Ten seconds of sound go through seven convolutions, and then twelve layers."""
    model = _model("Wav2Vec2ForSequenceClassification", "Wav2Vec2", dtype)
    sound, classes = _signal(dtype, 16, 160_000), _integers(0, 2, 16)
    return _trained(model, lambda: F.cross_entropy(model(sound).logits.float(), classes))


def gpt2_train(dtype: torch.dtype) -> Step:
    """Its vocabulary of 50,257 is odd."""
    return _language(_model("GPT2LMHeadModel", "GPT2", dtype), 12, 1024)


def _classifier(family: str, dtype: torch.dtype, batch: int, **sizes: Any) -> Step:
    """Its pictures are contiguous. Batch norm makes gradients chaotic, so it gives its logits."""
    model = _model(f"{family}ForImageClassification", family, dtype, num_labels=1000, **sizes)
    for module in model.modules():
        module.train(isinstance(module, nn.BatchNorm2d))
    return _classified(model, _signal(dtype, batch, 3, 224, 224))


def contiguous_resnet_train(dtype: torch.dtype) -> Step:
    return _classifier("ResNet", dtype, 128)


def convnext_train(dtype: torch.dtype) -> Step:
    """Depthwise filters of 7 by 7."""
    return _classifier("ConvNext", dtype, 128, layer_scale_init_value=0.1)


def mobilenet_train(dtype: torch.dtype) -> Step:
    """Depthwise filters of 3 by 3."""
    return _classifier("MobileNetV2", dtype, 192)


def unet_train(dtype: torch.dtype) -> Step:
    """A diffusion model's blocks, with group norm, pooling and upsampling, all contiguous."""

    def block(before: int, after: int) -> nn.Module:
        pairs = (before, after), (after, after)
        layers = ((nn.GroupNorm(32, a), nn.SiLU(), nn.Conv2d(a, b, 3, padding=1)) for a, b in pairs)
        return nn.Sequential(*(layer for each in layers for layer in each))

    torch.manual_seed(0)
    down = nn.ModuleList([block(128, 128), block(128, 256), block(256, 512)])
    up = nn.ModuleList([block(512 + 256, 256), block(256 + 128, 128)])
    ends = nn.Conv2d(4, 128, 3, padding=1), nn.Conv2d(128, 4, 3, padding=1)
    model = nn.ModuleList([down, up, *ends]).bfloat16().to(Target.device, dtype)
    pictures, noise = _signal(dtype, 2, 32, 4, 128, 128)

    def loss() -> Tensor:
        skips = [down[0](ends[0](pictures))]
        for layer in down[1:]:
            skips.append(layer(F.avg_pool2d(skips[-1], 2)))
        x = skips.pop()
        for layer, mode in zip(up, ("nearest", "bilinear"), strict=True):
            x = layer(torch.cat([F.interpolate(x, scale_factor=2, mode=mode), skips.pop()], 1))
        return F.mse_loss(ends[1](x).float(), noise.float())

    return _trained(model, loss)


def _by_name(*builders: Callable[[torch.dtype], Step]) -> dict[str, Callable[[torch.dtype], Step]]:
    return {builder.__name__.replace("_", "-"): builder for builder in builders}


SEVEN = _by_name(
    llama_train, llama_prefill, llama_generate, moe_train, bert_train, vit_train, resnet_train
)
STEPS = SEVEN | _by_name(
    *(t5_train, mistral_train, whisper_train, wav2vec2_train, gpt2_train),
    *(contiguous_resnet_train, convnext_train, mobilenet_train, unet_train),
)
