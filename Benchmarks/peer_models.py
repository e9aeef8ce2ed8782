"""The transformers models that Keel is measured against."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel
from transformers.utils import logging

logging.disable_progress_bar()

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

# Llama-3.2-1B and Llama-3.1-8B.
SHAPES = {
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "tie_word_embeddings": False},
}
ROTARY_FACTORS = {"1b": 32.0, "8b": 8.0}


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def random_llama(shape: str, device: str) -> PreTrainedModel:
    """In bf16, with its weights drawn on the device, which spares a GPU run minutes of work on the host."""
    config = LlamaConfig(
        vocab_size=128256,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        bos_token_id=128000,
        eos_token_id=128001,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": ROTARY_FACTORS[shape],
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        **SHAPES[shape],
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in model.parameters():
        # Gains of exactly one would hide a norm that ignored them.
        if weight.ndim == 1:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return model.eval()


def load_model(source: str | Path, weights: str, device: str) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(source, dtype=DTYPES[weights]).to(device)
