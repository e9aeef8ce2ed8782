"""A published model of each family at its full width, with a few of its layers and part of its vocabulary."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

VOCABULARY = 32768
SLIDING, FULL = "sliding_attention", "full_attention"


def shape(family: str, width: int, inner: int, heads: tuple[int, int, int], **rest: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 4}
    attention = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "head_dim": heads[2]}
    return {"model_type": family} | sizes | attention | rest


def gemma4(width: int, inner: int, heads: int, kv_heads: int, **rest: Any) -> dict[str, Any]:
    common = {"layer_types": [SLIDING, FULL] * 2, "final_logit_softcapping": 30.0, "hidden_size_per_layer_input": 0}
    return shape("gemma4_text", width, inner, (heads, kv_heads, 256), **(common | rest))


LARGE_GEMMA = {"attention_k_eq_v": True, "sliding_window": 1024}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0] * 48,
    "long_factor": [1.085**pair for pair in range(48)],
}
SHAPES = {
    "gemma-2-9b": shape("gemma2", 3584, 14336, (16, 8, 256)),
    "gemma-4-e2b": gemma4(1536, 6144, 8, 1, num_kv_shared_layers=2, use_double_wide_mlp=True)
    | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": VOCABULARY},
    "gemma-4-26b-a4b": gemma4(2816, 2112, 16, 8, num_global_key_value_heads=2, **LARGE_GEMMA)
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
    | {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]},
    "gemma-4-31b": gemma4(5376, 21504, 32, 16, num_global_key_value_heads=4, **LARGE_GEMMA)
    | {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]},
    "gpt-oss-20b": shape("gpt_oss", 2880, 2880, (64, 8, 64), num_local_experts=32, num_hidden_layers=2),
    "ministral-3-8b": shape("ministral3", 4096, 14336, (32, 8, 128)),
    "phi-3-mini": shape("phi3", 3072, 8192, (32, 32, 96), sliding_window=2047),
    "phi-4-mini": shape("phi3", 3072, 8192, (24, 8, 128), rope_parameters=LONG_ROPE, max_position_embeddings=131072),
    "qwen3-30b-a3b": shape("qwen3_moe", 2048, 6144, (32, 4, 128), norm_topk_prob=True, num_hidden_layers=2),
    "qwen3.5-9b": shape("qwen3_5_text", 4096, 12288, (16, 4, 256)),
    "qwen3.5-35b-a3b": shape("qwen3_5_moe_text", 2048, 512, (16, 2, 256), num_hidden_layers=2)
    | {"full_attention_interval": 2},
    "smollm3-3b": shape("smollm3", 2048, 11008, (16, 4, 128)),
}


def random_model(name: str, device: str) -> PreTrainedModel:
    """In bf16, with the plain PyTorch forms of attention and of experts."""
    config = AutoConfig.for_model(
        **SHAPES[name], vocab_size=VOCABULARY, pad_token_id=None, bos_token_id=None, eos_token_id=None
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="eager", experts_implementation="eager"
        )
    for key, weight in model.state_dict().items():
        if key.endswith("A_log"):
            weight.uniform_(-5, 0)  # A fresh DeltaNet forgets all but the last few tokens.
        elif key.endswith("bias"):
            weight.normal_(0, 0.1)
        elif weight.ndim == 1:
            weight += torch.empty_like(weight).uniform_(-0.5, 0.5)
        if config.model_type == "gemma4_text" and "k_norm" in key:
            weight *= 2 / len(weight) ** 0.5  # It leaves the scaling of its scores to these gains.
    return model.eval()
