"""Writes Tests/Data/Training: the losses of twenty steps on the tiny models, by PyTorch alone and with PEFT's LoRA.

Needs torch, transformers 5 and peft.
"""

import json
import random
from pathlib import Path
from typing import Any

import torch
from make_families import load as load_decoder
from peft import LoraConfig, get_peft_model
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, get_cosine_schedule_with_warmup
from transformers.utils import logging

DATA = Path(__file__).resolve().parents[2] / "Tests/Data"
DECODERS = ["gemma3", "gpt2", "llama", "llama-tied-biased", "mistral", "opt", "qwen2", "qwen3"]
DECODERS += ["gemma2", "gemma4", "gemma4-unified", "mistral3", "phi3", "qwen3.5", "smollm3"]
# Only their attention is trained, with a LoRA.
WITH_EXPERTS = ["gemma4-moe", "gpt-oss", "qwen3-moe", "qwen3.5-moe"]
# Each with the modules of its head.
CLASSIFIERS = {
    "bert-classifier": ["classifier", "pooler.dense"],
    "Text/distilbert": ["classifier", "pre_classifier"],
    "Text/modernbert": ["classifier", "head"],
    "Text/roberta": ["classifier"],
}
STEPS = 20
RANK = 3
# The longest pass every model's sliding window.
LENGTHS = [[78, 5, 12], [9, 40], [2, 17, 30, 6]]


def make_batches() -> list[list[dict[str, Any]]]:
    draw = random.Random(0)
    return [
        [
            {
                "ids": [draw.randrange(4, 70) for _ in range(length)],
                "firstLearnt": draw.randrange(1, length // 2 + 1),
                "label": draw.randrange(2),
                "score": draw.randrange(5) / 4,
            }
            for length in lengths
        ]
        for lengths in LENGTHS
    ]


def loss_of(model: Any, batch: list[dict[str, Any]], problem: str) -> torch.Tensor:
    """Each example runs alone, so none can attend to another."""
    terms = []
    for example in batch:
        ids = torch.tensor(example["ids"])
        logits = model(input_ids=ids[None]).logits[0]
        first = example["firstLearnt"]
        if problem == "tokens":
            terms.append(functional.cross_entropy(logits[first - 1 : -1], ids[first:], reduction="none"))
        elif problem == "single_label_classification":
            terms.append(functional.cross_entropy(logits, torch.tensor(example["label"]))[None])
        else:
            loss = functional.mse_loss if problem == "regression" else functional.binary_cross_entropy_with_logits
            terms.append(loss(logits, torch.full_like(logits, example["score"]), reduction="none"))
    return torch.cat(terms).mean()


def train(model: Any, batches: list[list[dict[str, Any]]], problem: str) -> list[float]:
    model.eval()  # No dropout.
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=2e-3, weight_decay=0.1)
    schedule = get_cosine_schedule_with_warmup(optimizer, 3, STEPS)
    losses = []
    for step in range(STEPS):
        loss = loss_of(model, batches[step % len(batches)], problem)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 6))
    return losses


def adapt(model: Any, name: str) -> tuple[Any, dict[str, int]]:
    """Also gives the inputs of each adapted layer. Every A starts from a formula that the tests repeat."""
    layers = [
        layer
        for layer, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
        and any(part.isdigit() for part in layer.split("."))
        and not any(tower in layer for tower in ("vision", "visual"))
        and (name not in WITH_EXPERTS or "_attn." in layer)
    ]
    config = LoraConfig(r=RANK, lora_alpha=5, target_modules=layers, modules_to_save=CLASSIFIERS.get(name))
    config.fan_in_fan_out = name == "gpt2"
    adapted = get_peft_model(model, config)
    inputs = {}
    for layer in layers:
        matrix = model.get_submodule(layer).lora_A["default"].weight
        stored = layer.replace("model.language_model", "language_model.model") if name == "mistral3" else layer
        matrix.data = (((torch.arange(matrix.numel()) * 7 + len(stored)) % 23 - 11) / 50).view_as(matrix)
        inputs[stored] = matrix.shape[1]
    return adapted, inputs


def load(name: str) -> Any:
    folder = DATA / "Models" / name
    if name not in CLASSIFIERS:
        return load_decoder(folder)
    return AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def main() -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    batches = make_batches()
    runs: list[dict[str, Any]] = []
    for name in [*DECODERS, *WITH_EXPERTS, *CLASSIFIERS]:
        problem = "single_label_classification" if name in CLASSIFIERS else "tokens"
        # Trained whole, gemma4's losses move by more than the tests allow if its weights change in their last bit.
        if name not in (*WITH_EXPERTS, "gemma4"):
            runs.append({"model": name, "problem": problem, "losses": train(load(name), batches, problem)})
        adapted, inputs = adapt(load(name), name)
        runs.append({"model": name, "problem": problem, "losses": train(adapted, batches, problem), "lora": inputs})
    for problem in ("regression", "multi_label_classification"):
        name = "bert-classifier"
        runs.append({"model": name, "problem": problem, "losses": train(load(name), batches, problem)})

    (DATA / "Training").mkdir(exist_ok=True)
    lines = ",\n".join(json.dumps(run) for run in runs)
    (DATA / "Training/losses.json").write_text(f'{{"batches": {json.dumps(batches)},\n"runs": [\n{lines}]}}\n')


if __name__ == "__main__":
    main()
