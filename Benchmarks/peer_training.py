"""Runs keel-bench's training rows, then the same steps in transformers and PEFT on the same GPU.

PyTorch gets bf16 autocast over fp32 weights, or a bf16 base under a LoRA, with fused AdamW, clipping and no dropout.
With --compile it also gets torch.compile, and with --liger the Liger kernels, whose loss never holds all the logits.
The QLoRA row needs bitsandbytes, whose NF4 base it recomputes over. Attention runs on cuDNN.
"""

import argparse
import gc
import json
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

import torch
from peer_models import random_llama
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GPT2Config, GPT2LMHeadModel

BATCHES = {"train.gpt2": (32, 1024), "train.1b": (8, 2048), "train.8b.lora": (4, 2048), "train.8b.qlora": (1, 2048)}
ATTENTION = "attention.backward.d128.t8192"
TIMED_STEPS = 4


def make_model(row: str) -> Any:
    if row == "train.gpt2":
        with torch.device("cuda"):
            return GPT2LMHeadModel(GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    if row == "train.1b":
        return random_llama("1b", "cuda").float()
    from peft import LoraConfig, get_peft_model

    model = random_llama("8b", "cuda")
    if row == "train.8b.qlora":
        quantize_blocks(model)
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


def quantize_blocks(model: Any) -> None:
    from bitsandbytes.nn import Linear4bit, Params4bit

    blocks = model.model.layers
    for name in [name for name, layer in blocks.named_modules() if isinstance(layer, torch.nn.Linear)]:
        weight = blocks.get_submodule(name).weight.data
        layer = Linear4bit(*reversed(weight.shape), bias=False, compute_dtype=torch.bfloat16, device="meta")
        layer.weight = Params4bit(weight, requires_grad=False, quant_type="nf4", module=layer).to("cuda")
        blocks.set_submodule(name, layer)
    model.is_loaded_in_4bit = True


def attention_rate() -> float:
    """TFLOP/s, counted as keel-bench counts them."""
    sequences, heads, key_heads, tokens, size = 2, 32, 8, 8192, 128
    q, k, v = (
        torch.randn(sequences, count, tokens, size, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        for count in (heads, key_heads, key_heads)
    )
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    gradient = torch.randn_like(y)
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        torch.autograd.grad(y, (q, k, v), gradient, retain_graph=True)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 5 * sequences * heads * tokens**2 * size / statistics.median(times) / 1e12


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
    parser.add_argument("--only", nargs="+", choices=[*BATCHES, ATTENTION], default=[*BATCHES, ATTENTION])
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
        if row == ATTENTION:
            print(f"{row} Keel {keel[row]:.0f} TFLOP/s  PyTorch {attention_rate():.0f}", flush=True)
            continue
        rate, peak = measure(row, options.compile)
        ours = f"Keel {keel[row]:,.0f} tok/s in {keel[row + '.peak']:.1f} GiB"
        print(f"{row:<15}{ours}  PyTorch {rate:,.0f} tok/s in {peak:.1f} GiB", flush=True)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
