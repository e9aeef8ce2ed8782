"""Writes Tests/Data/Models/Learnt/keel-tiny-windows.json: transformers' strided perplexity of a text that is longer
than the context."""

import json
import math
from typing import Any

import torch
from make_models import DATA, LEARNT_TEXT, ROOT, load, log_probs
from transformers import AutoTokenizer, PreTrainedModel

MODEL = ROOT / "Models/keel-tiny"
CONTEXT = 16
STRIDES = [8, 1, 5, 15]


def score_in_windows(model: PreTrainedModel, ids: torch.Tensor, stride: int) -> dict[str, Any]:
    """The perplexity comes from the model's own loss, with the labels of tokens that are already scored hidden."""
    scores: list[float] = []
    loss, scored = 0.0, 1
    for begin in range(0, len(ids), stride):
        window = ids[begin : begin + CONTEXT]
        new = begin + len(window) - scored
        labels = window.clone()
        labels[:-new] = -100
        loss += new * float(model(window[None], labels=labels[None]).loss)
        scores += log_probs(model, window)[-new:].tolist()
        scored += new
        if scored == len(ids):
            break
    perplexity = math.exp(loss / (scored - 1))
    return {"stride": stride, "perplexity": round(perplexity, 5), "logProbs": [round(score, 6) for score in scores]}


def main() -> None:
    torch.set_grad_enabled(False)
    model, ids = load(MODEL), torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(LEARNT_TEXT))
    cases = (json.dumps({"context": CONTEXT} | score_in_windows(model, ids, stride)) for stride in STRIDES)
    (DATA / "Learnt/keel-tiny-windows.json").write_text("[\n" + ",\n".join(cases) + "\n]\n", encoding="utf-8")


if __name__ == "__main__":
    main()
