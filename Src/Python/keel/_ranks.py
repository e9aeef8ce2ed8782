"""Language models that are split over several devices, each of which is a rank."""

from dataclasses import dataclass
from typing import NamedTuple, Unpack

from . import _keel
from ._models import Footprint, LanguageOptions, ModelName


class Rank(NamedTuple):
    rank: int
    ranks: int


@dataclass(frozen=True)
class RankMemory:
    """The device memory of one rank, as it was once the model had loaded."""

    device: str
    planned: int
    allocated: int
    nccl: int
    """What NCCL took besides."""


def launched_rank() -> Rank:
    """This process's place among those that mpirun or srun started, and otherwise rank 0 of 1."""
    return Rank(*_keel.launched_rank())


def follow(
    model: ModelName,
    device: str = "auto",
    *,
    adapter: ModelName | None = None,
    threads: int | None = None,
    rank_timeout: float | None = None,
) -> None:
    """For every launched rank but the first, which makes a LanguageModel with `launched=True`.

    It runs this rank's share of that model, with the first's options, and returns once the model has been freed.
    """
    _keel.follow(model, device, {"adapter": adapter, "threads": threads, "rank_timeout": rank_timeout})


def rank_footprints(
    model: ModelName, target: str = "auto", *, ranks: int, **options: Unpack[LanguageOptions]
) -> list[Footprint]:
    """As `footprint`, for each rank of a language model that is split over this many such targets."""
    return [Footprint(**_keel.footprint(model, target, rank, ranks, dict(options))) for rank in range(max(ranks, 1))]


def fewest_ranks(model: ModelName, target: str = "auto", **options: Unpack[LanguageOptions]) -> int | None:
    """The fewest such targets that a language model fits, or None if 64 are too few."""
    return _keel.fewest_ranks(model, target, dict(options))
