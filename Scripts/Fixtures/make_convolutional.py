"""Writes Tests/Data/Training/convolutional.safetensors: a small CNN, its data, and how PyTorch trains it.

Needs torch.
"""

import copy
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

DATA = Path(__file__).resolve().parents[2] / "Tests/Data/Training"
STEPS = 10


def make_layers() -> nn.ModuleDict:
    return nn.ModuleDict(
        {
            "stem": nn.Conv2d(3, 8, 3, padding=1, bias=False),
            "stem_norm": nn.BatchNorm2d(8),
            "depthwise": nn.Conv2d(8, 8, 3, padding=1, groups=8),
            "mix": nn.Conv2d(8, 8, 1),
            "mix_norm": nn.BatchNorm2d(8, eps=1e-3, momentum=0.3),
            "down": nn.Conv2d(8, 16, 3, stride=2, padding=1),
            "last_norm": nn.BatchNorm1d(16),
            "head": nn.Linear(16, 4),
        }
    )


def logits_of(model: nn.ModuleDict, x: torch.Tensor) -> torch.Tensor:
    x = functional.max_pool2d(model.stem_norm(model.stem(x)).relu(), 3, 2, 1)
    x = (model.mix_norm(model.mix(functional.silu(model.depthwise(x)))) + x).relu()
    x = functional.avg_pool2d(model.down(x).relu(), 2, 1)
    return model.head(model.last_norm(x.mean((2, 3))))


def weights_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in model.state_dict().items() if tensor.is_floating_point()}


def train(model: nn.ModuleDict, pixels: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = functional.cross_entropy(logits_of(model, pixels[step % 2]), labels[step % 2])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return {"losses": torch.tensor(losses), "logits": logits_of(model.eval(), pixels[0]).detach(), **weights_of(model)}


def main() -> None:
    torch.manual_seed(1)
    model = make_layers()
    model.stem_norm.running_mean = torch.randn(8) / 4
    model.stem_norm.running_var = torch.rand(8) + 0.5
    pixels = torch.randn(2, 8, 3, 10, 12)
    labels = torch.randint(4, (2, 8))
    tensors = {"pixels": pixels, "labels": labels.int(), **weights_of(model)}

    frozen = copy.deepcopy(model)
    frozen.stem_norm.eval().requires_grad_(False)
    for name, start in {"whole": copy.deepcopy(model), "frozen": frozen}.items():
        tensors |= {f"{name}.{key}": tensor for key, tensor in train(start, pixels, labels).items()}
    save_file(tensors, DATA / "convolutional.safetensors")


if __name__ == "__main__":
    main()
