"""Embedding, reranking, and classifying texts and images."""

import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from . import _keel
from ._models import ImageOptions, Model, ModelName, TextOptions

Floats: TypeAlias = NDArray[np.float32]
Image: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview
Aggregation: TypeAlias = Literal["simple", "first", "average", "max", "none"]


@dataclass(frozen=True)
class Entity:
    """Something that a token classifier found, from `start` up to `end` of a text."""

    label: str
    score: float
    text: str
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class TokenVectors:
    """An id, a place in the text and a row for each token. Those of the template and the prompt are at (0, 0)."""

    ids: list[int]
    offsets: list[tuple[int, int]]
    vectors: Floats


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

    @property
    def prompts(self) -> dict[str, str]:
        """The folder's, by name."""
        return self._native.prompts

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool = False,
    ) -> Floats:
        """A row for each text, or a vector for a lone one.

        `prompt`, or the folder's that is called `prompt_name`, goes ahead of each text. `dimensions` keeps only a
        vector's first numbers, and `normalize` then scales it to a length of one.
        """
        listed = _listed(texts)
        with self._turn:
            vectors = self._native.embed(listed, truncate, prompt, prompt_name, dimensions, normalize)
        return vectors.squeeze(0) if isinstance(texts, str) else vectors

    @overload
    def embed_tokens(  # type: ignore[overload-overlap]
        self, texts: str, *, truncate: bool = ..., prompt: str | None = ..., prompt_name: str | None = ...
    ) -> TokenVectors: ...
    @overload
    def embed_tokens(
        self, texts: Iterable[str], *, truncate: bool = ..., prompt: str | None = ..., prompt_name: str | None = ...
    ) -> list[TokenVectors]: ...
    def embed_tokens(
        self,
        texts: str | Iterable[str],
        *,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> TokenVectors | list[TokenVectors]:
        """The vectors of each text's tokens, or of a lone text's."""
        listed = _listed(texts)
        with self._turn:
            found = self._native.embed_tokens(listed, truncate, prompt, prompt_name)
        results = [TokenVectors(*fields) for fields in found]
        return results[0] if isinstance(texts, str) else results

    @overload
    def find_entities(  # type: ignore[overload-overlap]
        self, texts: str, *, aggregation: Aggregation = ..., truncate: bool = ...
    ) -> list[Entity]: ...
    @overload
    def find_entities(
        self, texts: Iterable[str], *, aggregation: Aggregation = ..., truncate: bool = ...
    ) -> list[list[Entity]]: ...
    def find_entities(
        self, texts: str | Iterable[str], *, aggregation: Aggregation = "simple", truncate: bool = False
    ) -> list[Entity] | list[list[Entity]]:
        """What a token classifier finds in each text, or in a lone one. `aggregation` is as in transformers."""
        listed = _listed(texts)
        with self._turn:
            found = self._native.find_entities(listed, aggregation, truncate)
        results = [
            [Entity(label, score, text[start:end], start, end) for label, score, start, end in entities]
            for text, entities in zip(listed, found, strict=True)
        ]
        return results[0] if isinstance(texts, str) else results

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
    """A model that decodes images, and classifies or embeds them. Calls from several threads take turns."""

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
        return self._run(
            images,
            lambda paths: self._native.classify_files(paths, logits),
            lambda encoded: self._native.classify_encoded(encoded, logits),
        )

    def embed(self, images: Image | Iterable[Image]) -> Floats:
        """The same for each image's embedding, which is not scaled to a length of one."""
        return self._run(images, self._native.embed_files, self._native.embed_encoded)

    def _run(
        self,
        images: Image | Iterable[Image],
        on_files: Callable[[list[str]], Floats],
        on_encoded: Callable[[list[bytes]], Floats],
    ) -> Floats:
        if isinstance(images, str | os.PathLike | bytes | bytearray | memoryview):
            return self._run([images], on_files, on_encoded).squeeze(0)
        listed = list(images)
        paths = [os.fspath(image) for image in listed if isinstance(image, str | os.PathLike)]
        with self._turn:
            return on_files(paths) if len(paths) == len(listed) else on_encoded([_bytes_of(image) for image in listed])


def _listed(texts: str | Iterable[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def _bytes_of(image: Image) -> bytes:
    if isinstance(image, str | os.PathLike):
        return Path(image).read_bytes()
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    raise TypeError(f"expected an image file's path or its bytes, found {type(image).__name__}")
