"""What pipelines and networks give, for NumPy and for anything that reads DLPack."""

import operator
from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _keel

NUMPY_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
KEEL_NAMES = {theirs: ours for ours, theirs in NUMPY_NAMES.items()}


def keel_type_of(dtype: DTypeLike) -> str:
    """Keel's name for one of NumPy's types, or for "bfloat16"."""
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    return KEEL_NAMES.get(name, name)


def widened(bfloat16_bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    words = bfloat16_bits.astype(np.uint32)
    words <<= 16
    return words.view(np.float32)


class Tensor:
    """Dense memory on the host or a GPU. It lasts as long as anything refers to it, whatever its maker does."""

    def __init__(self, batch: _keel.Batch, sample: int | None) -> None:
        self._batch = batch
        self._sample = sample

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._batch.shape(self._sample))

    @property
    def dtype(self) -> str:
        """Named as in NumPy."""
        return NUMPY_NAMES.get(self._batch.type, self._batch.type)

    @property
    def device(self) -> str:
        return self._batch.device

    def numpy(self) -> NDArray[Any]:
        """A view, or a copy if the tensor is on a GPU. NumPy lacks bfloat16, so that is widened to float32."""
        if self.dtype == "bfloat16":
            return widened(np.frombuffer(self._batch.download(self._sample), np.uint16)).reshape(self.shape)
        if self.device == "cpu":
            return np.from_dlpack(self)
        return np.frombuffer(self._batch.download(self._sample), self.dtype).reshape(self.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and (self.device != "cpu" or self.dtype == "bfloat16"):
            raise ValueError(f"NumPy cannot have {self.dtype} on {self.device} without a copy")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The memory has been written by now, so there is nothing for a stream to wait for."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            if (dl_device or self.__dlpack_device__()) != (_keel.DLPACK_CPU, 0) or copy is False:
                raise BufferError("a Keel tensor can be copied only to the host")
            return self.numpy().__dlpack__(max_version=max_version, copy=True)
        return self._batch.lend(self._sample).__dlpack__(max_version=max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, _, index = self.device.partition(":")
        return (_keel.DLPACK_CPU, 0) if kind == "cpu" else (_keel.DLPACK_CUDA, int(index))

    def __repr__(self) -> str:
        return f"<keel.Tensor {self.dtype} {self.shape} on {self.device}>"


class Batch(Tensor):
    """One output's samples. If they have one shape it is also a tensor, with the samples along its first axis."""

    def __init__(self, batch: _keel.Batch) -> None:
        super().__init__(batch, None)

    @property
    def layout(self) -> str:
        """A letter for each of a sample's axes, such as "HWC", or nothing."""
        return self._batch.layout

    def __len__(self) -> int:
        return self._batch.size

    def __getitem__(self, sample: SupportsIndex) -> Tensor:
        return Tensor(self._batch, range(len(self))[operator.index(sample)])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[sample] for sample in range(len(self)))

    def __repr__(self) -> str:
        return f"<keel.Batch of {len(self)} {self.dtype} samples on {self.device}>"


def capsule_of(array: Any) -> object:
    """Bytes, an array of any library that has DLPack, or whatever else NumPy can make an array of."""
    if isinstance(array, bytes | bytearray):
        array = np.frombuffer(array, np.uint8)
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack__"):
        array = np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED"])
    # Keel's copy follows this thread's default stream, which waits for the legacy one: DLPack's stream 1.
    stream = 1 if array.__dlpack_device__()[0] == _keel.DLPACK_CUDA else None
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        return array.__dlpack__(stream=stream)
