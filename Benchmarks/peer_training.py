"""Runs keel-bench's training rows, then the same steps in transformers and PEFT on the same GPU.

PyTorch gets bf16 autocast over fp32 weights, or a bf16 base under a LoRA, with fused AdamW, clipping and no dropout.
With --compile it also gets torch.compile, and with --liger the Liger kernels, whose loss never holds all the logits.
"""

import argparse
import gc
import json
import subprocess
import time
from pathlib import Path
from typing import Any

import torch
from peer_models import random_llama
from transformers import GPT2Config, GPT2LMHeadModel

BATCHES = {"train.gpt2": (32, 1024), "train.1b": (8, 2048), "train.8b.lora": (4, 2048)}
TIMED_STEPS = 4


def make_model(row: str) -> Any:
    if row == "train.gpt2":
        with torch.device("cuda"):
            return GPT2LMHeadModel(GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    if row == "train.1b":
        return random_llama("1b", "cuda").float()
    from peft import LoraConfig, get_peft_model

    return get_peft_model(random_llama("8b", "cuda"), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


def measure(row: str, compiles: bool) -> tuple[float, float]:
    """Tokens a second, and the peak in GiB."""
    model = make_model(row).train()
    parameters = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)
    ids = torch.randint(model.config.vocab_size, BATCHES[row], device="cuda")
    forward = torch.compile(model) if compiles else model

    def run(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            with torch.autocast("cuda", torch.bfloat16):
                loss = forward(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1)
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    run(2)
    torch.cuda.reset_peak_memory_stats()
    seconds = sorted(run(TIMED_STEPS) for _ in range(3))[1]
    return TIMED_STEPS * ids.numel() / seconds, torch.cuda.max_memory_allocated() / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", type=Path, help="the path of keel-bench")
    parser.add_argument("--only", nargs="+", choices=BATCHES, default=list(BATCHES))
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--liger", action="store_true")
    options = parser.parse_args()
    command = [str(options.bench.absolute()), "--json", "--only", ",".join(options.only)]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    keel = {row["name"]: row["value"] for row in report["results"]}
    if options.liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()

    print(report["device"])
    for row in options.only:
        rate, peak = measure(row, options.compile)
        ours = f"Keel {keel[row]:,.0f} tok/s in {keel[row + '.peak']:.1f} GiB"
        print(f"{row:<15}{ours}  PyTorch {rate:,.0f} tok/s in {peak:.1f} GiB", flush=True)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
