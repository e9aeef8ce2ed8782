"""Chatting with a language model, and continuing and scoring texts."""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from numbers import Integral
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from . import _keel
from ._masks import MaskThread, TokenMask, refuse_from_mask
from ._models import LanguageOptions, Model, ModelName
from ._ranks import RankMemory
from ._replies import Reply, ReplyStream
from ._tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int]
Conversation: TypeAlias = str | Sequence[Mapping[str, Any]]


class DecodingOptions(TypedDict, total=False):
    """They are named as in OpenAI's API where it has them. The model's generation_config.json settles the rest."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    banned_token_ids: Sequence[int] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: bool | None
    top_logprobs: int | None
    json_schema: Mapping[str, Any] | None
    response_format: Mapping[str, Any] | None
    regex: str | None
    mask: TokenMask | None
    cache_salt: str | None


class GenerateOptions(DecodingOptions, total=False):
    add_special_tokens: bool | None


class ChatOptions(DecodingOptions, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None


def _plain(value: object) -> object:
    """For what json cannot write by itself."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range | set | frozenset):
        return list(value)
    raise TypeError(f"expected what JSON can hold, found {type(value).__name__}")


def _request_of(options: Mapping[str, Any], is_chat: bool) -> dict[str, Any]:
    """The body of one of OpenAI's requests, but for its prompt."""
    if unknown := options.keys() - (ChatOptions if is_chat else GenerateOptions).__optional_keys__:
        raise TypeError(f"there is no option '{min(unknown)}'")
    request = {name: value for name, value in options.items() if value is not None and name != "mask"}
    if "json_schema" in request:
        if "response_format" in request:
            raise ValueError("give json_schema or response_format, and not both")
        schema = {"name": "answer", "schema": request.pop("json_schema")}
        request["response_format"] = {"type": "json_schema", "json_schema": schema}
    alternatives = request.pop("top_logprobs", None)
    if not isinstance(wants_logprobs := request.pop("logprobs", False), bool):
        raise TypeError("'logprobs' must be True or False; 'top_logprobs' takes a number")
    if wants_logprobs or alternatives is not None:
        request |= {"logprobs": True, "top_logprobs": alternatives} if is_chat else {"logprobs": alternatives or 0}
    if isinstance(biases := request.get("logit_bias"), Mapping):
        request["logit_bias"] = {str(token): bias for token, bias in biases.items()}
    return request


def _split(given: object, element: type) -> tuple[list[Any], bool]:
    """Tells one prompt, which is a text or a list of such elements, from a list of prompts."""
    if isinstance(given, str):
        return [given], False
    if isinstance(given, bytes | bytearray | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"expected a str or a list, found {type(given).__name__}")
    items = list(given)
    return ([items], False) if items and isinstance(items[0], element) else (items, True)


def _messages_of(conversation: Conversation) -> Conversation:
    return [{"role": "user", "content": conversation}] if isinstance(conversation, str) else conversation


def _replies_of(streams: list[ReplyStream], is_batch: bool) -> Reply | list[Reply]:
    with ExitStack() as cancels:
        for stream in streams:
            cancels.enter_context(stream)
        replies = [stream.reply() for stream in streams]
    return replies if is_batch else replies[0]


class LanguageModel(Model):
    """A model that generates text, with its tokenizer and chat template.

    Any number of threads may use one at once. Up to `sequences` queries are answered together, and the rest wait.
    """

    _native: _keel.Service

    def __init__(self, model: ModelName, device: str = "auto", **options: Unpack[LanguageOptions]) -> None:
        """`device` is "cpu", "cuda", "cuda:N", or "auto" for the first GPU if there is one.

        The model is split over a list, such as "cuda:0,cuda:1". With `launched=True` it is split over the processes
        that mpirun or srun started, all the others of which must call `follow`.
        """
        self._native = _keel.Service(model, device, dict(options))
        self.tokenizer = Tokenizer._around(self._native.tokenizer)

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its reply."""
        return self._native.context

    @property
    def rank_memory(self) -> list[RankMemory]:
        """Of each device that the model is split over."""
        return [RankMemory(*fields) for fields in self._native.rank_memory]

    @property
    def has_chat_template(self) -> bool:
        return self._native.has_chat_template

    # To a type checker a str is also a sequence of str, and an empty list is one of anything.
    @overload
    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Reply: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Iterable[Prompt], **options: Unpack[GenerateOptions]) -> list[Reply]: ...
    def generate(self, prompt: Prompt | Iterable[Prompt], **options: Unpack[GenerateOptions]) -> Reply | list[Reply]:
        """Continues a text or a list of ids as it stands. A list of prompts gives a list of replies."""
        prompts, is_batch = _split(prompt, Integral)
        return _replies_of(self._submit("prompt", prompts, options), is_batch)

    def generate_stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> ReplyStream:
        """The same for one prompt, giving the reply as it comes."""
        return self._submit("prompt", [prompt], options)[0]

    @overload
    def chat(self, messages: Conversation, **options: Unpack[ChatOptions]) -> Reply: ...  # type: ignore[overload-overlap]
    @overload
    def chat(self, messages: Iterable[Conversation], **options: Unpack[ChatOptions]) -> list[Reply]: ...
    def chat(
        self, messages: Conversation | Iterable[Conversation], **options: Unpack[ChatOptions]
    ) -> Reply | list[Reply]:
        """Answers a user's text, or a list of OpenAI's messages. A list of either gives a list of replies."""
        conversations, is_batch = _split(messages, Mapping)
        return _replies_of(self._submit("messages", map(_messages_of, conversations), options), is_batch)

    def chat_stream(self, messages: Conversation, **options: Unpack[ChatOptions]) -> ReplyStream:
        """The same for one conversation, giving the reply as it comes."""
        return self._submit("messages", [_messages_of(messages)], options)[0]

    def score(self, text: Prompt, *, stride: int | None = None, add_special_tokens: bool = True) -> NDArray[np.float32]:
        """The log-probability of each token after the first, of a text or a list of ids.

        One that is longer than the context is read in windows of that length. They start `stride` tokens apart, by
        default half a context.
        """
        refuse_from_mask(self._native)
        if isinstance(text, bytes | bytearray):
            raise TypeError(f"expected a str or a list of ids, found {type(text).__name__}")
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens) if isinstance(text, str) else text
        return np.array(self._native.score([operator.index(each) for each in ids], stride), np.float32)

    def _submit(self, key: str, prompts: Iterable[object], options: Mapping[str, Any]) -> list[ReplyStream]:
        refuse_from_mask(self._native)
        request = _request_of(options, is_chat=key == "messages")
        bodies = [json.dumps(request | {key: prompt}, default=_plain, allow_nan=False) for prompt in prompts]
        if (mask := options.get("mask")) is None:
            return [ReplyStream(native, self._native, None) for native in self._native.submit(bodies, None)]

        masks = MaskThread(self._native, mask)
        try:
            masks.start()
            return [ReplyStream(native, self._native, masks) for native in self._native.submit(bodies, masks.relay)]
        except BaseException:
            masks.relay.close()
            raise
