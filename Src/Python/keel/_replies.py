"""A language model's answers, whole or as they come."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

from . import _keel
from ._masks import MaskThread, refuse_from_mask

Result = TypeVar("Result")


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


class LogProb(NamedTuple):
    """The model's own log-probability for a token, before penalties, masks and temperature."""

    id: int
    logprob: float
    top: dict[int, float]
    """The same for the likeliest ids, the likeliest first."""


@dataclass(frozen=True)
class ReplyPart:
    """Some of a reply. It prints as its text, and its tool calls are whole."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    ids: list[int] = field(repr=False)
    """They can run ahead of the text, which is held back while it might start a stop string or a tool call."""
    logprobs: list[LogProb] = field(repr=False)
    """For each of the ids, if they were asked for."""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Reply(ReplyPart):
    """All the parts together, and how they came about."""

    stop_reason: str
    """One of stop_token, stop_string, max_tokens, context_full, cancelled and nothing_allowed."""
    prompt_ids: list[int] = field(repr=False)
    cached_tokens: int
    """Of the prompt's: those that were in the cache already."""
    seed: int = field(repr=False)
    drafted_tokens: int = field(repr=False)
    accepted_tokens: int = field(repr=False)
    seconds_to_first_token: float = field(repr=False, compare=False)
    seconds_to_last_token: float = field(repr=False, compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """In OpenAI's form, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
                }
                for call in self.tool_calls
            ]
        return message


def _typed(fields: dict[str, Any]) -> dict[str, Any]:
    calls = [ToolCall(call_id, name, json.loads(arguments)) for call_id, name, arguments in fields["tool_calls"]]
    return fields | {"tool_calls": calls, "logprobs": [LogProb(*each) for each in fields["logprobs"]]}


class ReplyStream(Iterator[ReplyPart]):
    """A reply on its way. Leaving its `with` block cancels the query, and so does dropping it."""

    def __init__(self, native: _keel.ReplyStream, service: _keel.Service, masks: MaskThread | None) -> None:
        self._native = native
        self._service = service
        self._masks = masks

    def __next__(self) -> ReplyPart:
        """Waits for more, and returns all that is new."""
        fields = self._wait(self._native.next)
        if fields is None:
            raise StopIteration
        return ReplyPart(**_typed(fields))

    def reply(self) -> Reply:
        """Waits for the end, and returns the whole reply, with the parts that have been taken."""
        fields = _typed(self._wait(self._native.wait))
        fields["stop_reason"] = re.sub("(?=[A-Z])", "_", fields["stop_reason"]).lower()
        return Reply(**fields)

    def cancel(self) -> None:
        """The reply soon ends, with what it has so far. Any thread may call this."""
        self._native.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def _wait(self, wait: Callable[[], Result]) -> Result:
        refuse_from_mask(self._service)
        try:
            return wait()
        except BaseException as error:
            # A traceback can keep this stream alive for long after a Ctrl-C.
            self.cancel()
            if self._masks:
                self._masks.relay.close()
                if self._masks.failure and isinstance(error, RuntimeError):
                    raise self._masks.failure from None
            raise
