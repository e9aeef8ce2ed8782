"""Measures Keel's error in bf16 against transformers in fp32, beside the error of transformers' own bf16.

With no model it saves and uses one of Llama-3.2-1B's shape, with random weights. --shape does the same for a few
layers of other published models.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from family_shapes import SHAPES, random_model
from peer_models import default_device, load_model, random_llama
from transformers import AutoTokenizer, PreTrainedModel

ROOT = Path(__file__).resolve().parent.parent
ERROR_RATIO_LIMIT = 1.5
# Greedy choices part ways at a near tie, so each is judged by how far fp32 puts it behind the best. That gap is the
# difference of two errors, and this many times the RMS error allows for their tails.
GREEDY_GAP_LIMIT = 8.0
# Of the paragraph, for --shape: enough to pass Gemma's windows, and for changed choices of experts to average out.
REPEATS = 4


def save_tokenizer(folder: Path, vocabulary: int) -> None:
    """The bundled model's, with filler tokens so that every id the model can generate has a text."""
    tiny = ROOT / "Models/keel-tiny"
    shutil.copy(tiny / "tokenizer_config.json", folder)
    tokenizer = json.loads((tiny / "tokenizer.json").read_text(encoding="utf-8"))
    tokens = tokenizer["model"]["vocab"]
    tokens |= {f"<{number}>": number for number in range(len(tokens), vocabulary)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")


def run_keel(options: argparse.Namespace, *arguments: str | Path) -> Any:
    command = [options.keel, *arguments, "--device", options.device, "--weights", "bf16", "--json"]
    result = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        raise SystemExit(f"keel {arguments[0]} ended with status {result.returncode}")
    return json.loads(result.stdout)


def predict(model: PreTrainedModel, ids: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probability of each id after the first, and that of the likeliest id in its place."""
    tokens = torch.tensor(ids, device=model.device)
    table = model(tokens[None], use_cache=False).logits[0, :-1].float().log_softmax(-1)
    return table.gather(1, tokens[1:, None])[:, 0].cpu(), table.amax(-1).cpu()


def rms(errors: torch.Tensor) -> float:
    return float(errors.square().mean().sqrt())


def compare(options: argparse.Namespace, shape: str | None, text: str, scratch: Path) -> list[str]:
    """Prints the figures and returns what is wrong with them."""
    folder = options.model or scratch / "model"
    if options.model:
        model = load_model(folder, "bf16", options.device)
    else:
        model = random_model(shape, options.device) if shape else random_llama("1b", options.device)
        model.save_pretrained(folder)
        save_tokenizer(folder, model.config.vocab_size)

    (scratch / "text.txt").write_bytes(text.encode())
    scored = run_keel(options, "score", folder, "--file", scratch / "text.txt")
    # A chunk of one goes through the kernels that decode.
    stepped = run_keel(options, "score", folder, "--file", scratch / "text.txt", "--chunk", "1")
    greedy = ["--prompt", options.prompt, "--max-tokens", str(options.max_tokens), "--temperature", "0"]
    generated = run_keel(options, "generate", folder, *greedy)

    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids, prompt = tokenizer.encode(text), tokenizer.encode(options.prompt)
    if scored["ids"] != ids or generated["promptIds"] != prompt:
        return ["Keel's token ids differ from the tokenizer's"]
    if not generated["ids"]:
        return ["Keel generated nothing"]

    peer, _ = predict(model, ids)
    # The random weights were drawn in bf16, so widening them loses nothing; a folder's may be wider.
    model = load_model(folder, "fp32", options.device) if options.model else model.float()
    exact, _ = predict(model, ids)
    chosen, best = predict(model, prompt + generated["ids"])
    gaps = (best - chosen)[len(prompt) - 1 :]

    keel_error, peer_error = rms(torch.tensor(scored["logProbs"]) - exact), rms(peer - exact)
    step_error = rms(torch.tensor(stepped["logProbs"]) - exact)
    ratio, step_ratio, gap_limit = keel_error / peer_error, step_error / peer_error, GREEDY_GAP_LIMIT * peer_error
    print(f"RMS error of {len(exact)} log-probabilities against transformers in fp32, on {options.device}")
    print(f"  Keel in bf16          {keel_error:.5f}")
    print(f"  a token at a time     {step_error:.5f}")
    print(f"  transformers in bf16  {peer_error:.5f}")
    print(f"  ratios                {ratio:.3f} and {step_ratio:.3f} (limit {ERROR_RATIO_LIMIT})")
    print(f"Of Keel's {len(gaps)} greedy tokens, {int((gaps == 0).sum())} are fp32's choice too")
    print(f"  widest gap            {gaps.max():.5f} (limit {gap_limit:.5f})")
    print(f"  text                  {generated['text']!r}")

    # Written so that a NaN fails.
    checks = {
        "Keel's error is over the limit": ratio <= ERROR_RATIO_LIMIT and step_ratio <= ERROR_RATIO_LIMIT,
        "Keel generated a token that rounding cannot explain": float(gaps.max()) <= gap_limit,
    }
    return [failure for failure, passed in checks.items() if not passed]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keel", required=True, metavar="PATH", help="the keel program")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--model", metavar="FOLDER", help="an existing model to use")
    which.add_argument(
        "--shape", nargs="*", choices=SHAPES, metavar="NAME", help=f"all, or some of: {', '.join(SHAPES)}"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--file", type=Path, help="the text to score (default: a paragraph from the tests)")
    parser.add_argument("--prompt", default="When the ship came back into the harbour, the captain")
    parser.add_argument("--max-tokens", type=int, default=32)
    options = parser.parse_args()
    if shutil.which(options.keel) is None:
        parser.error(f"cannot run {options.keel}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    if options.file:
        text = options.file.read_bytes().decode()
    else:
        text = json.loads((ROOT / "Tests/Data/Models/Learnt/keel-tiny.json").read_bytes())["text"]
        text = text if options.shape is None else "\n\n".join([text] * REPEATS)

    torch.set_grad_enabled(False)
    failures = []
    for shape in [None] if options.shape is None else options.shape or SHAPES:
        if shape:
            print(shape, flush=True)
        with tempfile.TemporaryDirectory(prefix="keel-accuracy-") as scratch:
            found = compare(options, shape, text, Path(scratch))
        failures += [f"{shape}: {failure}" if shape else failure for failure in found]
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
