"""Compares the keel program with transformers and sentence-transformers on published text encoders, in fp32 on the CPU.

Vectors must have cosines of at least 0.9999, and labels and entities must be the same. It downloads about 4 GB.
Needs torch, transformers 5, sentence-transformers and huggingface_hub.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import SentenceTransformer

LEAST_COSINE = 0.9999
LARGEST_SCORE_ERROR = 1e-4
SENTENCES = [
    "The keel is the first timber that a shipwright lays.",
    "I loved this film, though the ending was a little long.",
    "A dull, lifeless mess that nobody should have to sit through.",
    "Roald Amundsen sailed the Gjøa from Oslo to Nome, and the Royal Geographical Society praised him.",
    "Zoë O'Neill of Kongsberg Maritime, U.S.A., paid €1,250 in São Paulo for a Norwegian-built dinghy.",
    "Ein Segelboot mit tiefem Kiel läuft höher am Wind.",
    "Киль не даёт яхте перевернуться.",
    "長崎の造船所で新しい船が作られた。⛵",
    "السفينة تبحر في الصباح",
    "  Two  spaces,\ta tab, and ｆｕｌｌ width.",
    "",
]
# One is longer than ModernBERT's windows, and than MPNet's furthest distance.
TEXTS = [*SENTENCES, " ".join(SENTENCES[:6] * 2)]

Keel = Callable[..., Any]
Check = Callable[[str, Keel], tuple[str, bool]]


def least_cosine(found: list[list[float]], expected: torch.Tensor) -> float:
    return float(torch.cosine_similarity(torch.tensor(found).double(), expected.double()).min())


def check_vectors(folder: str, keel: Keel) -> tuple[str, bool]:
    model = SentenceTransformer(folder, device="cpu", model_kwargs={"dtype": torch.float32})
    of_texts = least_cosine(keel("embed")["embeddings"], model.encode(TEXTS, convert_to_tensor=True))
    tokens = [token["embedding"] for text in keel("embed", "--tokens")["embeddings"] for token in text]
    of_tokens = least_cosine(tokens, torch.cat(model.encode(TEXTS, output_value="token_embeddings")))
    summary = f"least cosine {of_texts:.9f} of {len(TEXTS)} texts, and {of_tokens:.9f} of {len(tokens)} tokens"
    return summary, min(of_texts, of_tokens) >= LEAST_COSINE


def compare(found: list[tuple[Any, float]], expected: list[tuple[Any, float]], what: str) -> tuple[str, bool]:
    if not expected or [answer for answer, _ in found] != [answer for answer, _ in expected]:
        return f"other {what}: {found}, and not {expected}", False
    error = max(abs(ours[1] - theirs[1]) for ours, theirs in zip(found, expected, strict=True))
    return f"the same {len(found)} {what}, with scores within {error:.1e}", error <= LARGEST_SCORE_ERROR


def check_labels(folder: str, keel: Keel) -> tuple[str, bool]:
    expected = transformers.pipeline("text-classification", folder, device="cpu", dtype=torch.float32)(TEXTS)
    found = [result["labels"][0] for result in keel("classify")["results"]]
    return compare(
        [(best["label"], best["probability"]) for best in found],
        [(best["label"], best["score"]) for best in expected],
        "labels",
    )


def check_entities(folder: str, keel: Keel) -> tuple[str, bool]:
    find = transformers.pipeline("token-classification", folder, device="cpu", dtype=torch.float32)
    found, expected = [], []
    for how in ("simple", "first", "average", "max", "none"):
        for text, result in zip(TEXTS, keel("classify", "--aggregation", how)["results"], strict=True):
            found += [((how, each["label"], each["start"], each["end"]), each["score"]) for each in result["entities"]]
            expected += [
                ((how, each.get("entity_group") or each["entity"], each["start"], each["end"]), float(each["score"]))
                for each in find(text, aggregation_strategy=how)
            ]
    return compare(found, expected, "entities under five aggregations")


CHECKS: dict[str, Check] = {
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": check_vectors,
    "sentence-transformers/all-mpnet-base-v2": check_vectors,
    "FacebookAI/roberta-base": check_vectors,
    "FacebookAI/xlm-roberta-base": check_vectors,
    "answerdotai/ModernBERT-base": check_vectors,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": check_labels,
    "dslim/bert-base-NER": check_entities,
}


def run(program: str, model: str) -> bool:
    wanted = ["*.json", "*.txt", "*.model", "model.safetensors"]
    folder = snapshot_download(model, allow_patterns=wanted, ignore_patterns=["onnx/*", "openvino/*", "coreml/*"])
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as lines:
        print(*TEXTS, sep="\n", file=lines, flush=True)

        def keel(command: str, *options: str) -> Any:
            common = ["--file", lines.name, "--device", "cpu", "--weights", "fp32", "--truncate", "--json"]
            return json.loads(subprocess.check_output([program, command, folder, *common, *options]))

        summary, passes = CHECKS[model](folder, keel)
    print(f"{'ok' if passes else 'FAILED':<7}{model}: {summary}", flush=True)
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keel", help="the program")
    parser.add_argument("--model", action="append", choices=CHECKS, help="only this one; repeat it for more")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    results = [run(arguments.keel, model) for model in arguments.model or CHECKS]
    raise SystemExit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
