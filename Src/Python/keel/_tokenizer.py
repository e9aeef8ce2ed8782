import operator
from collections.abc import Iterable
from typing import NamedTuple, Self, SupportsIndex

from . import _keel
from ._models import ModelName


class PlacedToken(NamedTuple):
    """A token that came from `text[start:end]`. One that was added around the text has 0, 0 and no word."""

    id: int
    start: int
    end: int
    word: int | None


class Tokenizer:
    """Turns text into token ids and back, as transformers' AutoTokenizer does."""

    def __init__(self, model: ModelName) -> None:
        """From a model's name or folder, or from a lone tokenizer.json."""
        self._native = _keel.Tokenizer(model)

    @classmethod
    def _around(cls, native: _keel.Tokenizer) -> Self:
        tokenizer = cls.__new__(cls)
        tokenizer._native = native
        return tokenizer

    def encode(self, text: str, *, add_special_tokens: bool = True, match_special_tokens: bool = True) -> list[int]:
        """Turn `match_special_tokens` off for text in which "<|endoftext|>" and its like must stay text."""
        return self._native.encode(text, add_special_tokens, match_special_tokens)

    def encode_with_offsets(
        self, text: str, *, add_special_tokens: bool = True, match_special_tokens: bool = True
    ) -> list[PlacedToken]:
        """The same tokens, with the offsets and word ids that the tokenizers library gives them."""
        rows = self._native.encode_with_offsets(text, add_special_tokens, match_special_tokens)
        return [PlacedToken(*row) for row in rows]

    def decode(self, ids: Iterable[SupportsIndex], *, skip_special_tokens: bool = True) -> str:
        """Bytes that make no character become U+FFFD."""
        return self._native.decode([operator.index(each) for each in ids], skip_special_tokens)

    def token_to_id(self, token: str) -> int | None:
        """The token is spelt as in the tokenizer's file."""
        return self._native.find(token)

    def token_bytes(self, token_id: SupportsIndex) -> bytes:
        """What a token adds in the middle of a text, which may be only a part of a character."""
        return self._native.bytes_of(operator.index(token_id))

    def __len__(self) -> int:
        """One more than the largest id. A model's vocabulary may be larger."""
        return self._native.size
