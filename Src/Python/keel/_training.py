"""Training a graph of your own."""

import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from . import _keel
from ._arrays import widened
from ._models import Footprint
from ._networks import Graph, Value, _bytes_of, _capsule_for, _plain

_Path: TypeAlias = str | os.PathLike[str]


class TrainingOptions(TypedDict, total=False):
    optimizer: Literal["adamw", "sgd"]
    learning_rate: float
    weight_decay: float
    decays_vectors: bool
    clip_norm: float | None
    beta1: float
    beta2: float
    epsilon: float
    momentum: float
    schedule: Literal["constant", "linear", "cosine"]
    warmup_steps: int
    total_steps: int
    accumulates: bool
    validates: bool
    recomputed: Sequence[str]
    seed: int
    frozen: Sequence[str]
    new: Sequence[str]
    lora: Sequence[str]
    lora_rank: int
    lora_alpha: float
    lora_dropout: float


@dataclass(frozen=True)
class TrainingFootprint:
    """The bytes that a trainer requests of a device, exactly. The first four add up to `whole.total`."""

    weights: int
    gradients: int
    optimizer: int
    """Its moments, and the float32 masters of bfloat16 weights."""
    activations: int
    """All else."""
    whole: Footprint
    parameters: int
    """How many numbers are trained."""


@dataclass(frozen=True)
class StepResult:
    loss: float
    """The sum over the step's micro-batches, and the mean over ranks."""
    gradient_norm: float
    """Before clipping."""
    learning_rate: float
    skipped: bool
    """The loss or a gradient was not finite, so nothing changed."""


class TrainingGraph(Graph):
    """What a loss is built in."""

    def __init__(self, native: _keel.NetworkGraph, training: bool) -> None:
        self._native = native
        self._inputs = {}
        self._outputs = {}
        self.training = training
        """False in the graph that validates."""


Loss: TypeAlias = Callable[[TrainingGraph], Value]


class _Builder:
    """Calls the user's function for Keel, and keeps the graphs."""

    def __init__(self, loss: Loss) -> None:
        self.loss = loss
        self.graphs: dict[bool, TrainingGraph] = {}

    def __call__(self, native: _keel.NetworkGraph, training: bool) -> _keel.Value:
        graph = self.graphs[training] = TrainingGraph(native, training)
        value = self.loss(graph)
        if not isinstance(value, Value):
            raise TypeError(f"expected the function to return its loss as a Value, found {type(value).__name__}")
        if value._graph is not graph:
            raise ValueError("the loss belongs to another graph")
        return value._native


def _footprint_of(fields: dict[str, Any]) -> TrainingFootprint:
    fields["whole"] = Footprint(**fields["whole"])
    return TrainingFootprint(**fields)


def training_footprint(
    loss: Loss, target: str = "auto", *, threads: int | None = None, ranks: int = 1, **options: Unpack[TrainingOptions]
) -> TrainingFootprint:
    """What a Trainer would take on each rank. It needs no GPU and no weights: `target` may be a card such as "h100"."""
    text = json.dumps(options, default=_plain)
    return _footprint_of(_keel.training_footprint(_Builder(loss), target, threads or 0, ranks, text))


class Trainer:
    """A loss and an optimizer on a device, with all their memory allocated. Calls from several threads take turns.

    `accumulate`, `step` and `validate` take every input of their graph, as Network.run does.
    """

    def __init__(
        self,
        loss: Loss,
        weights: _Path | None = None,
        *,
        device: str = "auto",
        threads: int | None = None,
        resume: _Path | None = None,
        launched: bool = False,
        rank_timeout: float | None = None,
        **options: Unpack[TrainingOptions],
    ) -> None:
        """`loss` builds a model in the graph that it is given, and returns one number to minimize.

        Without `weights` it starts from scratch. To `resume` a checkpoint, give the same weights and seed as before.

        With `launched=True` it joins the processes that mpirun or srun started. All make the same calls, with inputs of
        their own, and train one model.
        """
        for path in (weights, resume):
            if path is not None:
                Path(path).stat()  # For FileNotFoundError.
        builder = _Builder(loss)
        text = json.dumps(options, default=_plain)
        self._native = _keel.Trainer(builder, device, threads or 0, text, weights, resume, launched, rank_timeout)
        self._graphs = builder.graphs
        self._latest = self._graphs[True]
        self._turn = threading.Lock()

    @property
    def device(self) -> str:
        return self._native.device

    @property
    def footprint(self) -> TrainingFootprint:
        return _footprint_of(self._native.footprint)

    @property
    def steps(self) -> int:
        """How many there have been, those of a resumed run included."""
        with self._turn:
            return self._native.steps

    @property
    def notes(self) -> bytes:
        """Those of the checkpoint that it resumed."""
        return self._native.notes

    def accumulate(self, /, **inputs: object) -> None:
        """Runs a micro-batch that is not its step's last. Gradients add up, so divide each loss by the step's total."""
        with self._turn:
            self._write(inputs, self._graphs[True])
            self._native.accumulate()
            self._latest = self._graphs[True]

    def step(self, learning_rate: float | None = None, /, **inputs: object) -> int:
        """Runs the last micro-batch, or the only one, and the update. Returns the step's number without waiting.

        A learning rate takes the place of the schedule's.
        """
        with self._turn:
            self._write(inputs, self._graphs[True])
            step = self._native.step(learning_rate)
            self._latest = self._graphs[True]
            return step

    def result(self, step: int) -> StepResult:
        """Waits for one of the latest 16 steps, and for no later one."""
        with self._turn:
            return StepResult(*self._native.result(step))

    def validate(self, /, **inputs: object) -> float:
        """The loss as in inference. It changes nothing."""
        if False not in self._graphs:
            raise ValueError("this trainer has no validation graph: pass validates=True for one")
        with self._turn:
            self._write(inputs, self._graphs[False])
            loss = self._native.validate()
            self._latest = self._graphs[False]
            return loss

    def read(self, name: str) -> NDArray[Any]:
        """A copy of an output of the latest micro-batch or validation. bfloat16 is widened to float32."""
        with self._turn:
            if (value := self._latest._outputs.get(name)) is None:
                raise ValueError(f"expected one of the outputs {sorted(self._latest._outputs)}, found '{name}'")
            array = np.empty(value.shape, np.uint16 if value.dtype == "bfloat16" else value.dtype)
            self._native.read(name, _bytes_of(array))
        return widened(array) if value.dtype == "bfloat16" else array

    def save(self, path: _Path, notes: bytes = b"") -> None:
        """Writes a checkpoint, whole or not at all. The notes are your own, such as a position in the data."""
        with self._turn:
            self._native.save(path, notes)

    def save_weights(self, path: _Path, *, trained_only: bool = False) -> None:
        """Writes a safetensors file that a Network takes, or only the weights that training changes."""
        with self._turn:
            self._native.save_weights(path, trained_only)

    def _write(self, inputs: Mapping[str, object], graph: TrainingGraph) -> None:
        if inputs.keys() != graph._inputs.keys():
            raise TypeError(f"expected the inputs {sorted(graph._inputs)}, found {sorted(inputs)}")
        for name, value in graph._inputs.items():
            self._native.write(name, _capsule_for(name, value, inputs[name]), graph.training)
