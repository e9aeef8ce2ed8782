"""Chats and completions, through OpenAI's client, which checks each answer against its own types."""

import json
import re
import shutil

import jsonschema
import openai
import pytest
from serving import Server, events, patch_weights, read_response

WEATHER = {
    "type": "object",
    "properties": {"unit": {"enum": ["celsius", "fahrenheit"]}, "hourly": {"type": "boolean"}},
    "required": ["unit", "hourly"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The forecast", "parameters": WEATHER}}]


@pytest.fixture
def ask(learnt):
    return {"model": "tiny", "messages": [{"role": "user", "content": learnt["prompt"]}], "max_tokens": 32}


def complete(client, **request):
    return client.completions.create(model="tiny", **request)


def stream_completion(client, **request):
    # The client's type for a completion wrongly demands a finish_reason in every chunk.
    lenient = client.copy(_extra_kwargs={"_strict_response_validation": False})
    return list(complete(lenient, stream=True, **request))


def test_chat_gives_what_transformers_gives(client, ask, learnt):
    answer = client.chat.completions.create(**ask)
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", learnt["greedyText"])
    assert (choice.finish_reason, choice.logprobs, answer.model) == ("length", None, "tiny")
    prompt = len(learnt["promptIds"])
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (prompt, 32)
    assert answer.usage.total_tokens == prompt + 32


def test_chat_streams(client, ask, learnt):
    *chunks, last = client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == learnt["greedyText"]
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [choice.finish_reason for choice in choices] == [None] * (len(chunks) - 1) + ["length"]
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    assert (last.choices, last.usage.completion_tokens) == ([], 32)


def test_a_stream_has_usage_only_if_asked_and_ends_with_done(server, ask):
    response = server.request("POST", "/v1/chat/completions", ask | {"stream": True})
    *chunks, done = events(response)
    assert (response.headers["Content-Type"], done) == ("text/event-stream", "[DONE]")
    assert all("usage" not in chunk and len(chunk["choices"]) == 1 for chunk in chunks)


def test_a_stream_over_http_1_0_has_no_chunks(server, learnt):
    body = json.dumps({"prompt": learnt["prompt"], "max_tokens": 32, "stream": True}).encode()
    with server.send(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)) as client:
        response = read_response(client)
        *chunks, _ = events(response)
    assert "Transfer-Encoding" not in response.headers
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == learnt["greedyText"]


def test_a_stop_string_is_left_out(client, ask, learnt):
    expected = learnt["greedyText"].partition("the fire")[0]
    (choice,) = client.chat.completions.create(**ask, stop=["the fire"]).choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")
    chunks = client.chat.completions.create(**ask, stop="the fire", stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected


def test_a_full_context_ends_the_answer(client):
    answer = complete(client, prompt=[5] * 500, max_tokens=100, extra_body={"ignore_eos": True})
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 12)


def test_choices_differ_and_repeat(client, ask):
    ask |= {"temperature": 1, "seed": 7}
    answer = client.chat.completions.create(**ask, n=3)
    texts = [choice.message.content for choice in answer.choices]
    assert [choice.index for choice in answer.choices] == [0, 1, 2]
    assert len(set(texts)) == 3
    assert answer.usage.prompt_tokens == client.chat.completions.create(**ask).usage.prompt_tokens
    with client.chat.completions.stream(**ask, n=3) as stream:
        streamed = ["", "", ""]
        for event in stream:
            for choice in event.chunk.choices if event.type == "chunk" else []:
                streamed[choice.index] += choice.delta.content or ""
    assert streamed == texts


def test_cached_tokens_are_counted_within_a_salt(client, learnt):
    def cached(salt):
        answer = complete(client, prompt=learnt["ids"][:200], max_tokens=1, extra_body={"cache_salt": salt})
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached("first"), cached("first"), cached("second")] == [0, 192, 0]


def test_completions_take_texts_ids_and_lists_of_either(client, learnt):
    text, ids = learnt["prompt"], learnt["promptIds"]
    for prompt in (text, ids, [text], [ids]):
        assert complete(client, prompt=prompt, max_tokens=32).choices[0].text == learnt["greedyText"]
    other = complete(client, prompt="It was", max_tokens=32)
    answer = complete(client, prompt=[text, "It was"], max_tokens=32, n=2)
    assert [choice.text for choice in answer.choices] == [learnt["greedyText"]] * 2 + [other.choices[0].text] * 2
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids) + other.usage.prompt_tokens, 128)


def test_a_completion_streams_and_has_16_tokens_by_default(client, learnt):
    *chunks, last = stream_completion(client, prompt=learnt["prompt"], stream_options={"include_usage": True})
    text = "".join(chunk.choices[0].text for chunk in chunks)
    assert text and learnt["greedyText"].startswith(text)
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 16)


def test_log_probabilities_are_those_of_transformers(client, learnt):
    for length in (1, 20, 150):
        forced = {str(learnt["ids"][length]): 100}
        answer = complete(client, prompt=learnt["ids"][:length], max_tokens=1, logprobs=0, logit_bias=forced)
        assert answer.choices[0].logprobs.token_logprobs == pytest.approx([learnt["logProbs"][length - 1]], abs=1e-3)


def test_log_probabilities_in_each_shape(client, ask, learnt):
    ask |= {"logprobs": True, "top_logprobs": 3}
    tokens = client.chat.completions.create(**ask).choices[0].logprobs.content
    assert bytes(byte for token in tokens for byte in token.bytes).decode() == learnt["greedyText"]
    for token in tokens:
        assert len(token.top_logprobs) == 3
        assert (token.top_logprobs[0].token, token.top_logprobs[0].logprob) == (token.token, token.logprob)

    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**ask, stream=True)]
    streamed = [token.logprob for chunk in chunks if chunk.logprobs for token in chunk.logprobs.content]
    assert streamed == pytest.approx([token.logprob for token in tokens], abs=1e-4)

    old = complete(client, prompt=learnt["prompt"], max_tokens=32, logprobs=3).choices[0].logprobs
    assert old.tokens == [token.token for token in tokens]
    assert [list(top) for top in old.top_logprobs] == [[top.token for top in token.top_logprobs] for token in tokens]
    assert old.text_offset == [len("".join(old.tokens[:count])) for count in range(32)]


def test_part_of_a_character_is_spelt_in_bytes(client, ask):
    request = ask | {"logprobs": True, "extra_body": {"regex": "é"}}
    (choice,) = client.chat.completions.create(**request).choices
    assert choice.message.content == "é"
    assert [(token.token, token.bytes) for token in choice.logprobs.content[:2]] == [
        ("bytes:\\xc3", [0xC3]),
        ("bytes:\\xa9", [0xA9]),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_answers_follow_a_schema(client, ask, seed):
    schema = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER}}
    ask |= {"max_tokens": 200, "temperature": 1, "seed": seed, "response_format": schema}
    (choice,) = client.chat.completions.create(**ask).choices
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), WEATHER)


def test_each_prompt_follows_a_regular_expression(client):
    answer = complete(client, prompt=["It was", "She had"], extra_body={"regex": '[0-9]{3}"\\\\\n'})
    assert [bool(re.fullmatch('[0-9]{3}"\\\\\n', choice.text)) for choice in answer.choices] == [True, True]


def test_tools_are_called_and_answered(client, ask):
    ask |= {"max_tokens": 200, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    (choice,) = client.chat.completions.create(**ask).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)

    with client.chat.completions.stream(**ask) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert streamed.finish_reason == "tool_calls"
    assert [each.function.arguments for each in streamed.message.tool_calls] == [call.function.arguments]

    ask["messages"] += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It was raining"}]
    (after,) = client.chat.completions.create(**ask | {"tool_choice": "none", "max_tokens": 4}).choices
    assert after.message.content and not after.message.tool_calls


def test_reasoning_is_apart_from_the_answer(chat_model, tmp_path, client_of, ask):
    (tmp_path / "template").write_text("{{ messages[0].content }}{% if enable_thinking %}<think>{% endif %}")
    ask["extra_body"] = {"chat_template_kwargs": {"enable_thinking": True}}
    with Server(chat_model, "--context", 64, "--chat-template", tmp_path / "template") as server:
        create = client_of(server).chat.completions.create
        message = create(**ask).choices[0].message
        deltas = [chunk.choices[0].delta for chunk in create(**ask, stream=True)]
    assert message.reasoning_content and not message.content
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == message.reasoning_content


def test_gpt_oss_calls_a_tool_and_is_told_the_effort(chat_model, tmp_path, client_of, ask):
    (tmp_path / "template").write_text(
        "{# <|channel|><|message|> #}{{ raise_exception(reasoning_effort) if not tools }}Hi"
    )
    tool = {"type": "function", "function": {"name": "stop"}}
    with Server(chat_model, "--context", 128, "--chat-template", tmp_path / "template") as server:
        completions = client_of(server).chat.completions
        with pytest.raises(openai.BadRequestError, match="high"):
            completions.create(**ask, reasoning_effort="high")
        with completions.stream(**ask | {"max_tokens": 100}, tools=[tool], tool_choice="required") as stream:
            (choice,) = stream.get_final_completion().choices
    assert choice.finish_reason == "tool_calls"
    assert [(call.function.name, call.function.arguments) for call in choice.message.tool_calls] == [("stop", "{}")]


@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_prompt_is_refused_before_any_200(client, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        complete(client, prompt=[[5], [5] * 600], stream=stream)
    assert caught.value.code == "context_length_exceeded"


def test_a_failure_is_a_500_or_an_error_event(chat_model, tmp_path, client_of):
    broken = shutil.copytree(chat_model, tmp_path / "tiny")
    patch_weights(
        broken, lambda name, shape, data: (shape, b"\xff" * len(data) if name == "model.norm.weight" else data)
    )
    with Server(broken, "--context", 64) as server:
        with pytest.raises(openai.InternalServerError, match="not finite"):
            complete(client_of(server), prompt="It was")
        with pytest.raises(openai.APIError, match="not finite") as caught:
            stream_completion(client_of(server), prompt="It was")
        assert not isinstance(caught.value, openai.APIStatusError)
