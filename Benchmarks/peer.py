"""Times transformers on the rows that keel-bench measures, by the same method and under the same names.

With no model it runs Llama shapes with random bf16 weights, which is meant for a GPU.
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from peer_models import DTYPES, default_device, load_model, random_llama
from transformers import PreTrainedModel

DECODE_PROMPT = 128
WARM_UP_TOKENS = 8


def random_prompt(model: PreTrainedModel, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (1, length), device=model.device)


def step(model: PreTrainedModel, tokens: torch.Tensor, cache: Any = None) -> tuple[torch.Tensor, Any]:
    """Picks the next token and waits until the host has it. This does less than generate(), to the peer's benefit."""
    output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
    token = output.logits.argmax(-1)
    token.item()
    return token, output.past_key_values


def check_finite(model: PreTrainedModel) -> None:
    if not model(random_prompt(model, WARM_UP_TOKENS)).logits.isfinite().all():
        raise SystemExit("the model's logits are not finite, so its speed would mean nothing")


def decode_rate(model: PreTrainedModel, tokens: int, repeats: int) -> float:
    # cuDNN's attention plans afresh for every new length, which would make the peer several times slower.
    torch.backends.cuda.enable_cudnn_sdp(False)
    prompt = random_prompt(model, DECODE_PROMPT)

    def seconds(count: int) -> float:
        token, cache = step(model, prompt)
        start = time.perf_counter()
        for _ in range(count):
            token, cache = step(model, token, cache)
        return time.perf_counter() - start

    seconds(WARM_UP_TOKENS)
    return tokens / statistics.median(seconds(tokens) for _ in range(repeats))


def prefill_rate(model: PreTrainedModel, tokens: int, repeats: int) -> float:
    torch.backends.cuda.enable_cudnn_sdp(True)
    prompt = random_prompt(model, tokens)

    def seconds() -> float:
        start = time.perf_counter()
        step(model, prompt)
        return time.perf_counter() - start

    seconds()
    return tokens / statistics.median(seconds() for _ in range(repeats))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="PREFIX", help="run the rows whose names start like this")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    parser.add_argument("--model", metavar="FOLDER", help="run decode.model and prefill.model on this folder or name")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--weights", choices=DTYPES, default="bf16", help="for --model (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=256, help="how many to decode (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs for each median (default: %(default)s)")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="(default: %(default)s)")
    options = parser.parse_args()
    if min(options.tokens, options.repeats, options.threads) < 1:
        parser.error("--tokens, --repeats and --threads must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    if options.model is None and options.weights != "bf16":
        parser.error("--weights needs --model")
    if options.model is None and options.device == "cpu" and not options.only:
        parser.error("the 8b shape would take very long on the CPU; give --model, or choose a row with --only")
    return options


def main() -> None:
    options = parse_options()
    torch.set_grad_enabled(False)
    torch.set_num_threads(options.threads)

    @functools.lru_cache(maxsize=1)
    def model(shape: str | None = None) -> PreTrainedModel:
        device = options.device
        result = random_llama(shape, device) if shape else load_model(options.model, options.weights, device)
        check_finite(result)
        return result

    rows: dict[str, Callable[[], float]]
    if options.model is None:
        rows = {
            "decode.1b.bf16": lambda: decode_rate(model("1b"), options.tokens, options.repeats),
            "prefill.8b.bf16": lambda: prefill_rate(model("8b"), 2048, options.repeats),
        }
    else:
        rows = {
            "decode.model": lambda: decode_rate(model(), options.tokens, options.repeats),
            "prefill.model": lambda: prefill_rate(model(), 512, options.repeats),
        }

    rates = {name: measure() for name, measure in rows.items() if name.startswith(options.only)}
    if not rates:
        raise SystemExit(f"no row starts with '{options.only}'; there are {', '.join(rows)}")

    device = torch.cuda.get_device_name() if options.device == "cuda" else f"CPU, threads: {options.threads}"
    if options.json:
        results = [{"name": name, "value": rate, "unit": "tok/s"} for name, rate in rates.items()]
        print(json.dumps({"device": device, "results": results}))
    else:
        print(f"transformers with PyTorch {torch.__version__} on {device}")
        for name, rate in rates.items():
            print(f"{name:<20}{rate:>12,.1f} tok/s")


if __name__ == "__main__":
    main()
