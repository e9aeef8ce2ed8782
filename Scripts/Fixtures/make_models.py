"""Writes Tests/Data/Models: tiny random models, and what transformers computes with them and with learnt ones.

Needs torch and transformers 5.
"""

import argparse
import copy
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import logging

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "Tests/Data/Models"

GREEDY_LENGTH = 24
CANDIDATE_PROMPTS = 256


@dataclass(frozen=True)
class RandomModel:
    family: str
    shape: dict[str, Any]
    # Settings that differ from the family's defaults. Each is checked to change the output.
    options: dict[str, Any]
    shard_size: str = "1GB"
    stored: torch.dtype = torch.float32
    length: int = 150
    prompt_length: int = 70


def llama_shape(vocabulary: int, width: int, inner: int, heads: int, kv_heads: int, head_size: int) -> dict[str, int]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": 2,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": 320,
    }


def windowed(family: str, shape: dict[str, Any], options: dict[str, Any]) -> RandomModel:
    """With a text long enough for the cache of a sliding layer to go round."""
    longer = shape | {"max_position_embeddings": 768}
    return RandomModel(family, longer, options, stored=torch.bfloat16, length=420, prompt_length=305)


RANDOM_MODELS = {
    "llama": RandomModel(
        "llama",
        llama_shape(vocabulary=96, width=48, inner=56, heads=6, kv_heads=2, head_size=32),
        {"rms_norm_eps": 0.02, "rope_parameters": {"rope_type": "default", "rope_theta": 2000.0}},
        shard_size="120KB",
    ),
    "llama-tied-biased": RandomModel(
        "llama",
        llama_shape(vocabulary=101, width=30, inner=45, heads=3, kv_heads=3, head_size=24)
        | {"tie_word_embeddings": True},
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0},
        },
    ),
    "llama-wide-heads": RandomModel(
        "llama",
        llama_shape(vocabulary=70, width=24, inner=20, heads=4, kv_heads=2, head_size=16),
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}},
        stored=torch.bfloat16,
        length=64,
        prompt_length=40,
    ),
    "llama3": RandomModel(
        "llama",
        llama_shape(vocabulary=80, width=32, inner=40, heads=4, kv_heads=1, head_size=64),
        {
            # Of the 32 frequencies, 6 are kept, 5 are blended and the rest are slowed.
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 10000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 128,
            }
        },
    ),
    "mistral": windowed(
        "mistral",
        llama_shape(vocabulary=90, width=40, inner=52, heads=6, kv_heads=3, head_size=64),
        {"sliding_window": 70},
    ),
    "qwen2": windowed(
        "qwen2",
        llama_shape(vocabulary=84, width=44, inner=36, heads=7, kv_heads=1, head_size=32),
        {
            "use_sliding_window": True,
            "sliding_window": 9,
            "max_window_layers": 1,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 5000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 192,
            },
        },
    ),
    "qwen3": windowed(
        "qwen3",
        llama_shape(vocabulary=77, width=24, inner=50, heads=4, kv_heads=2, head_size=128) | {"num_hidden_layers": 3},
        {
            "attention_bias": True,
            "use_sliding_window": True,
            "sliding_window": 64,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 10000.0,
                "factor": 3.0,
                "original_max_position_embeddings": 256,
                "attention_factor": 0.9,
                "beta_fast": 12.0,
                "beta_slow": 2.0,
                "truncate": False,
            },
        },
    ),
    "gemma3": windowed(
        "gemma3_text",
        llama_shape(vocabulary=93, width=40, inner=34, heads=2, kv_heads=1, head_size=256) | {"num_hidden_layers": 3},
        {
            "sliding_window": 33,
            "sliding_window_pattern": 2,
            "query_pre_attn_scalar": 150,
            "rope_theta": 30000.0,
            "rope_local_base_freq": 800.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gpt2": RandomModel(
        "gpt2",
        {"vocab_size": 88, "n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 256},
        {"layer_norm_epsilon": 0.02},
    ),
    "gpt2-options": RandomModel(
        "gpt2",
        {"vocab_size": 75, "n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 260, "n_inner": 44},
        {"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False, "activation_function": "gelu"},
    ),
    # For Samples/Family.
    "opt": RandomModel(
        "opt",
        {"vocab_size": 83, "hidden_size": 96, "ffn_dim": 52, "num_hidden_layers": 2, "num_attention_heads": 3}
        | {"max_position_embeddings": 270},
        {"activation_function": "gelu"},
        stored=torch.bfloat16,
    ),
}

LEARNT_MODELS = {
    "keel-tiny": "Models/keel-tiny",
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
LEARNT_PROMPT = "When the ship came back into the harbour, the captain"
LEARNT_GREEDY_LENGTH = 32
LEARNT_PENALTY = 1.3
LEARNT_TEXT = (
    "The keel is the first timber that a shipwright lays, and every other part of the hull is measured from it. "
    "If it is set down crooked, no amount of care with the planks will make the boat run straight. In the yard at "
    "Ålesund they chose the oak in winter, let it dry for 3 years, and would not begin until the owner had paid "
    "€1,250 of the price.\n\n"
    "“You can't hurry it,” the foreman said, as he walked from the café to the slipway with his hands in his "
    "pockets. “I have seen people try, and I've seen what the sea did to them afterwards.” His apprentice, who had "
    "come from 長崎 to learn the trade, wrote this down in a small book, beside a note that the stem should lean "
    "forward by about 12°. By the end of the summer the book was full, the frames were standing, and the whole "
    "village had come down to the water to see her launched ⛵."
)


def load(source: str | Path, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(source, dtype=dtype)


def log_probs(model: PreTrainedModel, ids: torch.Tensor) -> torch.Tensor:
    logits = model(ids[None], use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def scores(source: str | Path, ids: torch.Tensor, load: Callable[..., PreTrainedModel] = load) -> dict[str, Any]:
    exact = log_probs(load(source), ids)

    def error(dtype: torch.dtype) -> float:
        return round(float((log_probs(load(source, dtype), ids) - exact).square().mean().sqrt()), 6)

    return {
        "ids": ids.tolist(),
        "logProbs": [round(value, 6) for value in exact.tolist()],
        "bf16Error": error(torch.bfloat16),
        "fp16Error": error(torch.float16),
    }


def continue_greedily(model: PreTrainedModel, prompts: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The new ids of each prompt, and the narrowest lead that one of them had; zero if a stop id is among them."""
    tokens, cache, chosen, leads = prompts, None, [], []
    for _ in range(count):
        output = model(tokens, past_key_values=cache, logits_to_keep=1)
        best = output.logits[:, -1].topk(2)
        tokens, cache = best.indices[:, :1], output.past_key_values
        chosen.append(tokens)
        leads.append(best.values[:, 0] - best.values[:, 1])
    ids = torch.cat(chosen, 1)
    stops = torch.isin(ids, torch.tensor(model.generation_config.eos_token_id)).any(1)
    return ids, torch.stack(leads).amin(0) * ~stops


def randomize(model: PreTrainedModel) -> None:
    """Scales the weights so that attention is sharp and every tensor shapes the output, unlike a fresh model's."""
    is_gpt2 = model.config.model_type == "gpt2"
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.normal_(0, 0.15)
        elif weight.ndim == 1:
            # With only positive gains, a model with tied embeddings does little but repeat its last token.
            weight.uniform_(0.5, 1.5).mul_(torch.randn_like(weight).sign())
        elif any(table in name for table in ("embed_tokens", "lm_head", "wte", "wpe", "embed_positions")):
            weight.normal_(0, 0.5)
        else:
            inputs = weight.shape[0 if is_gpt2 else 1]
            gain = 1.4 if any(part in name for part in ("q_proj", "k_proj", "c_attn", "mlp")) else 0.7
            weight.normal_(0, gain / inputs**0.5)
        if name.startswith(("model.norm", "transformer.ln_f", "model.decoder.final_layer_norm")):
            # Gives the logits a deviation of about 2.
            weight *= 4 / len(weight) ** 0.5
        if model.config.model_type == "gemma3_text":
            # Its embeddings are enlarged by the root of the width, and it adds one to each gain.
            weight *= 0.25 if "embed_tokens" in name else 4 if name.startswith("model.norm") else 1
            weight -= 1 if "norm" in name else 0
        # One file then serves every element type, with no rounding of weights to blur the comparison.
        weight.copy_(weight.bfloat16())


def build(case: RandomModel, options: dict[str, Any]) -> PreTrainedModel:
    last_id = case.shape["vocab_size"] - 1
    config = AutoConfig.for_model(
        case.family, bos_token_id=last_id, eos_token_id=last_id, **case.shape, **copy.deepcopy(options)
    )
    return AutoModelForCausalLM.from_config(config).eval()


def check_options_matter(case: RandomModel, model: PreTrainedModel, ids: torch.Tensor) -> None:
    for option in case.options:
        # Qwen cannot name sliding layers once it has no window.
        dropped = {option, "layer_types"} if option == "use_sliding_window" else {option}
        without = build(case, {key: value for key, value in case.options.items() if key not in dropped})
        without.load_state_dict(model.state_dict(), strict=False)
        change = float((log_probs(without, ids) - log_probs(model, ids)).abs().max())
        print(f"  {option} moves a log-probability by {change:.4f}")
        # The two forms of GELU never differ by much.
        if change < (1e-3 if option == "activation_function" else 0.1):
            raise SystemExit(f"{option} changes too little to be tested")


def write_json(path: Path, fields: dict[str, Any]) -> None:
    lines = (f'  "{key}": {json.dumps(value, ensure_ascii=False)}' for key, value in fields.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    print(f"  bf16 error {fields['bf16Error']}, fp16 error {fields['fp16Error']}")


def draw(case: RandomModel, model: PreTrainedModel) -> tuple[torch.Tensor, torch.Tensor]:
    """Draws weights and ids until a greedy continuation is varied and safe from rounding; most fall into a loop."""
    for _ in range(200):
        randomize(model)
        candidates = torch.randint(model.config.vocab_size, (CANDIDATE_PROMPTS, case.length))
        greedy, leads = continue_greedily(model, candidates[:, : case.prompt_length], GREEDY_LENGTH)
        leads *= torch.tensor([len(set(ids)) >= GREEDY_LENGTH // 2 for ids in greedy.tolist()])
        best = int(leads.argmax())
        if leads[best] >= 0.15:
            print(f"  narrowest greedy lead {leads[best]:.3f}")
            return candidates[best], greedy[best]
    raise SystemExit("no prompt has a clear greedy continuation")


def make_random(name: str, case: RandomModel) -> None:
    torch.manual_seed(0)
    model = build(case, case.options)
    ids, greedy = draw(case, model)
    check_options_matter(case, model, ids)

    folder = DATA / name
    shutil.rmtree(folder, ignore_errors=True)
    model.to(case.stored).save_pretrained(folder, max_shard_size=case.shard_size)
    continuation = {"promptLength": case.prompt_length, "greedy": greedy.tolist()}
    write_json(folder / "expected.json", scores(folder, ids) | continuation)


def make_learnt(name: str, model: str) -> None:
    source = ROOT / model if (ROOT / model).is_dir() else model
    tokenizer = AutoTokenizer.from_pretrained(source)
    prompt = tokenizer.encode(LEARNT_PROMPT)
    greedy, leads = continue_greedily(load(source), torch.tensor([prompt]), LEARNT_GREEDY_LENGTH)
    print(f"  narrowest greedy lead {leads[0]:.3f}")
    if leads[0] < 0.005:
        raise SystemExit("the greedy continuation stops, or is too close to call in fp32")

    penalised = load(source).generate(
        torch.tensor([prompt]), do_sample=False, repetition_penalty=LEARNT_PENALTY, max_new_tokens=LEARNT_GREEDY_LENGTH
    )
    text = tokenizer.decode(greedy[0], clean_up_tokenization_spaces=False)
    write_json(
        DATA / "Learnt" / f"{name}.json",
        {"model": model, "text": LEARNT_TEXT}
        | scores(source, torch.tensor(tokenizer.encode(LEARNT_TEXT)))
        | {"prompt": LEARNT_PROMPT, "promptIds": prompt, "greedy": greedy[0].tolist(), "greedyText": text}
        | {"penalty": LEARNT_PENALTY, "penalised": penalised[0, len(prompt) :].tolist()},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="PREFIX", help="such as llama, or Learnt/gpt2")
    prefix = parser.parse_args().only
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for name, case in RANDOM_MODELS.items():
        if name.startswith(prefix):
            print(name)
            make_random(name, case)
    for name, model in LEARNT_MODELS.items():
        if f"Learnt/{name}".startswith(prefix):
            print(f"Learnt/{name}")
            make_learnt(name, model)


if __name__ == "__main__":
    main()
