"""Embedding, reranking, and classifying texts and images."""

import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias, Unpack

import numpy as np
from numpy.typing import NDArray

from . import _keel
from ._models import ImageOptions, Model, ModelName, TextOptions

Floats: TypeAlias = NDArray[np.float32]
Image: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview


class TextEncoder(Model):
    """A model that embeds, reranks or classifies texts. Calls from several threads take turns.

    A text that is longer than the context raises TextTooLongError, unless `truncate` is asked for.
    """

    _native: _keel.TextEncoder

    def __init__(self, model: ModelName, device: str = "auto", **options: Unpack[TextOptions]) -> None:
        self._native = _keel.TextEncoder(model, device, dict(options))
        self._turn = threading.RLock()

    @property
    def context(self) -> int:
        """The most tokens in a text or a pair."""
        return self._native.context

    @property
    def labels(self) -> list[str]:
        return self._native.labels

    def embed(self, texts: str | Iterable[str], *, truncate: bool = False) -> Floats:
        """A row for each text, or a vector for a lone one."""
        if isinstance(texts, str):
            return self.embed([texts], truncate=truncate).squeeze(0)
        listed = list(texts)
        with self._turn:
            return self._native.embed(listed, truncate)

    def classify(
        self, texts: str | Iterable[str] | Iterable[tuple[str, str]], *, truncate: bool = False, logits: bool = False
    ) -> Floats:
        """A row for each text or pair of texts, or a vector for a lone text, with each label's probability."""
        if isinstance(texts, str):
            return self.classify([texts], truncate=truncate, logits=logits).squeeze(0)
        listed = list(texts)
        are_pairs = bool(listed) and all(isinstance(text, tuple | list) and len(text) == 2 for text in listed)
        with self._turn:
            return (self._native.classify_pairs if are_pairs else self._native.classify)(listed, truncate, logits)

    def rerank(self, query: str, passages: Iterable[str], *, truncate: bool = False) -> Floats:
        """A score for each passage, in their order. The higher it is, the better the passage answers the query."""
        if len(self.labels) != 1:
            raise ValueError(f"a reranker has one label, and this model has {len(self.labels)}")
        if isinstance(passages, str):
            raise TypeError("expected a list of passages, found a str")
        return self.classify([(query, passage) for passage in passages], truncate=truncate, logits=True).squeeze(1)


class ImageClassifier(Model):
    """A model that decodes, prepares and classifies images. Calls from several threads take turns."""

    _native: _keel.ImageClassifier

    def __init__(self, model: ModelName, device: str = "auto", **options: Unpack[ImageOptions]) -> None:
        self._native = _keel.ImageClassifier(model, device, dict(options))
        self._turn = threading.RLock()

    @property
    def labels(self) -> list[str]:
        return self._native.labels

    def classify(self, images: Image | Iterable[Image], *, logits: bool = False) -> Floats:
        """A row for each image, or a vector for a lone one, with each label's probability.

        An image is a file's path or its bytes. The first that cannot be read raises BatchError, with its index.
        """
        if isinstance(images, str | os.PathLike | bytes | bytearray | memoryview):
            return self.classify([images], logits=logits).squeeze(0)
        listed = list(images)
        paths = [os.fspath(image) for image in listed if isinstance(image, str | os.PathLike)]
        with self._turn:
            if len(paths) == len(listed):
                return self._native.classify_files(paths, logits)
            return self._native.classify_encoded([_bytes_of(image) for image in listed], logits)


def _bytes_of(image: Image) -> bytes:
    if isinstance(image, str | os.PathLike):
        return Path(image).read_bytes()
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    raise TypeError(f"expected an image file's path or its bytes, found {type(image).__name__}")
