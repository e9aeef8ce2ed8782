"""Checks that transformers or vLLM reads what `keel quantize` writes, on a tiny model of random weights.

Keel expands the folder and computes in fp32. The reader must be near that, beside what quantizing itself changes.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEXT = "The harbour was quiet when the ship came back, and the captain walked up the hill to see who had waited. " * 2
# As shares of what quantizing changes. A reader of FP8 may also round its activations to FP8, which changes as much.
LIMITS = {"int4": 0.25, "fp8": 1.5}

SIZES = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
COMMON = SIZES | HEADS | {"max_position_embeddings": 512, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
# Every expert is chosen, because one changed choice would swamp all other errors.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 192}
QWEN35 = COMMON | {"head_dim": 256, "layer_types": ["linear_attention", "full_attention"]}
TOWER = {"hidden_size": 64, "intermediate_size": 64, "depth": 1, "num_heads": 1, "out_hidden_size": 256}
PIXTRAL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
GEMMA4 = COMMON | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"global_head_dim": 64, "hidden_size_per_layer_input": 0}
SMALL_GEMMA = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 256}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    # Its MLP's width is no multiple of 128, so the folder has groups of 64.
    "llama": ("LlamaForCausalLM", COMMON | {"intermediate_size": 576, "tie_word_embeddings": True}),
    "gemma2": ("Gemma2ForCausalLM", COMMON),
    "gemma4": ("Gemma4ForCausalLM", GEMMA4 | SMALL_GEMMA),
    "gemma4-moe": ("Gemma4ForCausalLM", GEMMA4 | GEMMA_EXPERTS),
    "mistral3": ("Mistral3ForConditionalGeneration", {"text_config": COMMON, "vision_config": PIXTRAL}),
    "phi3": ("Phi3ForCausalLM", COMMON),
    "qwen3-moe": ("Qwen3MoeForCausalLM", COMMON | EXPERTS),
    "qwen3.5": ("Qwen3_5ForConditionalGeneration", {"text_config": QWEN35, "vision_config": TOWER}),
    "qwen3.5-moe": ("Qwen3_5MoeForConditionalGeneration", {"text_config": QWEN35 | EXPERTS, "vision_config": TOWER}),
    "smollm3": ("SmolLM3ForCausalLM", COMMON),
}


def save_original(name: str, folder: Path) -> None:
    architecture, settings = MODELS[name]
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**settings))
    for key, weight in model.state_dict().items():
        if weight.ndim > 1:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        elif name.startswith("gemma4") and "q_norm" in key:
            weight.fill_(len(weight) ** -0.5)  # It leaves the scaling of its scores to these gains.
    model.bfloat16().save_pretrained(folder)
    if name == "gemma4":
        add_spare_keys(folder / "model.safetensors")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def add_spare_keys(file: Path) -> None:
    """Published files keep the keys and values of layers that share a cache."""
    stored = {key: value.clone() for key, value in load_file(file).items()}
    for layer in (2, 3):
        for part in ("k_proj", "v_proj", "k_norm"):
            owner = stored[f"model.layers.{layer - 2}.self_attn.{part}.weight"]
            stored[f"model.layers.{layer}.self_attn.{part}.weight"] = owner.clone()
    save_file(stored, file, {"format": "pt"})


def in_transformers(folder: Path, ids: list[int]) -> torch.Tensor:
    kind = getattr(transformers, json.loads((folder / "config.json").read_bytes())["architectures"][0])
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"]:
        raise SystemExit(f"transformers left out {', '.join(sorted(report['missing_keys']))}")
    tokens = torch.tensor(ids)
    table: torch.Tensor = model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(-1)
    return table.gather(1, tokens[1:, None])[:, 0]


def in_vllm(folder: Path, ids: list[int]) -> torch.Tensor:
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    from vllm import LLM, SamplingParams

    small = {"max_num_seqs": 2, "gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 1 << 28}
    model = LLM(str(folder), enforce_eager=True, skip_tokenizer_init=True, language_model_only=True, **small)
    settings = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    tables = model.generate({"prompt_token_ids": ids}, settings)[0].prompt_logprobs
    return torch.tensor([table[token].logprob for table, token in zip(tables[1:], ids[1:], strict=True)])


def in_keel(keel: Path, folder: Path) -> tuple[list[int], torch.Tensor]:
    command: list[str | Path] = [keel, "score", folder, "--file", "-", "--device", "cpu", "--weights", "fp32", "--json"]
    scored = json.loads(subprocess.run(command, input=TEXT.encode(), stdout=subprocess.PIPE, check=True).stdout)
    return scored["ids"], torch.tensor(scored["logProbs"])


def main() -> None:
    readers = {"transformers": in_transformers, "vllm": in_vllm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keel", type=Path)
    parser.add_argument("reader", choices=readers)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("weights", choices=LIMITS)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory(prefix="keel-readers-") as scratch:
        original, folder = Path(scratch) / "original", Path(scratch) / "quantized"
        save_original(options.model, original)
        subprocess.run(
            [options.keel, "quantize", original, "--weights", options.weights, "--output", folder], check=True
        )
        (ids, own), (_, plain) = in_keel(options.keel, folder), in_keel(options.keel, original)
        share = float((readers[options.reader](folder, ids) - own).norm() / (plain - own).norm())
    print(f"{options.reader} differs from Keel by {share:.3f} of what quantizing changes")
    if not share <= LIMITS[options.weights]:
        raise SystemExit(f"that is over the limit of {LIMITS[options.weights]}")


if __name__ == "__main__":
    main()
