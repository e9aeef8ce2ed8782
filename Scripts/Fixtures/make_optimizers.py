"""Writes Tests/Data/Training/optimizers.safetensors: a small network, its data, and how PyTorch trains it.

Needs torch and transformers 5.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import get_scheduler

DATA = Path(__file__).resolve().parents[2] / "Tests/Data/Training"
STEPS = 12


@dataclass(frozen=True)
class Case:
    optimizer: Callable[[nn.Module], torch.optim.Optimizer]
    schedule: str = "constant_with_warmup"
    warmup: int = 0
    clip: float = float("inf")


def sparing_vectors(model: nn.Module) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.3},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=0.02, betas=(0.8, 0.95), eps=1e-3)


CASES = {
    "adamw": Case(lambda model: torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)),
    "cosine": Case(sparing_vectors, "cosine", warmup=3, clip=1.5),
    "momentum": Case(
        lambda model: torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1), "linear", 2, 1.5
    ),
    "sgd": Case(lambda model: torch.optim.SGD(model.parameters(), lr=0.1), warmup=4),
}


def train(model: nn.Module, case: Case, x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
    optimizer = case.optimizer(model)
    scheduler = get_scheduler(case.schedule, optimizer, case.warmup, STEPS)
    results = []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = ((model(x[step]) - y[step]) ** 2).mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), case.clip)
        results.append([loss.item(), norm.item(), scheduler.get_last_lr()[0]])
        optimizer.step()
        scheduler.step()
    return {"results": torch.tensor(results), **model.state_dict()}


def main() -> None:
    torch.manual_seed(1)
    layers = OrderedDict(hidden=nn.Linear(6, 12), gelu=nn.GELU(), norm=nn.LayerNorm(12), head=nn.Linear(12, 3))
    model = nn.Sequential(layers)
    x = torch.randn(STEPS, 8, 6)
    y = x[..., :3] * x[..., 3:]
    tensors = {"x": x, "y": y, **model.state_dict()}
    for name, case in CASES.items():
        tensors |= {f"{name}.{key}": tensor for key, tensor in train(copy.deepcopy(model), case, x, y).items()}
    DATA.mkdir(exist_ok=True)
    save_file(tensors, DATA / "optimizers.safetensors")


if __name__ == "__main__":
    main()
