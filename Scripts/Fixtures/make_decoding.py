"""Writes Tests/Data/Decoding/cases.json: what transformers generates from keel-tiny under each decoding setting.

Needs torch and transformers 5.
"""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList

ROOT = Path(__file__).resolve().parents[2]
MODEL = ROOT / "Models/keel-tiny"
PROMPT = "It was a fine morning"
TOKENS = 40
ALTERNATIVES = 20


def penalties(prompt_tokens: int, presence: float, frequency: float) -> Any:
    """OpenAI's definition, which transformers lacks."""

    def apply(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        counts = torch.bincount(ids[0, prompt_tokens:], minlength=scores.shape[1])
        return scores - frequency * counts - presence * (counts > 0)

    return apply


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    length = prompt.shape[1]

    def generate(settings: dict[str, Any]) -> dict[str, Any]:
        own = dict(settings)
        extra = penalties(length, own.pop("presence_penalty", 0), own.pop("frequency_penalty", 0))
        output = model.generate(
            prompt,
            max_new_tokens=TOKENS,
            tokenizer=tokenizer,
            logits_processor=LogitsProcessorList([extra]),
            output_logits=True,
            return_dict_in_generate=True,
            **own,
        )
        ids = output.sequences[0, length:]
        log_probs = torch.cat(output.logits).double().log_softmax(-1)
        first = log_probs[0].topk(ALTERNATIVES)
        return {
            "settings": settings,
            "ids": ids.tolist(),
            "logProbs": [round(value, 5) for value in log_probs[range(len(ids)), ids].tolist()],
            "firstIds": first.indices.tolist(),
            "firstLogProbs": [round(value, 5) for value in first.values.tolist()],
        }

    plain = generate({})
    ids = plain["ids"]
    end = {"eos_token_id": ids[3]}
    settings: list[dict[str, Any]] = [
        {"suppress_tokens": [ids[0], ids[2], 5000]},
        {"begin_suppress_tokens": [ids[0]]},
        {"bad_words_ids": [ids[2:5], [ids[7]]]},
        {"bad_words_ids": [[ids[3]], [ids[0]]]} | end,
        {"sequence_bias": [[ids[1:3], -4.0], [[300], 5.5], [[ids[0], 300], 1.0]]},
        {"sequence_bias": [[[ids[0]], 3.0], [[300], 6.0]], "repetition_penalty": 1.6},
        {"min_new_tokens": 12} | end,
        {"min_length": length + 4} | end,
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2},
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.7, "presence_penalty": -0.3, "repetition_penalty": 1.1},
    ]
    cases = [generate(each) for each in settings]
    assert all(case["ids"] != ids[: len(case["ids"])] for case in cases)
    for case in cases:
        del case["firstIds"], case["firstLogProbs"]
    stopped = generate({"stop_strings": ["never seen", "ng lad"]})
    result = {
        "prompt": PROMPT,
        "promptIds": prompt[0].tolist(),
        "text": tokenizer.decode(ids),
        "plain": plain,
        "stoppedIds": stopped["ids"],
        "cases": cases,
    }
    path = ROOT / "Tests/Data/Decoding/cases.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(result) + "\n")


if __name__ == "__main__":
    main()
