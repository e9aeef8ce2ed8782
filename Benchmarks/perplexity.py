"""Measures perplexity in each of Keel's weight formats, beside plain round-to-nearest at four bits in PyTorch.

The published figures are for the start of Jane Austen's novels. Models/keel-tiny/README.md says how to get the text.
"""

import argparse
import json
import math
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from peer_models import default_device, load_model
from transformers import AutoTokenizer, PreTrainedModel
from transformers.pytorch_utils import Conv1D

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
WINDOW_TOKENS = 1000  # Within GPT-2's context, even if a window tokenizes a little differently alone.
GROUP = 128
FP8_LIMIT = 1.02
# Two roundings to four bits differ by 2 or 3% on one window by chance, which is more than their real difference.
FOUR_BIT_WINDOWS = 20

Rounding = Callable[[torch.Tensor], torch.Tensor]


def symmetric(group: torch.Tensor) -> torch.Tensor:
    scale = (group.abs().amax(1, keepdim=True) / 7.5).clamp(min=1e-30)
    return (group / scale).round().clamp(-8, 7) * scale


def asymmetric(group: torch.Tensor) -> torch.Tensor:
    lowest, highest = group.amin(1, keepdim=True).clamp(max=0), group.amax(1, keepdim=True).clamp(min=0)
    scale = ((highest - lowest) / 15).clamp(min=1e-30)
    zero = (-lowest / scale).round()
    return (group / scale).round().clamp(-zero, 15 - zero) * scale


def round_blocks(model: PreTrainedModel, rounding: Rounding) -> PreTrainedModel:
    """Rounds the matrices to which Keel gives four bits. The embedding and the output projection stay exact."""
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            for group in (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).split(GROUP, dim=1):
                group.copy_(rounding(group))
    return model


def cut_windows(text: str, name: str, count: int) -> list[str]:
    """The first windows of the text, with one line a paragraph."""
    paragraphs = re.split(r"\n\s*\n", text[: 20 * count * WINDOW_TOKENS].strip())
    text = "\n\n".join(" ".join(lines.split()) for lines in paragraphs)
    tokenizer = AutoTokenizer.from_pretrained(name)
    offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)["offset_mapping"]
    starts = [start for start, _ in offsets[::WINDOW_TOKENS]]
    if len(starts) <= count:
        raise SystemExit(f"the text has {len(offsets)} tokens, too few for {count} windows of {WINDOW_TOKENS}")
    return [text[starts[i] : starts[i + 1]] for i in range(count)]


def perplexity(log_probs: list[float]) -> float:
    return math.exp(-sum(log_probs) / len(log_probs))


def score_in_keel(options: argparse.Namespace, name: str, weights: str, window: str) -> tuple[list[int], list[float]]:
    with tempfile.TemporaryDirectory(prefix="keel-perplexity-") as scratch:
        file = Path(scratch) / "text.txt"
        file.write_bytes(window.encode())
        command = [options.keel, "score", name, "--file", file, "--device", options.device, "--weights", weights]
        result = subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        raise SystemExit(f"keel score ended with status {result.returncode}")
    scored = json.loads(result.stdout)
    return scored["ids"], scored["logProbs"]


def perplexity_in_pytorch(model: PreTrainedModel, windows: list[list[int]]) -> float:
    log_probs: list[float] = []
    for ids in windows:
        tokens = torch.tensor(ids, device=model.device)
        logits = model(tokens[None], use_cache=False).logits[0, :-1]
        log_probs += (-torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")).tolist()
    return perplexity(log_probs)


def rise_over_nearest(options: argparse.Namespace, name: str, text: str) -> float:
    """Of Keel's Int4 over round-to-nearest with a zero point, on enough text to tell them apart."""
    nearest = round_blocks(load_model(name, "fp32", options.device), asymmetric)
    rises = []
    for window in cut_windows(text, name, FOUR_BIT_WINDOWS):
        ids, log_probs = score_in_keel(options, name, "int4", window)
        rises.append(math.log(perplexity(log_probs) / perplexity_in_pytorch(nearest, [ids])))
    rise, error = statistics.mean(rises), statistics.stdev(rises) / math.sqrt(len(rises))
    print(f"  on {len(rises)} windows, int4 is {rise:+.2%} from round-to-nearest, with a standard error of {error:.2%}")
    return rise


def compare(options: argparse.Namespace, name: str, text: str) -> list[str]:
    """Prints the figures and returns what is wrong with them."""
    windows = cut_windows(text, name, options.windows)
    keel: dict[str, float] = {}
    for weights in ("bf16", "fp8", "int4", "int4-g64", "int4-g32"):
        scores = [score_in_keel(options, name, weights, window) for window in windows]
        keel[weights] = perplexity([value for _, log_probs in scores for value in log_probs])
    ids = [window for window, _ in scores]
    plain = {
        rounding.__name__: perplexity_in_pytorch(round_blocks(load_model(name, "fp32", options.device), rounding), ids)
        for rounding in (symmetric, asymmetric)
    }

    print(f"{name}: perplexity of {sum(len(window) - 1 for window in ids)} tokens, on {options.device}")
    rows = {f"Keel in {weights}": value for weights, value in keel.items()}
    rows |= {f"round-to-nearest, {kind}": value for kind, value in plain.items()}
    for label, value in rows.items():
        print(f"  {label:<30}{value:8.3f}{value / keel['bf16'] - 1:+9.2%}", flush=True)

    # Written so that a NaN fails.
    checks = {
        f"FP8 is more than {FP8_LIMIT - 1:.0%} worse than bf16": keel["fp8"] <= FP8_LIMIT * keel["bf16"],
        "four bits are worse than round-to-nearest": rise_over_nearest(options, name, text) <= 0,
    }
    return [f"{name}: {failure}" for failure, passed in checks.items() if not passed]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keel", required=True, metavar="PATH", help="the keel program")
    parser.add_argument("--file", required=True, type=Path, help="the text to score")
    parser.add_argument("--model", action="append", help="a folder or a cached name (default: SmolLM2 and GPT-2)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--windows", type=int, default=4, help=f"how many stretches of {WINDOW_TOKENS} tokens")
    options = parser.parse_args()
    if shutil.which(options.keel) is None:
        parser.error(f"cannot run {options.keel}")
    if options.windows < 1:
        parser.error("--windows must be at least 1")

    torch.set_grad_enabled(False)
    text = options.file.read_text(encoding="utf-8")
    failures = [failure for name in options.model or MODELS for failure in compare(options, name, text)]
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
