"""Compares the keel program with transformers on published image models, from files to results, in fp32 on the CPU.

Vectors must have cosines of at least 0.9999, and the five likeliest labels must be the same. It downloads about 200 MB.
Needs torch, transformers 5, Pillow and huggingface_hub.
"""

import argparse
import json
import subprocess
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers.image_utils import load_image

LEAST_COSINE = 0.9999
CLASSIFIES = {"microsoft/resnet-50": True, "facebook/dinov2-small": False}


def run(program: str, model: str, files: list[str]) -> bool:
    folder = snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    pixels = processor([load_image(file) for file in files], return_tensors="pt").pixel_values

    def keel(command: str) -> Any:
        options = ["--device", "cpu", "--weights", "fp32", "--json"]
        return json.loads(subprocess.check_output([program, command, folder, *files, *options]))

    expected = transformers.AutoModel.from_pretrained(folder)(pixels).pooler_output.flatten(1)
    found = torch.tensor([result["embedding"] for result in keel("embed")["embeddings"]])
    cosine = float(torch.cosine_similarity(found.double(), expected.double()).min())
    summary, passes = f"least cosine {cosine:.9f} of {len(files)} images", cosine >= LEAST_COSINE

    if CLASSIFIES[model]:
        top = transformers.AutoModelForImageClassification.from_pretrained(folder)(pixels).logits.softmax(-1).topk(5)
        labels = [result["labels"] for result in keel("classify")["results"]]
        indices, probabilities = (
            torch.tensor([[label[key] for label in five] for five in labels]) for key in ("index", "probability")
        )
        alike = int((indices == top.indices).all(1).sum())
        summary += f"; {alike} have the same top five, with probabilities within "
        summary += f"{(probabilities - top.values).abs().max():.1e}"
        passes = passes and alike == len(files)
    print(f"{'ok' if passes else 'FAILED':<7}{model}: {summary}", flush=True)
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keel", help="the program")
    parser.add_argument("images", nargs="+", metavar="IMAGE")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_grad_enabled(False)
    results = [run(arguments.keel, model, arguments.images) for model in CLASSIFIES]
    raise SystemExit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
