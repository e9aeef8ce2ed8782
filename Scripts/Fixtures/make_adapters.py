"""Writes Tests/Data/Adapters: random LoRA adapters for the tiny models, and what PEFT computes with each, unmerged.

Needs torch, transformers 5 and peft.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
)
from transformers.utils import logging

DATA = Path(__file__).resolve().parents[2] / "Tests/Data"
IDS = [2, 14, 15, 9, 26, 53, 58, 9, 7, 32, 38, 46, 26, 43, 3]


@dataclass(frozen=True)
class Case:
    base: str
    settings: dict[str, Any]
    added_tokens: int = 0
    labels: int | None = None


CAUSAL = {"task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 5}
CASES = {
    "plain": Case("llama", CAUSAL | {"target_modules": ["q_proj", "v_proj"]}),
    "patterns": Case(
        "llama",
        CAUSAL
        | {
            "target_modules": r".*\.(k_proj|up_proj|down_proj)",
            "exclude_modules": ["layers.1.mlp.up_proj"],
            "use_rslora": True,
            "rank_pattern": {"k_proj": 1, r"^model\.layers\.0\.mlp\.down_proj": 3},
            "alpha_pattern": {"layers.1.mlp.down_proj": 1.5},
        },
    ),
    "saved-modules": Case(
        "llama-tied-biased",
        CAUSAL
        | {
            "target_modules": ["o_proj"],
            "layers_to_transform": [1],
            "bias": "lora_only",
            "modules_to_save": ["lm_head", "post_attention_layernorm"],
        },
    ),
    "tied-embedding": Case("llama-tied-biased", CAUSAL | {"target_modules": ["embed_tokens"]}),
    "tied-head": Case("llama-tied-biased", CAUSAL | {"target_modules": ["lm_head"]}),
    "kept-tied": Case(
        "llama-tied-biased", CAUSAL | {"target_modules": ["embed_tokens", "k_proj"], "ensure_weight_tying": True}
    ),
    "kept-tied-whole": Case(
        "llama-tied-biased",
        CAUSAL | {"target_modules": ["k_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "more-tokens": Case("llama-tied-biased", CAUSAL | {"target_modules": ["v_proj"]}, added_tokens=3),
    # Only one of the two tied embeddings is saved, and the other must follow it.
    "more-tokens-once": Case("llama-tied-biased", CAUSAL | {"target_modules": ["embed_tokens"]}, added_tokens=3),
    "copied-embedding": Case(
        "llama-tied-biased", CAUSAL | {"target_modules": ["k_proj"], "modules_to_save": ["embed_tokens"]}
    ),
    # Its attention's output projection is square, so no shape shows that it is stored transposed.
    "transposed": Case("gpt2", CAUSAL | {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": False}),
    "new-labels": Case("bert-classifier", {"task_type": "SEQ_CLS", "r": 2, "target_modules": ["query"]}, labels=5),
    # These heads have two layers, and the adapter brings both.
    "roberta-labels": Case("Text/roberta", {"task_type": "SEQ_CLS", "r": 2, "target_modules": ["query"]}, labels=5),
    "distilbert-labels": Case(
        "Text/distilbert", {"task_type": "SEQ_CLS", "r": 2, "target_modules": ["q_lin"]}, labels=5
    ),
    "embedder": Case("bert", {"task_type": "FEATURE_EXTRACTION", "r": 2, "target_modules": ["value", "key"]}),
    "images": Case("vit", {"r": 2, "target_modules": ["v_proj", "projection"], "modules_to_save": ["classifier"]}),
}


def load_base(case: Case) -> Any:
    folder = DATA / "Models" / case.base
    if case.base == "bert":
        return AutoModel.from_pretrained(folder, dtype=torch.float32)
    if case.base == "vit":
        return AutoModelForImageClassification.from_pretrained(folder, dtype=torch.float32)
    if case.labels:
        return AutoModelForSequenceClassification.from_pretrained(
            folder, dtype=torch.float32, num_labels=case.labels, ignore_mismatched_sizes=True
        )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.resize_token_embeddings(model.config.vocab_size + case.added_tokens, mean_resizing=False)
    return model


def results(model: Any, case: Case) -> dict[str, Any]:
    if case.base == "vit":
        config = model.config
        height, width = config.image_size if isinstance(config.image_size, list) else [config.image_size] * 2
        pixels = (torch.arange(config.num_channels * height * width) % 23 / 11 - 1).view(1, -1, height, width)
        return {"values": model(pixel_values=pixels).logits[0].tolist()}
    ids = IDS + list(range(model.config.vocab_size - case.added_tokens, model.config.vocab_size))
    output = model(input_ids=torch.tensor([ids]))
    if case.base == "bert":
        values = torch.nn.functional.normalize(output.last_hidden_state[0].mean(0), dim=0)
    elif case.labels:
        values = output.logits[0]
    else:
        values = output.logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    return {"ids": ids, "values": values.tolist()}


def write(name: str, case: Case) -> None:
    torch.manual_seed(0)
    model = get_peft_model(load_base(case), LoraConfig(**case.settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.2 * torch.randn_like(parameter))
    folder = DATA / "Adapters" / name
    model.save_pretrained(folder, save_embedding_layers=case.added_tokens > 0 or name == "tied-head")
    (folder / "README.md").unlink()

    path = folder / "adapter_config.json"
    config = json.loads(path.read_text()) | {"base_model_name_or_path": f"keel/{case.base}"}
    path.write_text(json.dumps(config | {"fan_in_fan_out": False}, sort_keys=True) + "\n")
    expected = results(PeftModel.from_pretrained(load_base(case), folder).eval(), case)
    (folder / "expected.json").write_text(json.dumps({"base": case.base} | expected) + "\n")


def main() -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    shutil.rmtree(DATA / "Adapters", ignore_errors=True)
    with torch.no_grad():
        for name, case in CASES.items():
            write(name, case)


if __name__ == "__main__":
    main()
