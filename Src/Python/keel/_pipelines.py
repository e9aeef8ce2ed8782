"""Data pipelines, built here or serialized by DALI."""

import threading
from collections.abc import Iterator
from typing import Any, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import DTypeLike

from . import _keel
from ._arrays import Batch, capsule_of, keel_type_of
from ._keel import Edge


class PipelineOptions(TypedDict, total=False):
    batch_size: int | None
    threads: int | None
    device: str | None
    seed: int | None
    depth: int | None
    host_depth: int | None
    device_bytes_cap: int | None
    host_bytes_cap: int | None


def _argument_of(name: str, value: Any) -> object:
    if name == "dtype" and not isinstance(value, int):
        return _keel.code_of_type(keel_type_of(value))
    if isinstance(value, list | tuple):
        return [_argument_of(name, element) for element in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.ravel().tolist() if value.ndim > 0 else value.item()
    if hasattr(value, "__fspath__"):
        return value.__fspath__()
    if isinstance(value, bool | int | float | str | Edge):
        return value
    raise TypeError(f"the argument '{name}' cannot be a {type(value).__name__}")


def _feed_of(name: str, batch: object, layout: str = "") -> tuple[str, list[object], bool, str]:
    if isinstance(batch, list | tuple | Batch):
        return name, [capsule_of(sample) for sample in batch], False, layout
    if hasattr(batch, "__dlpack__"):
        return name, [capsule_of(batch)], True, layout
    raise TypeError(f"expected a list of samples or an array for '{name}', found {type(batch).__name__}")


class PipelineGraph:
    """What a pipeline does. Operators and their arguments have DALI's names, and are checked by Pipeline."""

    def __init__(self) -> None:
        self._native = _keel.Graph()

    @overload
    def add(self, operator: str, /, *inputs: Edge, outputs: None = None, **arguments: object) -> Edge: ...
    @overload
    def add(self, operator: str, /, *inputs: Edge, outputs: int, **arguments: object) -> list[Edge]: ...
    def add(
        self, operator: str, /, *inputs: Edge, outputs: int | None = None, **arguments: object
    ) -> Edge | list[Edge]:
        """Adds an operator, on the GPU if an input is there or `device` says so.

        An edge as an argument gives each sample its own value. With a number of `outputs`, the result is a list.
        """
        given = {name: _argument_of(name, value) for name, value in arguments.items() if value is not None}
        edges = self._native.add(operator, inputs, 1 if outputs is None else outputs, given)
        return edges[0] if outputs is None else edges

    def input(
        self,
        name: str,
        dtype: DTypeLike | None = None,
        ndim: int | None = None,
        layout: str | None = None,
        **arguments: Any,
    ) -> Edge:
        """Adds an ExternalSource, which the caller feeds. What is not declared may be anything."""
        edge: Edge = self.add("ExternalSource", name=name, dtype=dtype, ndim=ndim, layout=layout, **arguments)
        return edge

    def output(self, *edges: Edge) -> None:
        for edge in edges:
            self._native.output(edge)

    def serialize(self, **options: Unpack[PipelineOptions]) -> bytes:
        """In DALI's format."""
        return self._native.serialize(dict(options))


class Pipeline:
    """Runs a graph on batch after batch, ahead of the caller where it can.

    Any thread may feed it. Other calls from several threads take turns.
    """

    def __init__(self, graph: PipelineGraph | bytes, **options: Unpack[PipelineOptions]) -> None:
        """Bytes are from DALI's Pipeline.serialize(), and bring options of their own, which these override."""
        native = graph._native if isinstance(graph, PipelineGraph) else _keel.parse_pipeline(bytes(memoryview(graph)))
        self._native = _keel.Pipeline(native, dict(options))
        self._turn = threading.RLock()

    @property
    def inputs(self) -> list[str]:
        return self._native.inputs

    @property
    def batch_size(self) -> int:
        return self._native.batch_size

    def feed(self, name: str, batch: object, layout: str = "") -> None:
        """Queues a copy of a batch: a list of samples, or one array with the samples along its first axis.

        Arrays may be NumPy's or any with DLPack, on the host or the pipeline's GPU. A sample may also be bytes.
        """
        self._native.feed(_feed_of(name, batch, layout))

    def run(self, /, **batches: object) -> tuple[Batch, ...]:
        """Feeds any batches given, and returns the oldest outputs not yet taken.

        A batch that fails raises BatchError, and the next call gives the next batch.
        """
        feeds = [_feed_of(name, batch) for name, batch in batches.items()]
        with self._turn:
            return tuple(Batch(output) for output in self._native.run(feeds))

    def __iter__(self) -> Iterator[tuple[Batch, ...]]:
        """Readers start again after each epoch, so this has no end."""
        while True:
            yield self.run()

    def epoch_size(self, reader: str) -> int:
        """How many samples the reader of that name has."""
        return self._native.epoch_size(reader)

    def checkpoint(self, user_data: bytes = b"") -> bytes:
        """The state after the last batch that run() gave."""
        with self._turn:
            return self._native.checkpoint(user_data)

    def restore(self, checkpoint: bytes) -> bytes:
        """Before the first run, goes on from a checkpoint, and returns its user data."""
        with self._turn:
            return self._native.restore(checkpoint)
