"""The tiny models of make_families.py. A model's sizes differ, so that none can stand in for another."""

from dataclasses import dataclass, field
from typing import Any

Settings = dict[str, Any]


@dataclass(frozen=True)
class TinyModel:
    architecture: str
    config: Settings
    prompt_length: int = 70
    length: int = 110
    # What the published config.json says in other words than transformers now writes, as a JSON merge patch.
    published: Settings = field(default_factory=dict)
    # Tensors that published checkpoints have and transformers has no use for, with their shapes.
    unused: dict[str, tuple[int, ...]] = field(default_factory=dict)


def sizes(vocabulary: int, width: int, inner: int, layers: int, heads: tuple[int, int, int]) -> Settings:
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
        "max_position_embeddings": 320,
        "pad_token_id": 0,
        "bos_token_id": vocabulary - 1,
        "eos_token_id": vocabulary - 1,
    }


def factors(pairs: int, last: float) -> list[float]:
    return [round(last ** (pair / (pairs - 1)), 3) for pair in range(pairs)]


def delta_net(key_heads: int, value_heads: int, key_size: int, value_size: int, taps: int) -> Settings:
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_size,
        "linear_value_head_dim": value_size,
        "linear_conv_kernel_dim": taps,
    }


SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 2}
GEMMA_ROTARY = {
    SLIDING: {"rope_type": "default", "rope_theta": 800.0},
    FULL: {"rope_type": "proportional", "rope_theta": 3000.0, "partial_rotary_factor": 0.25},
}

MODELS = {
    "gemma2": TinyModel(
        "Gemma2ForCausalLM",
        sizes(91, 28, 38, 3, (2, 1, 64))
        | {"sliding_window": 21, "query_pre_attn_scalar": 20, "attn_logit_softcapping": 4.0}
        | {"final_logit_softcapping": 7.0},
        published={"layer_types": None, "rope_parameters": None, "rope_theta": 10000.0},
    ),
    "gemma4": TinyModel(
        "Gemma4ForConditionalGeneration",
        {
            "text_config": sizes(87, 24, 20, 5, (2, 1, 32))
            | {"layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL], "sliding_window": 19, "global_head_dim": 64}
            | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 9.0}
            | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 89, "rope_parameters": GEMMA_ROTARY},
            "vision_config": TOWER | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4},
        },
        published={"text_config": {"per_layer_config": None, "global_head_dim": 64}},
        unused={
            "model.language_model.layers.3.self_attn.k_proj.weight": (32, 24),
            "model.language_model.layers.3.self_attn.v_proj.weight": (32, 24),
            "model.language_model.layers.3.self_attn.k_norm.weight": (32,),
        },
    ),
    "gemma4-moe": TinyModel(
        "Gemma4ForCausalLM",
        sizes(79, 40, 28, 2, (4, 2, 32))
        | {"layer_types": [SLIDING, FULL], "sliding_window": 23, "rope_parameters": GEMMA_ROTARY}
        | {"global_head_dim": 64, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 16}
        | {"hidden_size_per_layer_input": 0},
    ),
    "gemma4-unified": TinyModel(
        "Gemma4UnifiedForCausalLM",
        sizes(74, 20, 26, 3, (4, 2, 16))
        | {"layer_types": [FULL, SLIDING, FULL], "sliding_window": 15, "num_kv_shared_layers": 1}
        | {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True},
        published={"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1},
    ),
    "gpt-oss": TinyModel(
        "GptOssForCausalLM",
        sizes(85, 32, 24, 2, (4, 1, 64))
        | {"num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 17, "swiglu_limit": 1.5},
    ),
    "mistral3": TinyModel(
        "Mistral3ForConditionalGeneration",
        {
            "text_config": sizes(82, 36, 44, 2, (3, 1, 32))
            | {
                "model_type": "ministral3",
                "rope_parameters": {"rope_type": "yarn", "rope_theta": 4000.0, "factor": 16.0, "mscale": 1.0}
                | {"mscale_all_dim": 1.0, "original_max_position_embeddings": 20, "llama_4_scaling_beta": 0.3},
            },
            "vision_config": TOWER | {"image_size": 4, "head_dim": 8},
            "tie_word_embeddings": False,
        },
    ),
    # Its greedy continuation grows past the original context.
    "phi3": TinyModel(
        "Phi3ForCausalLM",
        {key: value for key, value in sizes(76, 96, 22, 2, (3, 1, 32)).items() if key != "head_dim"}
        | {"original_max_position_embeddings": 80, "sliding_window": 47, "partial_rotary_factor": 0.75}
        | {"rope_scaling": {"type": "longrope", "short_factor": factors(12, 2), "long_factor": factors(12, 30)}},
        published={
            "rope_parameters": None,
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.75,
            "rope_scaling": {"type": "longrope", "short_factor": factors(12, 2), "long_factor": factors(12, 30)},
        },
    ),
    "qwen3-moe": TinyModel(
        "Qwen3MoeForCausalLM",
        sizes(81, 40, 30, 3, (2, 1, 64))
        | {"num_experts": 7, "num_experts_per_tok": 4, "moe_intermediate_size": 16, "norm_topk_prob": True}
        | {"mlp_only_layers": [1], "attention_bias": True},
        published={"num_local_experts": None, "num_experts": 7},
    ),
    "qwen3.5": TinyModel(
        "Qwen3_5ForConditionalGeneration",
        {
            "text_config": sizes(78, 24, 36, 3, (2, 1, 64))
            | delta_net(key_heads=2, value_heads=6, key_size=32, value_size=16, taps=4)
            | {"layer_types": [LINEAR, FULL, LINEAR], "attention_bias": True, "mtp_num_hidden_layers": 1},
            "vision_config": {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "patch_size": 2}
            | {"out_hidden_size": 24, "num_position_embeddings": 4},
        },
        unused={"mtp.fc.weight": (24, 48), "mtp.layers.0.input_layernorm.weight": (24,)},
    ),
    "qwen3.5-moe": TinyModel(
        "Qwen3_5MoeForCausalLM",
        sizes(73, 40, 1, 2, (4, 2, 32))
        | delta_net(key_heads=1, value_heads=2, key_size=16, value_size=48, taps=3)
        | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "full_attention_interval": 2}
        | {"shared_expert_intermediate_size": 20, "tie_word_embeddings": True},
        published={"layer_types": None, "full_attention_interval": 2, "intermediate_size": None},
    ),
    "smollm3": TinyModel(
        "SmolLM3ForCausalLM",
        sizes(86, 26, 34, 3, (4, 2, 16)) | {"no_rope_layer_interval": 2, "attention_bias": True, "mlp_bias": True},
    ),
}


def text(patch: Settings) -> Settings:
    return {"text_config": patch}


# JSON merge patches of a model's config.json, in which null removes a key. Each must change the model's results.
VARIANTS: dict[str, list[Settings]] = {
    "gemma2": [
        {"attn_logit_softcapping": None},
        {"final_logit_softcapping": None},
        {"query_pre_attn_scalar": None},
        {"sliding_window": 20},
        {"layer_types": [FULL, SLIDING, SLIDING]},
        {"hidden_activation": "silu"},
        {"rope_theta": 500},
    ],
    "gemma3": [{"final_logit_softcapping": 5.0}],
    "gemma4": [
        text({"final_logit_softcapping": None}),
        text({"sliding_window": 18}),
        text({"rms_norm_eps": 0.05}),
        text({"hidden_activation": "silu"}),
        text({"rope_parameters": None}),
        text({"rope_parameters": {FULL: {"partial_rotary_factor": None}}}),
        text({"rope_parameters": {FULL: {"factor": 3.0}}}),
        text({"sliding_window": None, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, SLIDING]}),
    ],
    "gemma4-moe": [{"top_k_experts": 2}, {"rms_norm_eps": 0.05}, {"hidden_activation": "silu"}],
    "gemma4-unified": [{"sliding_window": None}],
    "gpt-oss": [
        {"swiglu_limit": None},
        {"swiglu_alpha": 0.8},
        {"num_experts_per_tok": None},
        {"sliding_window": 16, "layer_types": None},
        {"layer_types": [FULL, SLIDING]},
        {"rope_parameters": {"truncate": True}},
        {"rope_parameters": None, "rms_norm_eps": 0.05},
    ],
    "llama": [
        {
            "rope_parameters": {"rope_type": "longrope", "original_max_position_embeddings": 60}
            | {"short_factor": factors(16, 2), "long_factor": factors(16, 9)}
        },
        {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.4}},
    ],
    "mistral3": [
        text({"rope_parameters": {"llama_4_scaling_beta": 0.0}}),
        text({"rope_parameters": {"rope_type": "default"}}),
        text({"rope_parameters": None}),
        text({"sliding_window": 30}),
        text({"model_type": "mistral"}),
    ],
    "phi3": [
        {"original_max_position_embeddings": 160},
        {"rope_scaling": {"attention_factor": 0.8}},
        {"rope_scaling": {"type": "su", "factor": 20.0}},
        {"rope_scaling": {"type": "yarn"}, "sliding_window": None},
        {"rope_scaling": None},
        {"rope_scaling": None, "partial_rotary_factor": None},
        {"hidden_act": "gelu"},
    ],
    "qwen3-moe": [
        {"norm_topk_prob": None},
        {"num_experts_per_tok": 1},
        {"use_sliding_window": True, "sliding_window": 25},
        {"hidden_act": "relu"},
        {"rms_norm_eps": 0.05},
    ],
    "qwen3.5": [
        text({"rope_parameters": {"partial_rotary_factor": 0.5}}),
        text({"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 80}}),
        text({"rms_norm_eps": 0.05}),
    ],
    "qwen3.5-moe": [
        {"num_experts_per_tok": 2},
        {"rope_parameters": None, "partial_rotary_factor": None, "rope_theta": 50},
    ],
    "smollm3": [
        {"no_rope_layers": [0, 1, 1]},
        {"no_rope_layers": None, "no_rope_layer_interval": None},
        {"use_sliding_window": True, "sliding_window": 12, "layer_types": None},
        {"rope_parameters": {"rope_theta": 300}},
    ],
}
