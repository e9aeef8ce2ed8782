"""Emulates Keel's eight-bit roundings in PyTorch, in fp32, and measures what each costs a real model.

It needs no GPU, and takes any causal model that transformers has. Divergence is from the model without rounding.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from peer_models import default_device, load_model
from perplexity import WINDOW_TOKENS, cut_windows
from transformers import AutoTokenizer

INPUTS_WORTH_ROUNDING = 2048


def fp8(rows: torch.Tensor) -> torch.Tensor:
    scale = (rows.abs().amax(-1, keepdim=True) / 448).clamp(min=1e-30)
    return (rows / scale).to(torch.float8_e4m3fn).float() * scale


def int8(rows: torch.Tensor) -> torch.Tensor:
    scale = (rows.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return (rows / scale).round() * scale


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a folder or a name")
    parser.add_argument("--file", required=True, type=Path, help="the text to score")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--windows", type=int, default=2, help=f"how many stretches of {WINDOW_TOKENS} tokens")
    options = parser.parse_args()
    if options.windows < 1:
        parser.error("--windows must be at least 1")

    torch.set_grad_enabled(False)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    windows = cut_windows(options.file.read_text(encoding="utf-8"), options.model, options.windows)
    ids = [torch.tensor(tokenizer(window)["input_ids"], device=options.device) for window in windows]
    targets = torch.cat([window[1:] for window in ids])
    model = load_model(options.model, "fp32", options.device)
    head = model.get_output_embeddings().weight
    layers = [layer for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear)]

    def hidden() -> torch.Tensor:
        return torch.cat([model.base_model(window[None], use_cache=False)[0][0, :-1] for window in ids])

    def log_probs(rows: torch.Tensor, rounding: Callable[[torch.Tensor], torch.Tensor] = lambda w: w) -> torch.Tensor:
        return (rows @ rounding(head).T).log_softmax(-1)

    def report(label: str, found: torch.Tensor) -> None:
        perplexity = torch.nn.functional.nll_loss(found, targets).exp()
        divergence = torch.nn.functional.kl_div(found, exact, reduction="batchmean", log_target=True)
        agreement = (found.argmax(-1) == exact.argmax(-1)).float().mean()
        print(f"  {label:<32}{perplexity:10.3f}{divergence:10.5f}{agreement:10.1%}", flush=True)

    print(f"{options.model}, {len(targets)} tokens: perplexity, KL divergence, same likeliest token")
    rows = hidden()
    exact = log_probs(rows)
    report("no rounding", exact)
    report("head in FP8", log_probs(rows, fp8))
    report("head in Int8", log_probs(rows, int8))

    for layer in layers:
        layer.weight.copy_(fp8(layer.weight))
    report("blocks in FP8", log_probs(hidden()))

    for layer in layers:
        if layer.in_features >= INPUTS_WORTH_ROUNDING:
            layer.register_forward_pre_hook(lambda _, inputs: fp8(inputs[0]))
    report("blocks and their inputs in FP8", log_probs(hidden()))


if __name__ == "__main__":
    main()
