"""Runs keel-bench's serving workloads on vLLM, with its default settings and random weights of the 8B shape.

Given one of the models in Shapes/, it runs that model's decode and prefill rows instead.

It writes a report in keel-bench's form. serving_chart.py compares the two.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

SHAPE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_theta": 500000,
    "tie_word_embeddings": False,
}
MATRICES = [
    *(f"self_attn.{name}_proj" for name in ("q", "k", "v", "o")),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
]
FORMATS: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    # Random weights have no names to tell vLLM which layers are quantized.
    "int4": {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 128,
        "sym": True,
        "desc_act": False,
        "modules_in_block_to_quantize": MATRICES,
    },
}
LONG_PROMPT = 16384
# Their files, and what their rows are called.
MODELS = {"qwen3-30b-a3b": "qwen3-30b-a3b.bf16", "gpt-oss-20b": "gpt-oss-20b", "qwen3.5-9b": "qwen3.5-9b.bf16"}


@dataclass(frozen=True)
class Workload:
    """As in ServingRows.cpp. A new request is sent whenever one ends."""

    requests: int
    at_once: int
    shared_tokens: int
    lengths_of: Callable[[int], tuple[int, int]]


def chat_lengths(request: int) -> tuple[int, int]:
    return 32 + request * 7919 % 993, 32 + request * 104729 % 481


WORKLOADS = {
    "chat.x16": Workload(48, 16, 0, chat_lengths),
    "chat.x64": Workload(128, 64, 0, chat_lengths),
    "chat.x256": Workload(512, 256, 0, chat_lengths),
    "short.x256": Workload(1024, 256, 0, lambda _: (128, 128)),
    "prefix.x256": Workload(256, 256, 1024, lambda _: (64, 64)),
}
WARM_UP = Workload(288, 256, 0, lambda request: (4 + request, 2 + request % 16))


def random_ids(count: int) -> list[int]:
    return [random.randrange(128000) for _ in range(count)]


class Peer:
    def __init__(self, folder: str, cache: str) -> None:
        from vllm import LLM

        self.model = LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=LONG_PROMPT + 64,
            max_num_seqs=256,
            kv_cache_dtype=cache,
            language_model_only=True,
            gdn_prefill_backend=None if find_spec("flashinfer") else "triton",
        )
        self.engine = self.model.llm_engine
        self.names: Iterator[str] = map(str, itertools.count())

    def submit(self, prompt: list[int], tokens: int, streams: bool = False) -> str:
        """Unless it streams, only the whole answer comes back, which spares the peer some work."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        kind = RequestOutputKind.DELTA if streams else RequestOutputKind.FINAL_ONLY
        settings = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, output_kind=kind)
        name = next(self.names)
        self.engine.add_request(name, {"prompt_token_ids": prompt}, settings)
        return name

    def serve(self, work: Workload) -> dict[str, Any]:
        shared = random_ids(work.shared_tokens)
        lengths = map(work.lengths_of, range(work.requests))
        requests = [(shared + random_ids(prompt), answer) for prompt, answer in lengths]
        sent_at: dict[str, float] = {}
        latencies: list[float] = []
        tokens = 0
        start = time.perf_counter()
        while len(latencies) < work.requests:
            for request in requests[len(sent_at) : len(latencies) + work.at_once]:
                sent_at[self.submit(*request)] = time.perf_counter()
            for output in self.engine.step():
                answer = len(output.outputs[0].token_ids)
                tokens += answer
                latencies.append(1e3 * (time.perf_counter() - sent_at[output.request_id]) / answer)
        seconds = time.perf_counter() - start
        return {"value": tokens / seconds, "unit": "tok/s", "latency": statistics.median(latencies)}

    def gap(self) -> float:
        """The longest wait of 16 running sequences while a long prompt arrives."""
        watched, *_ = [self.submit(random_ids(128), 96, streams=True) for _ in range(16)]
        arrivals: list[float] = []
        while self.engine.has_unfinished_requests():
            if any(output.request_id == watched for output in self.engine.step()):
                arrivals.append(time.perf_counter())
                if len(arrivals) == 8:
                    self.submit(random_ids(LONG_PROMPT), 1)
        return 1e3 * max(later - earlier for earlier, later in itertools.pairwise(arrivals[7:]))

    def decode(self, sequences: int, prompt: int, tokens: int = 256) -> float:
        """Tokens a second, from when every sequence has its first."""
        waiting = {self.submit(random_ids(prompt), tokens + 1, streams=True) for _ in range(sequences)}
        start, delivered = 0.0, 0
        while self.engine.has_unfinished_requests():
            for output in self.engine.step():
                delivered += len(output.outputs[0].token_ids)
                if output.request_id in waiting:
                    waiting.remove(output.request_id)
                    start, delivered = time.perf_counter(), 0
        return delivered / (time.perf_counter() - start)

    def prefill(self, tokens: int = 2048) -> float:
        prompt = random_ids(tokens)
        start = time.perf_counter()
        self.submit(prompt, 1)
        while self.engine.has_unfinished_requests():
            self.engine.step()
        return tokens / (time.perf_counter() - start)


def model_rows(peer: Peer, row: str) -> Iterator[dict[str, Any]]:
    """As in FamilyRows.cpp, but that vLLM's random weights route as they will."""
    rows: dict[str, tuple[int, Callable[[], float]]] = {
        f"decode.{row}": (3, lambda: peer.decode(1, 128)),
        f"prefill.{row}": (7, peer.prefill),
        f"decode.{row}.x16": (1, lambda: peer.decode(16, 384)),
        f"decode.{row}.x64": (1, lambda: peer.decode(64, 384)),
    }
    for name, (repeats, measure) in rows.items():
        yield {"name": name, "value": statistics.median(measure() for _ in range(repeats)), "unit": "tok/s"}


def serving_rows(peer: Peer, prefix: str, names: list[str]) -> Iterator[dict[str, Any]]:
    for name in names:
        if name == "gap":
            yield {"name": f"{prefix}.gap", "value": statistics.median(peer.gap() for _ in range(3)), "unit": "ms"}
        else:
            yield {"name": f"{prefix}.{name}", **peer.serve(WORKLOADS[name])}


def config_of(weights: str) -> str:
    if weights in MODELS:
        return (Path(__file__).parent / "Shapes" / f"{weights}.json").read_text()
    quantization = FORMATS[weights]
    return json.dumps(SHAPE | ({"quantization_config": quantization} if quantization else {}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", choices=[*FORMATS, *MODELS])
    parser.add_argument("report", type=Path, help="the JSON file to write")
    parser.add_argument("--kv8", action="store_true", help="use an FP8 cache")
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, "gap"], default=[*WORKLOADS, "gap"])
    arguments = parser.parse_args()
    os.environ["VLLM_NO_USAGE_STATS"] = "1"

    prefix = f"serve.8b.{arguments.weights}{'.kv8' if arguments.kv8 else ''}"
    results = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(config_of(arguments.weights))
        peer = Peer(folder, "fp8" if arguments.kv8 else "auto")
        peer.serve(WARM_UP)
        row = MODELS.get(arguments.weights)
        for result in model_rows(peer, row) if row else serving_rows(peer, prefix, arguments.only):
            results.append(result)
            arguments.report.write_text(json.dumps({"results": results}))


if __name__ == "__main__":
    main()
