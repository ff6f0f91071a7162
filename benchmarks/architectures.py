"""Architectures from transformers, cut small, each with one batch.

A configuration starts from its defaults. Any setting that `SMALL` names is replaced, and then
those that the architecture's own row gives.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

Batch = dict[str, Tensor]
WORDS, WIDTH, INNER, TOKENS, SIDE = 53, 16, 24, 6, 16

_NAMES = {
    WORDS: "vocab_size",
    WIDTH: "hidden_size d_model embedding_size projection_dim word_embed_proj_dim dim "
    "pooler_hidden_size attention_hidden_size output_hidden_size decoder_hidden_size",
    INNER: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim d_inner "
    "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size",
    1: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_key_value_heads bos_token_id decoder_start_token_id n_group topk_group",
    2: "num_attention_heads encoder_attention_heads decoder_attention_heads num_experts_per_tok "
    "eos_token_id",
    4: "num_local_experts num_experts n_routed_experts patch_size state_size sliding_window",
    8: "head_dim d_kv",
    0: "pad_token_id",
    32: "max_position_embeddings",
}
SMALL = {name: value for value, names in _NAMES.items() for name in names.split()}
SMALL |= {"image_size": SIDE}


def text() -> Batch:
    ids = torch.randint(3, WORDS, (2, TOKENS))
    mask = torch.ones_like(ids)
    mask[1, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask.bool(), -100)}


def unmasked() -> Batch:
    return {name: x for name, x in text().items() if name != "attention_mask"}


def pixels() -> Batch:
    return {"pixel_values": torch.randn(2, 3, SIDE, SIDE)}


def pictures() -> Batch:
    return pixels() | {"labels": torch.tensor([1, 0])}


def regions() -> Batch:
    return pixels() | {"labels": torch.randint(2, (2, SIDE, SIDE))}


def clips() -> Batch:
    return {"pixel_values": torch.randn(2, 2, 3, SIDE, SIDE), "labels": torch.tensor([1, 0])}


def captions() -> Batch:
    return pixels() | {"input_ids": text()["input_ids"]}


def transcribed(name: str, *shape: int) -> Callable[[], Batch]:
    return lambda: {name: torch.randn(2, *shape), "labels": torch.randint(3, WORDS, (2, 3))}


def signal(name: str, *shape: int) -> Callable[[], Batch]:
    return lambda: {name: torch.randn(2, *shape)}


_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
_LATENT |= {"v_head_dim": 8, "num_key_value_heads": 2, "first_k_dense_replace": 0, "head_dim": 4}
_SCAN = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
_DELTA = {f"linear_{part}_head_dim": 4 for part in ("key", "value")}
_DELTA |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_hidden_layers": 2}
_DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
_WAVE = {"conv_dim": (6, 10), "conv_stride": (3, 2), "conv_kernel": (5, 3)}
_WAVE |= {"num_conv_pos_embeddings": 6, "num_conv_pos_embedding_groups": 2}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_WINDOWS = {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 2}
_BACKBONE = {"model_type": "resnet", "embedding_size": 4, "layer_type": "basic", **_STAGES}
_BACKBONE |= {"out_features": ["stage1", "stage2"]}
_DETECTOR = {"backbone_config": _BACKBONE, "num_queries": 3}

ARCHITECTURES: dict[str, dict[str, tuple[Callable[[], Batch], dict[str, Any]]]] = {
    "text": {
        "AlbertForMaskedLM": (text, {}),
        "BartForConditionalGeneration": (text, {}),
        "BloomForCausalLM": (text, {}),
        "CohereForCausalLM": (text, {}),
        "DebertaV2ForMaskedLM": (text, {"relative_attention": True, "position_buckets": 4}),
        "FalconForCausalLM": (text, {"alibi": True}),
        "FNetForMaskedLM": (unmasked, {}),
        "Gemma3ForCausalLM": (text, {}),
        "GPT2LMHeadModel": (text, {}),
        "GPTNeoXForCausalLM": (text, {}),
        "LongformerForMaskedLM": (text, {"attention_window": 4, "sep_token_id": 2}),
        "ModernBertForMaskedLM": (text, {"cls_token_id": 1, "sep_token_id": 2}),
        "OPTForCausalLM": (text, {}),
        "Phi3ForCausalLM": (text, {}),
        "Qwen3ForCausalLM": (text, {}),
        "RobertaForMaskedLM": (text, {}),
        "T5ForConditionalGeneration": (text, {"decoder_start_token_id": 0}),
        "XLNetLMHeadModel": (text, {"d_head": 8}),
    },
    "experts": {
        "DeepseekV2ForCausalLM": (text, _LATENT | {"num_experts_per_tok": 2}),
        "DeepseekV3ForCausalLM": (text, _LATENT),
        "GptOssForCausalLM": (text, {}),
        "GraniteMoeForCausalLM": (text, {}),
        "Llama4ForCausalLM": (text, {"intermediate_size_mlp": INNER}),
        "MixtralForCausalLM": (text, {"output_router_logits": True}),
        "OlmoeForCausalLM": (text, {}),
        "PhimoeForCausalLM": (text, {}),
        "Qwen2MoeForCausalLM": (text, {}),
    },
    "state spaces": {
        "BambaForCausalLM": (text, _SCAN | {"num_hidden_layers": 2, "attn_layer_indices": [1]}),
        "FalconMambaForCausalLM": (text, {"intermediate_size": 32, "time_step_rank": 2}),
        "JambaForCausalLM": (
            text,
            {"mamba_dt_rank": 2, "num_hidden_layers": 2, "attn_layer_offset": 1},
        ),
        "Mamba2ForCausalLM": (text, {"num_heads": 4, "n_groups": 2, "chunk_size": 4}),
        "Qwen3NextForCausalLM": (text, _DELTA),
        "RecurrentGemmaForCausalLM": (text, {"lru_width": WIDTH, "num_hidden_layers": 3}),
        "RwkvForCausalLM": (
            unmasked,
            {"num_hidden_layers": 2, "rescale_every": 0, "use_cache": False},
        ),
    },
    "vision": {
        "BeitForImageClassification": (pictures, {"use_relative_position_bias": True}),
        "CLIPModel": (captions, {}),
        "ConvNextForImageClassification": (pictures, _STAGES | {"num_stages": 2}),
        "DeformableDetrModel": (pixels, _DETECTOR | {"d_model": 32, "num_feature_levels": 2}),
        "DetrModel": (pixels, _DETECTOR),
        "Dinov2ForImageClassification": (pictures, {"image_size": 24}),
        "PoolFormerForImageClassification": (pictures, _STAGES | {"num_encoder_blocks": 2}),
        "RegNetForImageClassification": (pictures, _STAGES | {"groups_width": 4}),
        "SegformerForSemanticSegmentation": (
            regions,
            _STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [2, 1]},
        ),
        "SiglipModel": (captions, {}),
        "Swinv2ForImageClassification": (pictures, _WINDOWS),
        "VideoMAEForVideoClassification": (clips, {"num_frames": 2}),
    },
    "audio": {
        "ASTModel": (
            signal("input_values", 14, 12),
            {"max_length": 14, "num_mel_bins": 12, "frequency_stride": 3, "time_stride": 3},
        ),
        "DacModel": (
            signal("input_values", 1, 24),
            {"encoder_hidden_size": 2, "downsampling_ratios": [2], "hidden_size": 4}
            | {"n_codebooks": 2, "codebook_size": 8, "codebook_dim": 3},
        ),
        "HubertForCTC": (transcribed("input_values", 95), _WAVE),
        "MoonshineForConditionalGeneration": (
            transcribed("input_values", 1400),
            {f"{half}_num_hidden_layers": 1 for half in ("encoder", "decoder")}
            | {f"{half}_num_attention_heads": 2 for half in ("encoder", "decoder")}
            | {f"{half}_num_key_value_heads": 2 for half in ("encoder", "decoder")},
        ),
        "Speech2TextForConditionalGeneration": (
            transcribed("input_features", 14, 5),
            {"input_feat_per_channel": 5, "conv_channels": 8, "max_source_positions": 16},
        ),
        "Wav2Vec2ConformerForCTC": (transcribed("input_values", 95), _WAVE),
        "WavLMForCTC": (transcribed("input_values", 95), _WAVE),
        "WhisperForConditionalGeneration": (
            transcribed("input_features", 10, 26),
            {"num_mel_bins": 10, "max_source_positions": 13},
        ),
    },
}


def _shrunk(config: Any) -> dict[str, Any]:
    given = config.to_dict()
    own = {config.attribute_map.get(name, name): value for name, value in SMALL.items()}
    parts = {
        name: getattr(config, name) for name in ("text_config", "vision_config") if name in given
    }
    found = {name: value for name, value in own.items() if name in given}
    return found | {name: _shrunk(part) for name, part in parts.items()}


def build(area: str, name: str) -> tuple[nn.Module, Batch]:
    """A model on the CPU in float32, and its batch."""
    torch.manual_seed(0)
    (batch, own), model = ARCHITECTURES[area][name], getattr(transformers, name)
    return model(model.config_class(**_shrunk(model.config_class()) | own)), batch()
