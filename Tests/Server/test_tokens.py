"""Scores and token offsets, against what transformers and the tokenizers library gave."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import DATA, ENDLESS, TINY, Server, events, post_bytes, read_json, wait_until

WINDOWS = read_json(DATA / "Learnt/keel-tiny-windows.json")


def post(server, path, **request):
    response = server.request("POST", f"/v1/{path}", request)
    body = json.load(response)
    assert response.status == 200, body
    return body


def test_scores_of_ids_and_of_texts(server, learnt):
    body = post(server, "score", input=[learnt["ids"], learnt["promptIds"]])
    assert body["data"][0]["logprobs"] == pytest.approx(learnt["logProbs"], abs=2e-4)
    assert body["usage"]["prompt_tokens"] == len(learnt["ids"]) + len(learnt["promptIds"])
    assert post(server, "score", input=learnt["prompt"])["data"] == [body["data"][1] | {"index": 0}]


def test_a_long_text_is_read_in_windows(learnt):
    with Server(TINY, "--weights", "fp32", "--context", 16) as server:
        for expected in WINDOWS:
            stride = None if expected["stride"] == 8 else expected["stride"]
            (entry,) = post(server, "score", input=learnt["ids"], stride=stride)["data"]
            assert entry["logprobs"] == pytest.approx(expected["logProbs"], abs=2e-4)
            assert entry["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-4)


def test_a_score_takes_a_place_in_the_queue_until_its_client_leaves(error_of):
    with Server(TINY, "--sequences", 1, "--queue", 0) as server:
        with server.send(post_bytes("/v1/score", {"input": [1] * 500_000, "stride": 1})):
            wait_until(lambda: server.metric("requests_running") == 1)
            error_of(server.request("POST", "/v1/score", {"input": [1, 2]}), 429)
        wait_until(server.is_idle)
        assert len(post(server, "score", input=[1, 2])["data"][0]["logprobs"]) == 1


def test_a_stream_goes_on_while_a_score_waits_for_its_room(chat_model, learnt):
    with ThreadPoolExecutor() as pool, Server(chat_model, "--sequences", 1, "--context", 100_000) as server:
        with server.request("POST", "/v1/completions", ENDLESS | {"stream": True}) as response:
            stream = events(response)
            next(stream)
            score = pool.submit(post, server, "score", input=learnt["promptIds"])
            wait_until(lambda: server.metric("requests_running") == 2)
            generated = server.metric("generated_tokens_total")
            wait_until(lambda: server.metric("generated_tokens_total") > generated + 20)
            assert not score.done()
        assert score.result(20)["data"][0]["ids"] == learnt["promptIds"]


def test_offsets_count_characters():
    folder = DATA / "Text/qwen3-embedder"
    wanted = read_json(folder / "expected.json")["tokens"]
    with Server(folder) as server:
        (entry,) = post(server, "tokenize", input=wanted["text"])["data"]
    assert [token["id"] for token in entry["tokens"]] == wanted["ids"]
    assert [[token["start"], token["end"]] for token in entry["tokens"]] == wanted["offsets"]


def test_a_language_model_tokenizes(server, learnt):
    (entry,) = post(server, "tokenize", model="tiny", input=learnt["prompt"])["data"]
    assert [token["id"] for token in entry["tokens"]] == learnt["promptIds"]


@pytest.mark.parametrize(
    ("path", "request_", "words"),
    [
        ("score", {"stride": 512}, "'stride' must be a whole number from 1 to 511"),
        ("score", {"input": [[1, 2], [1]]}, "index 1 has 1"),
        ("score", {"input": [1, 1 << 30]}, "outside the vocabulary"),
        ("score", {"input": [1] * (2**20 + 1)}, "may have 1048576 tokens"),
        ("score", {"model": "bert"}, "cannot score text"),
        ("tokenize", {"input": [1, 2]}, "must be texts"),
        ("tokenize", {"input": ["a" * 2**20, "a"]}, "may have 1048576 bytes"),
    ],
)
def test_a_bad_request_is_refused(server, error_of, path, request_, words):
    response = server.request("POST", f"/v1/{path}", {"model": "tiny", "input": "It was"} | request_)
    assert words in error_of(response, 400)["message"]
