"""What every kind of model shares: devices, options and footprints."""

import os
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypedDict, Unpack

from . import _keel

ModelName: TypeAlias = str | os.PathLike[str]
"""A Hugging Face folder, or NAME[@REVISION] in the Hugging Face cache. Nothing is downloaded."""


class ModelOptions(TypedDict, total=False):
    weights: (
        Literal["fp32", "bf16", "fp16", "fp8", "int4", "int4-g64", "int4-g32", "fp8-block", "mxfp4", "nvfp4"] | None
    )
    sequences: int | None
    adapter: ModelName | None
    threads: int | None


class TextOptions(ModelOptions, total=False):
    context: int | None
    chunk: int | None


class LanguageOptions(TextOptions, total=False):
    cache: Literal["fp8"] | None
    cache_tokens: int | None
    snapshots: int | None
    speculate: int | None
    draft: ModelName | None
    chat_template: str | None
    generation_config: bool | None
    warm_up: bool | None
    launched: bool | None
    rank_timeout: float | None


class ImageOptions(ModelOptions, total=False):
    image_memory: int | None


class AnyOptions(LanguageOptions, total=False):
    image_memory: int | None


@dataclass(frozen=True)
class Device:
    id: str
    """What a `device` argument takes: "cpu" or "cuda:N"."""
    name: str
    memory: int


@dataclass(frozen=True)
class Footprint:
    """The bytes that a model requests of a device, exactly."""

    target: str
    weights: int
    state: int
    """A language model's KV cache."""
    activations: int
    scratch: int
    workspace: int
    total: int
    """The five above."""
    load_staging: int
    """Held only while loading."""
    images: int
    """The most that an image classifier takes to decode and prepare images."""
    peak: int
    """The three above."""
    pinned: int
    """Host memory, as `host_images` is, so no part of the totals."""
    host_images: int
    driver: int
    """An estimate of what the driver takes on top."""
    nccl: int
    """The same for NCCL, on one GPU of several."""
    capacity: int
    fits: bool
    """Whether the peak and those two are within the capacity."""


def devices() -> list[Device]:
    """The GPUs that can be used, and then the CPU."""
    return [Device(*fields) for fields in _keel.devices()]


def footprint(model: ModelName, target: str = "auto", **options: Unpack[AnyOptions]) -> Footprint:
    """The memory that a model of any kind would take with these options. It needs no GPU and no weights.

    `target` is a device, a card that need not be here, such as "h100", or a card's memory, such as "24GiB".
    A folder that does have weights is refused if it would not load.
    """
    return Footprint(**_keel.footprint(model, target, 0, 1, dict(options)))


def longest_context(
    model: ModelName,
    target: str = "auto",
    *,
    budget: int | None = None,
    ranks: int = 1,
    **options: Unpack[LanguageOptions],
) -> int | None:
    """The longest context with which a language model fits this many such targets, or None if it never does.

    `budget` bounds each one's peak, in bytes. By default it is its memory, less the driver's share and NCCL's.
    """
    return _keel.longest_context(model, target, budget, ranks, dict(options))


def quantize(
    model: ModelName, output: str | os.PathLike[str], *, weights: Literal["fp8", "int4", "int4-g64", "int4-g32"]
) -> None:
    """Writes a quantized copy of a model to a new folder, which appears whole or not at all. It needs no GPU.

    Loading that folder gives the same results as loading the original with these `weights`.
    """
    _keel.quantize(model, output, weights)


class Model:
    """A model that has been loaded. Its memory is freed once nothing refers to it."""

    _native: _keel.Service | _keel.TextEncoder | _keel.ImageClassifier | _keel.Network

    @property
    def device(self) -> str:
        return self._native.device

    @property
    def footprint(self) -> Footprint:
        return Footprint(**self._native.footprint)
