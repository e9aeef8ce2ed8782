"""Networks of your own: a graph of operations, its footprint, and the network that runs it."""

import json
import numbers
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _keel
from ._arrays import NUMPY_NAMES, Tensor, capsule_of, keel_type_of, widened
from ._models import Footprint, Model

Output = TypeVar("Output")


class Value:
    """A tensor of a graph. Arithmetic on it adds operations, and shapes broadcast as in NumPy."""

    __array_ufunc__ = None  # So that a NumPy number on the left leaves the arithmetic to this class.

    def __init__(self, graph: "Graph", native: _keel.Value) -> None:
        self._graph = graph
        self._native = native

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._native.shape)

    @property
    def dtype(self) -> str:
        """Named as in NumPy."""
        return NUMPY_NAMES.get(self._native.type, self._native.type)

    def __neg__(self) -> "Value":
        return self._graph.add("negate", self)

    def __add__(self, other: "Value | float") -> "Value":
        return self._graph.add("add", self, other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._graph.add("subtract", self, other)

    def __rsub__(self, other: float) -> "Value":
        return self._graph.add("subtract", other, self)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._graph.add("multiply", self, other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._graph.add("divide", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self._graph.add("divide", other, self)

    def __pow__(self, other: "Value | float") -> "Value":
        return self._graph.add("power", self, other)

    def __rpow__(self, other: float) -> "Value":
        return self._graph.add("power", other, self)

    def __matmul__(self, other: "Value") -> "Value":
        return self._graph.add("batched_matmul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"<keel.Value {self.dtype} {self.shape}>"


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.ravel().view(np.uint8)


def _plain(option: object) -> object:
    if isinstance(option, np.ndarray | np.generic):
        return option.tolist()
    raise TypeError(f"an option cannot be a {type(option).__name__}")


class Graph:
    """Operations in order, at fixed shapes. A mistake raises ValueError at once, and leaves the graph as it was."""

    def __init__(self, target: str = "auto", *, threads: int | None = None) -> None:
        """`target` is a device. For a footprint alone, it may be a card that is not here, such as "h100"."""
        self._native = _keel.NetworkGraph(target, threads or 0)
        self._inputs: dict[str, Value] = {}
        self._outputs: dict[str, Value] = {}

    def input(self, name: str, shape: Sequence[int], dtype: DTypeLike = "float32") -> Value:
        """What Network.run takes under this name."""
        self._inputs[name] = Value(self, self._native.input(name, keel_type_of(dtype), shape))
        return self._inputs[name]

    def weight(self, name: str, shape: Sequence[int], dtype: DTypeLike = "float32") -> Value:
        """The stored tensor of this name, converted as it loads. Layers declare their own."""
        return Value(self, self._native.weight(name, keel_type_of(dtype), shape))

    def constant(self, name: str, values: ArrayLike, dtype: DTypeLike = "float32") -> Value:
        """Values that are known now."""
        type_name = keel_type_of(dtype)
        if type_name == "bf16":
            return self.add("cast", self.constant(name, values), dtype=dtype)
        array = _converted(name, np.asarray(values), NUMPY_NAMES.get(type_name, type_name))
        return Value(self, self._native.constant(name, type_name, array.shape, _bytes_of(array)))

    @overload
    def add(
        self, operation: Literal["top_k"], /, *inputs: Value | float, name: str = "", **options: Any
    ) -> tuple[Value, Value]: ...
    @overload
    def add(self, operation: str, /, *inputs: Value | float, name: str = "", **options: Any) -> Value: ...
    def add(
        self, operation: str, /, *inputs: Value | float, name: str = "", **options: Any
    ) -> Value | tuple[Value, ...]:
        """Adds an operation, such as "exp" or "convolution". A layer loads NAME.weight and NAME.bias."""
        if options.get("dtype") is not None:
            options["dtype"] = keel_type_of(options["dtype"])
        operands = [self._operand_of(operand) for operand in inputs]
        results = _keel.add_operation(operation, name, operands, json.dumps(options, default=_plain))
        values = tuple(Value(self, result) for result in results)
        return values[0] if len(values) == 1 else values

    def output(self, name: str, value: Value) -> None:
        """What Network.run gives under this name."""
        self._native.output(name, value._native)
        self._outputs[name] = value

    @property
    def footprint(self) -> Footprint:
        """What a network would take. It needs no GPU and no weights."""
        return Footprint(**self._native.footprint)

    def _operand_of(self, operand: object) -> _keel.Value | float:
        # This is what == gives for two values, whatever they will hold.
        if isinstance(operand, bool):
            raise TypeError(
                'expected a Value or a number, found a bool; to compare values, use graph.add("equal", ...)'
            )
        if isinstance(operand, numbers.Real):
            return float(operand)
        if not isinstance(operand, Value):
            raise TypeError(f"expected a Value or a number, found {type(operand).__name__}; see Graph.constant")
        if operand._graph is not self:
            raise ValueError("an input belongs to another graph")
        return operand._native


class Network(Model):
    """A graph on its device, with all its memory allocated. Calls from several threads take turns."""

    _native: _keel.Network

    def __init__(self, graph: Graph, weights: str | os.PathLike[str] | None = None) -> None:
        """`weights` is a safetensors file or a folder that has one, with tensors as PyTorch saves them."""
        if weights is not None:
            Path(weights).stat()  # For FileNotFoundError.
        self._inputs = dict(graph._inputs)
        self._outputs = dict(graph._outputs)
        self._native = _keel.Network(graph._native, weights)
        self._turn = threading.Lock()

    def run(self, /, **inputs: object) -> dict[str, NDArray[Any]]:
        """Takes every input, and gives a copy of every output. NumPy lacks bfloat16, so that is widened to float32.

        An input is whatever NumPy can make an array of, or an array with DLPack on the network's GPU. Such an array,
        or one of bfloat16, must be dense and have the input's type.
        """
        return self._run(inputs, self._download)

    def run_on_device(self, /, **inputs: object) -> dict[str, Tensor]:
        """The same, but the copies stay on the network's device, for any library that reads DLPack."""
        return self._run(inputs, lambda name: Tensor(self._native.copy(name), 0))

    def _run(self, inputs: Mapping[str, object], fetch: Callable[[str], Output]) -> dict[str, Output]:
        if inputs.keys() != self._inputs.keys():
            raise TypeError(f"expected the inputs {sorted(self._inputs)}, found {sorted(inputs)}")
        capsules = {name: _capsule_for(name, value, inputs[name]) for name, value in self._inputs.items()}
        with self._turn:
            for name, capsule in capsules.items():
                self._native.write(name, capsule)
            self._native.run()
            return {name: fetch(name) for name in self._outputs}

    def _download(self, name: str) -> NDArray[Any]:
        value = self._outputs[name]
        array = np.empty(value.shape, np.uint16 if value.dtype == "bfloat16" else value.dtype)
        self._native.read(name, _bytes_of(array))
        return widened(array) if value.dtype == "bfloat16" else array


def _capsule_for(name: str, value: Value, given: Any) -> object:
    is_foreign = hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray)
    if is_foreign and (value.dtype == "bfloat16" or given.__dlpack_device__()[0] == _keel.DLPACK_CUDA):
        return capsule_of(given)
    if value.dtype == "bfloat16":
        raise ValueError(f"NumPy lacks bfloat16, so give '{name}' through DLPack, or make it float32 and cast it")
    return capsule_of(_array_for(name, value, given))


def _array_for(name: str, value: Value, given: ArrayLike) -> NDArray[Any]:
    array = np.asarray(given)
    if array.shape != value.shape:
        raise ValueError(f"expected '{name}' to have the shape {value.shape}, found {array.shape}")
    return _converted(name, array, value.dtype)


def _converted(name: str, array: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Floats are rounded, but no whole number may change."""
    if np.dtype(dtype).kind == "f":
        return array.astype(dtype, casting="same_kind", copy=False)
    with np.errstate(invalid="ignore"):
        whole = array.astype(dtype, copy=False)
    if whole is not array and not np.array_equal(whole, array):
        raise ValueError(f"'{name}' has values that {dtype} cannot hold")
    return whole
