"""Routes, models' names, metrics, and requests that are wrong."""

import gzip
import json
import random
import re

import openai
import pytest
from serving import TINY, Server, post_bytes, read_response, wait_until

CHAT, COMPLETE, EMBED, RERANK = "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank"
HELLO = [{"role": "user", "content": "Hello"}]
MOST_BYTES = 8 << 20


def test_models_are_listed(client, chat_model):
    assert [model.id for model in client.models.list()] == ["tiny", "bert", "ranker"]
    assert client.models.retrieve("tiny").max_model_len == 512
    assert client.models.retrieve(str(chat_model)).id == "tiny"


def test_an_unknown_model_is_not_found(client):
    for call in (lambda: client.models.retrieve("a/b"), lambda: client.completions.create(model="a/b", prompt="It")):
        with pytest.raises(openai.NotFoundError, match="'a/b'") as caught:
            call()
        assert caught.value.code == "model_not_found"


def test_a_model_must_be_named_if_two_would_do(chat_model, error_of):
    with Server(chat_model, f"{TINY}/", "--context", 64) as server:
        assert "'model' is missing" in error_of(server.request("POST", COMPLETE, {"prompt": "It"}), 400)["message"]
        assert (
            json.load(server.request("POST", COMPLETE, {"prompt": "It", "model": "keel-tiny"}))["model"] == "keel-tiny"
        )
        untemplated = server.request("POST", CHAT, {"messages": HELLO, "model": "keel-tiny"})
        assert "template" in error_of(untemplated, 400)["message"]


def test_unknown_paths_and_methods(server, error_of):
    error_of(server.request("GET", "/v1/%ff%0a"), 404)
    error_of(server.request("POST", "/v1/" + "a" * 8000, {}), 404)
    for method, path, allowed in (("GET", CHAT, "POST"), ("PUT", EMBED, "POST"), ("POST", "/health", "GET")):
        response = server.request(method, path)
        error_of(response, 405)
        assert response.headers["Allow"] == allowed
    assert server.request("HEAD", "/health").status == 200
    assert json.load(server.request("GET", "/health?probe=1", Range="bytes=0-1")) == {"status": "ok"}


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (CHAT, b"", "not valid JSON"),
        (CHAT, b'{"messages": "\xff"}', "not valid JSON"),
        (CHAT, b"[]", "object"),
        (CHAT, b'{"n": 1e999}', "too large"),
        pytest.param(CHAT, b'{"tools":' + b"[" * 1_000_000, "deep", id="deep"),
        (CHAT, {"tools": [dict.fromkeys(map(str, range(4097)))]}, "4096 members"),
        (CHAT, {"prompt": "It"}, "messages"),
        (CHAT, {"messages": HELLO, "model": 3}, "model"),
        (CHAT, {"messages": HELLO, "model": "bert"}, "cannot generate"),
        (CHAT, {"messages": HELLO, "stream": "yes"}, "stream"),
        (CHAT, {"messages": HELLO, "stream_options": True}, "stream_options"),
        (CHAT, {"messages": HELLO, "n": 0}, "'n'"),
        (CHAT, {"messages": HELLO, "n": 2**64 - 1}, "'n'"),
        (CHAT, {"messages": HELLO, "temperature": -1, "stream": True}, "temperature"),
        (COMPLETE, {"messages": HELLO}, "prompt"),
        (COMPLETE, {"prompt": []}, "prompt"),
        (COMPLETE, {"prompt": ["It", [1]]}, "mix"),
        (COMPLETE, {"prompt": [1.5]}, "token id"),
        (COMPLETE, {"prompt": [2**32 + 1]}, "token id"),
        (COMPLETE, {"prompt": [99999], "stream": True}, "99999"),
        (COMPLETE, {"prompt": ["It"] * 65, "n": 2}, "64"),
        (COMPLETE, {"prompt": "It", "echo": True}, "echo"),
        (COMPLETE, {"prompt": "It", "suffix": "."}, "suffix"),
        (COMPLETE, {"prompt": "It", "best_of": 2}, "best_of"),
        (EMBED, {}, "input"),
        (EMBED, {"input": {}}, "input"),
        (EMBED, {"input": [[]]}, "no tokens"),
        (EMBED, {"input": ["a"] * 2049}, "2048"),
        (EMBED, {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        (EMBED, {"input": "a", "dimensions": 65}, "dimensions"),
        (RERANK, {"documents": ["a"]}, "query"),
        (RERANK, {"query": "a", "documents": ["a", {"title": "b"}]}, "entry 1"),
        (RERANK, {"query": "a" * 5000, "documents": ["a"] * 2048, "truncate": True}, "repeated"),
        (RERANK, {"query": "a", "documents": ["a"], "top_n": 0}, "top_n"),
    ],
)
def test_a_bad_request_is_told_why(server, error_of, path, body, named):
    error = error_of(server.request("POST", path, body), 400)
    assert named in error["message"]
    assert error["type"] == "invalid_request_error"


def test_brackets_in_a_text_are_not_depth(server):
    assert server.request("POST", EMBED, {"input": "a", "user": '\\"' + "[" * 200}).status == 200


def test_damaged_requests_are_never_the_servers_fault(server):
    draw = random.Random(1)
    bodies = {
        CHAT: {"messages": HELLO, "max_tokens": 1, "n": 2, "stream": False, "stream_options": {"include_usage": True}},
        COMPLETE: {"prompt": [[1, 2], [3]], "max_tokens": 1, "logprobs": 1, "echo": False, "best_of": 1},
        EMBED: {"input": ["a", "b"], "dimensions": 64, "truncate": True, "encoding_format": "float"},
        RERANK: {"query": "a", "documents": ["a", {"text": "b"}], "top_n": 1, "return_documents": True},
    }
    values = [None, True, -1, 0, 1.5, 2**63, "", "\0", [], [[]], [None], {}, {"text": 1}, [{}]]
    statuses = set()
    for path, body in list(bodies.items()) * 100:
        changed = body | {draw.choice([key for key in body if key != "max_tokens"]): draw.choice(values)}
        data = bytearray(json.dumps(changed).encode())
        if draw.random() < 0.3:
            data[draw.randrange(len(data))] = draw.choice(b'"\\{}[]:,\0\xff')
        response = server.request("POST", path, bytes(data))
        assert response.status in (200, 400), data
        assert data.count(b'"stream": true') or json.load(response)
        statuses.add(response.status)
    assert statuses == {200, 400}


def test_the_size_of_a_body_is_bounded(server, error_of):
    largest = b'{"input": "a"}'.ljust(MOST_BYTES)
    for body in (largest, iter([largest[:5], largest[5:]])):
        assert server.request("POST", EMBED, body).status == 200
    for body in (largest + b" ", iter([largest, b" ", largest])):
        assert str(MOST_BYTES) in error_of(server.request("POST", EMBED, body), 413)["message"]
    with server.send(b"POST /v1/embeddings HTTP/1.1\r\nContent-Length: 99999999999999999999999\r\n\r\n") as client:
        error_of(read_response(client), 413)
    error_of(server.request("POST", EMBED, gzip.compress(largest * 2, 1), Content_Encoding="gzip"), 415)


def test_the_size_of_all_bodies_together_is_bounded(server):
    unfinished = post_bytes(EMBED, b" " * MOST_BYTES)[:-1]
    clients = [server.send(unfinished) for _ in range(16)]
    assert server.request("POST", EMBED, {"input": "a"}).status == 200
    clients.append(server.send(unfinished))
    wait_until(lambda: server.metric("requests_total", route=EMBED, status=429))
    for client in clients:
        client.close()
    wait_until(lambda: server.request("POST", EMBED, b'{"input": "a"}'.ljust(MOST_BYTES)).status == 200)


@pytest.mark.parametrize(
    ("head", "status"),
    [
        pytest.param(b"GET /health HTTP/1.1\r\n" + b"Long: %s\r\n" % (b"a" * 1000) * 40, 431, id="headers"),
        pytest.param(b"GET /health HTTP/1.1\r\nLong: " + b"a" * 9000 + b"\r\n", 400, id="header"),
        pytest.param(b"GET /" + b"a" * 9000 + b" HTTP/1.1\r\n", 414, id="path"),
        (b"HELLO\r\n", 400),
        (b"POST /v1/embeddings HTTP/1.1\r\n", 411),
        (b"POST /v1/embeddings HTTP/1.1\r\nContent-Length: -1\r\n", 400),
        (b"POST /v1/embeddings HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz", 400),
    ],
)
def test_bad_http_ends_its_connection(server, error_of, head, status):
    with server.send(head + b"\r\nGET /health HTTP/1.1\r\n\r\n") as client:
        error_of(read_response(client), status)
        assert client.recv(1) == b""


def test_one_connection_takes_requests_in_a_row(server):
    last = b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n"
    first = post_bytes(COMPLETE, {"prompt": "It", "stream": True}, "Content-Type: multipart/form-data\r\n")
    with server.send(first + post_bytes(EMBED, {"input": "a"}) + last) as client:
        assert client.makefile("rb").read().count(b"HTTP/1.1 200 OK") == 3


def test_metrics_count_what_was_done(server, client, learnt):
    def counts():
        return [
            server.metric("requests_total", route=COMPLETE, status=200),
            server.metric("request_duration_seconds_bucket", route=COMPLETE, le="+Inf"),
            server.metric("time_to_first_token_seconds_count", model="tiny"),
            *(server.metric(f"{kind}_tokens_total", model="tiny") for kind in ("prompt", "cached", "generated")),
        ]

    wait_until(server.is_idle)
    before = counts()
    for _ in range(2):
        client.completions.create(model="tiny", prompt=learnt["ids"][100:200], max_tokens=5)
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [2, 2, 2, 200, 64, 10]


def test_metrics_are_in_the_format_of_prometheus(server):
    server.request("GET", "/v1/models/private")
    server.request("GET", "/private")
    response = server.request("GET", "/metrics")
    text = response.read().decode()
    assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    assert "private" not in text
    families = re.findall(r"# HELP (\w+) .+\n# TYPE \1 (?:counter|gauge|histogram)\n((?:\1.*\n)*)", text)
    samples = [line for _, lines in families for line in lines.splitlines()]
    assert len(samples) + 2 * len(families) == text.count("\n")
    assert all(re.fullmatch(r'\w+\{\w+="[^"]+"(,\w+="[^"]+")*\} [0-9.e+-]+', sample) for sample in samples)
