"""Fine-tuning a folder's language model or text classifier on a file, as `keel train` does."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypedDict, Unpack

from . import _keel
from ._models import ModelName

_Path: TypeAlias = str | os.PathLike[str]


class FineTuningOptions(TypedDict, total=False):
    """Those of `keel train`, with the same defaults. `budget` bounds the peak, in bytes."""

    weights: Literal["fp32", "bf16", "fp8", "int4", "int4-g64", "int4-g32", "fp8-block", "mxfp4", "nvfp4"] | None
    threads: int | None
    context: int | None
    sequences: int | None
    chunk: int | None
    accumulate: int | None
    recompute: int | None
    budget: int | None
    lora: int | None
    lora_alpha: float | None
    lora_layers: Sequence[str] | None
    dropout: float | None
    steps: int | None
    epochs: int | None
    learning_rate: float | None
    schedule: Literal["constant", "linear", "cosine"] | None
    warmup: int | None
    weight_decay: float | None
    clip: float | None
    seed: int | None
    chat_template: str | None
    labels: Sequence[str] | None
    validate: _Path | None
    validate_every: int | None
    save_every: int | None
    resume: bool | None
    launched: bool | None
    rank_timeout: float | None


@dataclass(frozen=True)
class FineTuningPlan:
    """What a run would do, and the bytes that it requests of a device, exactly."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    total: int
    """The four above."""
    peak: int
    """With what is held only while loading."""
    fits: bool
    parameters: int
    """How many numbers are trained."""
    context: int
    chunk: int
    recompute: int
    steps: int
    examples: int
    labels: list[str]
    ranks: int
    """The bytes are those of each."""


@dataclass(frozen=True)
class FineTuningStep:
    loss: float
    gradient_norm: float
    """Before clipping."""
    learning_rate: float
    skipped: bool
    """The loss or a gradient was not finite, so no weight changed."""
    tokens: int
    validation_loss: float | None


def plan_fine_tuning(
    model: ModelName,
    data: _Path | None = None,
    *,
    target: str = "auto",
    ranks: int = 1,
    **options: Unpack[FineTuningOptions],
) -> FineTuningPlan:
    """It needs no GPU and no weights. `target` is as for `footprint`. Without data, steps and examples are zero."""
    return FineTuningPlan(**_keel.plan_fine_tuning(model, data, target, ranks, dict(options)))


class FineTuner:
    """Reads all the data, and then loads the model. Bad examples raise RuntimeError, which names their lines.

    `output` is a new or empty folder, or that of the run to resume. `device` may be a list, such as "cuda:0,cuda:1".
    With `launched=True` it joins the processes that mpirun or srun started, which all make the same calls.
    """

    def __init__(
        self, model: ModelName, data: _Path, output: _Path, device: str = "auto", **options: Unpack[FineTuningOptions]
    ) -> None:
        self._native = _keel.FineTuner(model, data, output, device, dict(options))

    @property
    def device(self) -> str:
        return self._native.device

    @property
    def plan(self) -> FineTuningPlan:
        return FineTuningPlan(**self._native.plan)

    @property
    def history(self) -> list[FineTuningStep]:
        """Every step so far, those before a resume included."""
        return [FineTuningStep(*fields) for fields in self._native.history]

    @property
    def done(self) -> bool:
        return self._native.done

    def run(self, on_step: Callable[[FineTuningStep], object] | None = None) -> list[FineTuningStep]:
        """Takes the steps that are left, writes the result, and returns the history.

        Ctrl-C saves a checkpoint first. Under a launcher it does so on any rank, and raises KeyboardInterrupt on all.
        """
        try:
            while not self.done:
                step = self.step()
                if on_step is not None:
                    on_step(step)
                if self._native.stopping:
                    raise KeyboardInterrupt
        except KeyboardInterrupt:
            self._native.request_stop()
            while not (self._native.stopping or self.done):
                self.step()  # Ranks in other processes hear of it here.
            if self._native.stopping:
                self.checkpoint()
            else:
                self.finish()  # It came after the last step, so the others are doing this.
            raise
        self.finish()
        return self.history

    def step(self) -> FineTuningStep:
        """Takes the next step, and validates or saves a checkpoint if that is due."""
        return FineTuningStep(*self._native.step())

    def checkpoint(self) -> None:
        self._native.checkpoint()

    def finish(self) -> None:
        """Writes the adapter or the model as it stands, and then a checkpoint. It warns if the loss has blown up."""
        self._native.finish()
        if (warning := self._native.warning) is not None:
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
