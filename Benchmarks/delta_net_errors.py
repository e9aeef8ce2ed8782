"""Measures transformers' own errors in Gated DeltaNet where its sums cancel, which DeltaNetTests.cpp allows for.

The inputs are drawn as they are there, and bf16 is compared with fp32.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import softplus
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

HEADS, SIZE, TAPS = 2, 128, 4
CHANNELS = (2 + HEADS) * SIZE
DRAWS = 256
LENGTHS = (2, 18, 115, 5)


def normal(*shape: int, mean: float = 0, deviation: float = 1) -> torch.Tensor:
    return torch.normal(mean, deviation, shape).bfloat16()


@dataclass
class Layer:
    filters: torch.Tensor
    log_rates: torch.Tensor
    step_biases: torch.Tensor

    @staticmethod
    def random() -> "Layer":
        filters = normal(CHANNELS, TAPS, deviation=0.5)
        return Layer(filters, normal(HEADS, deviation=0.3), normal(HEADS, mean=-3, deviation=0.5))

    def convolve(self, qkvz: torch.Tensor) -> list[torch.Tensor]:
        mixed = qwen.causal_conv1d_fn(qkvz[..., :CHANNELS].mT, self.filters.to(qkvz.dtype), activation="silu").mT
        parts = mixed.unflatten(2, (-1, SIZE)).split([1, 1, HEADS], 2)
        return [part.expand(-1, -1, HEADS, -1) for part in parts]

    def __call__(self, qkvz: torch.Tensor, rates: torch.Tensor) -> torch.Tensor:
        strengths, steps = rates.chunk(2, -1)
        decays = -self.log_rates.float().exp() * softplus(steps.float() + self.step_biases)
        read, _ = qwen.torch_chunk_gated_delta_rule(
            *self.convolve(qkvz), g=decays, beta=strengths.sigmoid(), use_qk_l2norm_in_kernel=True
        )
        y: torch.Tensor = qwen.Qwen3_5RMSNormGated(SIZE).to(qkvz.dtype)(read, qkvz[..., CHANNELS:].view_as(read))
        return y.flatten(2)


def step_gradients(layer: Layer, qkvz: torch.Tensor, rates: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
    rates = rates.clone().requires_grad_()
    y = torch.cat([layer(*parts) for parts in zip(qkvz.split(LENGTHS, 1), rates.split(LENGTHS, 1), strict=True)], 1)
    return torch.autograd.grad(y, rates, dy)[0][0, :, HEADS:].float()


def measure_decays() -> None:
    """The gradient of a head's dt_bias is the sum of those of its steps."""
    rows, of_sums, of_terms = sum(LENGTHS), [], []
    for _ in range(DRAWS):
        qkvz = normal(1, rows, CHANNELS + HEADS * SIZE, mean=1, deviation=0.5)
        layer, inputs = Layer.random(), (qkvz, normal(1, rows, 2 * HEADS), normal(1, rows, HEADS * SIZE))
        exact = step_gradients(layer, *(x.float() for x in inputs))
        error = (step_gradients(layer, *inputs) - exact).sum(0).abs()
        of_sums.append(error / exact.sum(0).abs())
        of_terms.append(error / exact.abs().sum(0))
    print(f"The worst error in {DRAWS * HEADS} gradients of dt_bias")
    print(f"  beside the gradient              {torch.cat(of_sums).max():7.1%}")
    print(f"  beside its terms' magnitudes     {torch.cat(of_terms).max():7.1%}")


def measure_first_rows(count: int = 512) -> None:
    """A sequence's first result is proportional to q.k, until the norm makes up for that."""
    layer, qkvz, rates = Layer.random(), normal(count, 1, CHANNELS + HEADS * SIZE), normal(count, 1, 2 * HEADS)
    exact = layer(qkvz.float(), rates.float())
    errors = (layer(qkvz, rates) - exact).norm(dim=2) / exact.norm(dim=2)
    q, k, _ = layer.convolve(qkvz.float())
    terms = (q * k)[:, :, 0]
    cancelling = (terms.norm(dim=2) / terms.sum(2).abs()).clamp(min=1)
    print(f"The worst error in {count} first rows")
    print(f"  beside the row                   {errors.max():7.1%}")
    print(f"  the same, had q.k not cancelled  {(errors / cancelling).max():7.1%}")


if __name__ == "__main__":
    torch.manual_seed(0)
    measure_decays()
    measure_first_rows()
