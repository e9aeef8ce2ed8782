"""Trains a small GPT from scratch on a text's bytes in bf16, in Keel and in PyTorch, and compares their losses.

Both start from the same weights and see the same batches. PyTorch has autocast over fp32 weights.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from peer_models import default_device
from transformers import GPT2Config, GPT2LMHeadModel, get_cosine_schedule_with_warmup

SEQUENCES, CONTEXT = 32, 256
LEARNING_RATE, WEIGHT_DECAY = 1e-3, 0.1
WINDOW = 20  # Steps whose losses are averaged.


def train_in_keel(program: Path, model: Any, batches: torch.Tensor, device: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        run = Path(folder, "run.json")
        settings = {"learningRate": LEARNING_RATE, "weightDecay": WEIGHT_DECAY, "warmupSteps": len(batches) // 10}
        run.write_text(json.dumps({"batches": batches.tolist(), **settings}), encoding="utf-8")
        printed = subprocess.run([program, folder, run, device], stdout=subprocess.PIPE, check=True).stdout
    return [float(loss) for loss in printed.split()]


def train_in_pytorch(model: Any, batches: torch.Tensor, device: str) -> list[float]:
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    schedule = get_cosine_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    losses = []
    for ids in batches.to(device):
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the path of keel-bench-from-scratch")
    parser.add_argument("files", type=Path, nargs="+", help="the text")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    options = parser.parse_args()

    torch.manual_seed(0)
    text = torch.tensor(list(b"".join(file.read_bytes() for file in options.files)))
    batches = text[torch.randint(len(text) - CONTEXT, (options.steps, SEQUENCES, 1)) + torch.arange(CONTEXT)]
    sizes = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": 256, "n_layer": 4, "n_head": 4}
    config = GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    ours = train_in_keel(options.program.absolute(), model, batches, options.device)
    theirs = train_in_pytorch(model, batches, options.device)

    difference = 0.0
    for end in sorted({*range(100, options.steps, 100), 1, options.steps}):
        keel, pytorch = (statistics.fmean(losses[max(end - WINDOW, 0) : end]) for losses in (ours, theirs))
        difference = keel / pytorch - 1
        print(f"step {end:>4}  Keel {keel:.4f}  PyTorch {pytorch:.4f}  {difference:+.2%}")
    return 0 if abs(difference) < 0.01 else 1


if __name__ == "__main__":
    sys.exit(main())
