"""Small models of many families, and one batch for each, for record_models.py."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import models
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

SIZE = replace(models.TINY, tokens=7, heads=4, head=10, inner=44, images=5, stages=(6, 10, 14))
WIDTH, WORDS = 24, SIZE.vocabulary

Batch = dict[str, Tensor]


def _from_transformers() -> Iterator[tuple[str, dict[str, Any], Batch]]:
    text, pictures = models.text(SIZE), models.pictures(replace(SIZE, picture=(20, 26), images=2))
    tokens = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    small = tokens | {"hidden_size": WIDTH, "num_hidden_layers": 1}
    encoder = small | {"num_attention_heads": 2, "intermediate_size": 44}
    classes = {"num_labels": models.CLASSES}
    targets = torch.randint(3, WORDS, (SIZE.batch, 5))

    yield "GPT2LMHeadModel", small | {"n_head": 2, "n_positions": 19}, text
    yield "BloomForCausalLM", small | {"n_head": 6}, text
    yield "GPTJForCausalLM", small | {"n_head": 2, "rotary_dim": 6, "n_positions": 19}, text
    gemma = {"num_key_value_heads": 1, "head_dim": 10, "sliding_window": 5}
    yield "Gemma2ForCausalLM", encoder | gemma, text
    experts = {"num_key_value_heads": 2, "num_local_experts": 5, "output_router_logits": True}
    yield "MixtralForCausalLM", encoder | experts | {"experts_implementation": "eager"}, text
    yield "MambaForCausalLM", small | {"state_size": 5, "time_step_rank": 6}, text
    relative = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 6}
    yield "DebertaV2ForMaskedLM", encoder | relative | {"max_position_embeddings": 19}, text
    t5 = {"d_model": WIDTH, "d_kv": 10, "d_ff": 44, "num_layers": 1, "num_heads": 6}
    t5 |= {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}
    yield "T5ForConditionalGeneration", tokens | t5, text | {"labels": targets}

    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 44}
    whisper = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in halves.items()}
    whisper |= {"d_model": WIDTH, "num_mel_bins": 10, "decoder_start_token_id": 1}
    whisper |= {"max_source_positions": 13, "max_target_positions": 19}
    speech = {"input_features": torch.randn(SIZE.batch, 10, 26), "labels": targets}
    yield "WhisperForConditionalGeneration", tokens | whisper, speech
    wav2vec = {"conv_dim": (6, 10), "conv_stride": (3, 2), "conv_kernel": (5, 3)}
    wav2vec |= {"num_conv_pos_embeddings": 6, "num_conv_pos_embedding_groups": 2}
    wav2vec |= {"mask_time_prob": 0.0, "layerdrop": 0.0}
    sound = {"input_values": torch.randn(SIZE.batch, 95), "labels": targets}
    yield "Wav2Vec2ForCTC", encoder | wav2vec, sound

    stages = {"num_stages": 2, "hidden_sizes": [6, 10], "depths": [1, 1], "patch_size": 2}
    yield "ConvNextV2ForImageClassification", classes | stages | {"drop_path_rate": 0.1}, pictures
    swin = {"embed_dim": 6, "depths": [2, 1], "num_heads": [2, 3], "window_size": 3}
    swin |= {"image_size": (20, 26), "patch_size": 2, "mlp_ratio": 2.0}
    yield "SwinForImageClassification", classes | swin, pictures
    mobile = {"depth_multiplier": 0.1, "depth_divisible_by": 3, "min_depth": 6, "expand_ratio": 2.0}
    yield "MobileNetV2ForImageClassification", classes | mobile, pictures


class UNet(nn.Module):
    """Segments pictures, with group norm and each kind of upsampling."""

    def __init__(self) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, padding: str) -> nn.Module:
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode=padding)
            return nn.Sequential(convolution, nn.GroupNorm(3, outputs), nn.SiLU())

        self.first, self.second = block(3, 6, "reflect"), block(6, 12, "zeros")
        self.up, self.last = nn.ConvTranspose2d(12, 6, 2, 2), block(24, 9, "replicate")
        self.time = nn.Linear(10, 12)

    def forward(self, pixel_values: Tensor, steps: Tensor, labels: Tensor) -> Tensor:
        angles = steps[:, None] * torch.linspace(0, -4, 5).exp().to(steps.device)
        time = self.time(torch.cat([angles.sin(), angles.cos()], -1).to(pixel_values.dtype))
        skip = self.first(pixel_values)
        low = self.second(F.max_pool2d(skip, 2)) + time[..., None, None]
        joined = torch.cat([skip, self.up(low), F.interpolate(low, scale_factor=2)], 1)
        scores = self.last(F.dropout2d(joined, 0.1, self.training))
        coarse = F.pixel_shuffle(F.pixel_unshuffle(scores, 2).tanh(), 2)
        coarse = F.avg_pool2d(coarse, 3, 2, 1, count_include_pad=False).float()
        for mode, antialias in (("bilinear", False), ("bicubic", False), ("bicubic", True)):
            scores = scores + F.interpolate(coarse, (10, 14), mode=mode, antialias=antialias)
        return F.cross_entropy(
            scores, labels, torch.linspace(0.5, 2, 9).to(labels.device), ignore_index=255
        )


class Video(nn.Module):
    """Reconstructs volumes, with 3-D convolutions."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv3d(3, 6, 3, padding=1, padding_mode="replicate"), nn.BatchNorm3d(6)),
            *(nn.ReLU(inplace=True), nn.MaxPool3d((1, 2, 2)), nn.Conv3d(6, 12, 3, padding="same")),
            *(nn.InstanceNorm3d(12, affine=True), nn.PReLU(12), nn.GroupNorm(4, 12, affine=False)),
            *(nn.Upsample(scale_factor=(1, 2, 2)), nn.Conv3d(12, 3, 1), nn.Softplus()),
        )

    def forward(self, volume: Tensor) -> Tensor:
        made = self.layers(volume)
        return F.mse_loss(made, volume) + F.smooth_l1_loss(made.mean((3, 4)), volume.amax((3, 4)))


class Mobile(nn.Module):
    """A block of MobileNetV3, with squeeze and excitation, and a metric-learning head."""

    def __init__(self) -> None:
        super().__init__()
        self.expand = nn.Sequential(
            *(nn.Conv2d(3, 12, 1, bias=False), nn.BatchNorm2d(12), nn.Hardswish(inplace=True)),
            *(nn.Conv2d(12, 12, 5, 2, 2, groups=12), nn.BatchNorm2d(12, affine=False), nn.ReLU6()),
        )
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(12, 12, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(nn.AdaptiveMaxPool2d((2, 3)), nn.Flatten(), nn.Linear(72, 10))

    def forward(self, pixel_values: Tensor, labels: Tensor) -> Tensor:
        features = self.expand(pixel_values)
        points = F.normalize(self.head(features * self.gate(features)))
        same = (labels[:, None] == labels).to(points.dtype)
        return F.cross_entropy(points @ points.T / 0.1, same / same.sum(1, keepdim=True))


class Tagger(nn.Module):
    """Tags tokens, with an LSTM, a GRU, and the norms of adaptive transformers."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, 10, padding_idx=0)
        self.lstm = nn.LSTM(10, 6, batch_first=True, bidirectional=True)
        self.gru, self.out = nn.GRU(12, 9, batch_first=True), nn.Linear(9, 2 * WORDS)
        self.norms = nn.Sequential(
            *(nn.LayerNorm(9, elementwise_affine=False), nn.ELU(), nn.LayerNorm(9, bias=False)),
            *(nn.RMSNorm(9), nn.LayerNorm((SIZE.tokens, 9))),
        )

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
        states = self.gru(self.lstm(self.embed(input_ids * attention_mask))[0])[0]
        scores = F.glu(self.out(self.norms(states)))
        return F.cross_entropy(scores.transpose(1, 2), labels, label_smoothing=0.1)


class Recommender(nn.Module):
    """Predicts clicks, from bags of embeddings and their pairwise products."""

    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(37, 6, mode=m) for m in ("sum", "mean", "max"))
        self.dense = nn.Sequential(nn.Linear(13, 6), nn.BatchNorm1d(6), nn.SELU())
        self.top = nn.Linear(6, 1)

    def forward(self, counts: Tensor, items: Tensor, offsets: Tensor, clicked: Tensor) -> Tensor:
        fields = [self.dense(counts.log1p()), *(bag(items, offsets) for bag in self.bags)]
        stacked = torch.stack(fields, 1)
        rows, columns = torch.tril_indices(4, 4, -1)
        scores = self.top((stacked @ stacked.mT)[:, rows, columns]).squeeze(1)
        ranked = F.margin_ranking_loss(scores[1:], scores[:-1], clicked.diff().sign())
        pairs = -F.logsigmoid(scores[:, None] - scores).mean()
        return F.binary_cross_entropy_with_logits(scores, clicked) + ranked + pairs


class Vocoder(nn.Module):
    """Makes sound from frames, with weight norm on the first axis and on the last."""

    def __init__(self) -> None:
        super().__init__()
        normed = nn.utils.parametrizations.weight_norm
        self.layers = nn.Sequential(
            *(nn.ReflectionPad1d(3), normed(nn.Conv1d(10, 12, 7)), nn.LeakyReLU(0.1)),
            *(normed(nn.ConvTranspose1d(12, 6, 4, 2, 1)), nn.Upsample(scale_factor=2)),
            *(normed(nn.Conv1d(6, 14, 3, dilation=3, padding="same"), dim=2), nn.GLU(1)),
            *(nn.Upsample(scale_factor=1.5, mode="linear"), nn.ReplicationPad1d((2, 0))),
            *(nn.Conv1d(7, 1, 3), nn.Tanh()),
        )

    def forward(self, frames: Tensor, sound: Tensor) -> Tensor:
        def spectrum(wave: Tensor) -> Tensor:
            bins = torch.stft(
                wave.float(), 12, window=torch.hann_window(12).to(wave.device), return_complex=True
            )
            return bins.abs().clamp(min=1e-5).log10()

        return F.l1_loss(spectrum(self.layers(frames).squeeze(1)), spectrum(sound))


class Graph(nn.Module):
    """Passes messages along edges, with attention."""

    def __init__(self) -> None:
        super().__init__()
        self.project, self.attend = nn.Linear(10, 18), nn.Parameter(torch.randn(3, 6))

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        states = self.project(nodes).view(-1, 3, 6)
        weights = F.celu((states.index_select(0, source) * self.attend).sum(-1)).sigmoid()
        spread = target[:, None].expand_as(weights)
        totals = weights.new_zeros(len(nodes), 3).scatter_add_(0, spread, weights)
        messages = states[source] * (weights / totals.gather(0, spread))[..., None]
        mixed = messages.new_zeros(states.shape).index_add(0, target, messages)
        degrees = target.bincount(minlength=len(nodes)).clamp_min(1)
        return (mixed / degrees[:, None, None]).std(0).logsumexp(-1).mean()


def _own() -> Iterator[tuple[Callable[[], nn.Module], Batch]]:
    pixels, regions = torch.randn(2, 3, 10, 14), torch.randint(10, (2, 10, 14))
    regions[regions == 9] = 255
    yield UNet, {"pixel_values": pixels, "steps": torch.tensor([17, 803]), "labels": regions}
    yield Video, {"volume": torch.randn(2, 3, 5, 6, 10)}
    yield Mobile, models.pictures(replace(SIZE, picture=(9, 13)))
    yield Tagger, models.text(SIZE)
    bags = {"items": torch.randint(37, (19,)), "offsets": torch.tensor([0, 3, 3, 4, 9, 11, 17])}
    yield Recommender, bags | {"counts": torch.rand(7, 13) * 9, "clicked": torch.rand(7).round()}
    yield Vocoder, {"frames": torch.randn(3, 10, 9), "sound": torch.randn(3, 54)}
    yield Graph, {"nodes": torch.randn(13, 10), "edges": torch.randint(13, (2, 29))}


def everything() -> Iterator[tuple[nn.Module, Batch]]:
    """Each model, on the CPU in float32. It returns its loss, or an object that has one."""
    for kind in ("llama", "moe", "bert"):
        yield models.architecture(kind, SIZE), models.text(SIZE)
    for kind in ("vit", "resnet"):
        yield models.architecture(kind, SIZE), models.pictures(SIZE)
    for name, options, batch in _from_transformers():
        model = getattr(transformers, name)
        yield model(model.config_class(**options)), batch
    for model, batch in _own():
        yield model(), batch
