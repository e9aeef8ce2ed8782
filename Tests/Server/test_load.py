"""Many clients, slow ones, and those that leave."""

import contextlib
import json
import resource
import select
import socket
import time

import openai
import pytest
from serving import EMBEDDER, ENDLESS, Server, events, post_bytes, read_response, wait_until

COMPLETE = "/v1/completions"
MANY_TEXTS = {"input": [[5] * 160] * 2048}


@pytest.fixture(scope="module")
def narrow(chat_model):
    with Server(chat_model, EMBEDDER, "--context", 1 << 17, "--sequences", 1, "--queue", 1) as server:
        yield server


@pytest.fixture(scope="module")
def impatient(chat_model):
    with Server(chat_model, "--context", 512, "--client-timeout", 1) as server:
        yield server


def test_256_streams_run_at_once(chat_model):
    with Server(chat_model, "--sequences", 256, "--cache-tokens", 1 << 16) as server:
        clients = [server.send(post_bytes(COMPLETE, ENDLESS | {"stream": True})) for _ in range(256)]
        for client in clients:
            assert next(events(read_response(client)))["choices"][0]["finish_reason"] is None
        assert server.metric("requests_running") == 256
        assert server.request("GET", "/health").status == 200


def test_each_of_300_streams_gets_its_own_answer(chat_model, learnt):
    with Server(chat_model, "--weights", "fp32", "--context", 64, "--sequences", 256) as server:
        requests = [{"prompt": learnt["ids"][start : start + 8], "max_tokens": 24} for start in range(20)]
        alone = [json.load(server.request("POST", COMPLETE, each))["choices"][0]["text"] for each in requests]
        assert len(set(alone)) > 10
        clients = [server.send(post_bytes(COMPLETE, each | {"stream": True})) for each in requests * 15]
        responses = [read_response(client) for client in clients]
        for response, expected in zip(responses, alone * 15, strict=True):
            *chunks, done = events(response)
            assert ("".join(chunk["choices"][0]["text"] for chunk in chunks), done) == (expected, "[DONE]")


def test_requests_are_batched_with_no_option(chat_model):
    with Server(chat_model) as server:
        clients = [server.send(post_bytes(COMPLETE, ENDLESS)) for _ in range(4)]
        wait_until(lambda: server.metric("requests_running") == len(clients))


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_and_leaving_frees_a_place(narrow, client_of, stream):
    request = post_bytes(COMPLETE, ENDLESS | {"stream": stream})
    left = narrow.metric("requests_total", status=499)
    with narrow.send(request):
        wait_until(lambda: narrow.metric("requests_running") == 1)
        with narrow.send(request):
            wait_until(lambda: narrow.metric("requests_waiting") == 1)
            with pytest.raises(openai.RateLimitError) as caught:
                client_of(narrow).completions.create(model="tiny", prompt="It", stream=stream)
            assert caught.value.response.headers["Retry-After"] == "1"
            assert narrow.request("GET", "/health").status == 200
        wait_until(lambda: narrow.metric("requests_waiting") == 0, 5)
        assert narrow.metric("requests_running") == 1
    wait_until(narrow.is_idle, 5)
    wait_until(lambda: narrow.metric("requests_total", status=499) == left + 2)


def test_an_encoder_has_a_queue_too_and_stops_for_a_client_that_leaves(narrow, error_of):
    request = post_bytes("/v1/embeddings", MANY_TEXTS)
    with narrow.send(request), narrow.send(request):
        wait_until(lambda: narrow.metric("requests_waiting", model="bert") == 1)
        error_of(narrow.request("POST", "/v1/embeddings", {"input": "a"}), 429)
    wait_until(narrow.is_idle)
    assert narrow.metric("prompt_tokens_total", model="bert") < 2 * 160 * 2048


def test_slow_senders_run_out_of_time(impatient, error_of):
    silent = impatient.connect()
    slow = [impatient.send(b"GET /health HTTP/1.1\r\nSlow: "), impatient.send(post_bytes(COMPLETE, b" " * 999)[:-900])]
    start = time.monotonic()
    while waiting := [client for client in slow if client not in select.select(slow, [], [], 0)[0]]:
        assert time.monotonic() < start + 10
        for client in waiting:
            client.sendall(b"a")
        time.sleep(0.05)
    assert time.monotonic() > start + 0.8
    for client in slow:
        error_of(read_response(client), 408)
    assert silent.recv(1) == b""


def test_a_client_that_does_not_read_is_dropped(impatient):
    with socket.socket() as client:
        # Small segments keep the kernel's buffers small, and log-probabilities soon fill them.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 256)
        client.connect(("127.0.0.1", impatient.port))
        client.sendall(post_bytes(COMPLETE, ENDLESS | {"stream": True, "n": 64, "logprobs": 20}))
        wait_until(lambda: impatient.metric("requests_total", status=499) == 1)
        wait_until(impatient.is_idle)


def test_idle_connections_make_way(chat_model):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    with Server(chat_model, "--context", 1 << 17, "--sequences", 1, preexec_fn=limit_files) as server:
        busy = server.send(post_bytes(COMPLETE, ENDLESS))
        wait_until(lambda: server.metric("requests_running") == 1)
        idle = [server.send(b"GET /health HTTP/1.1\r\n") for _ in range(50)]
        assert server.request("GET", "/health").status == 200
        assert server.status("Threads") <= 32 + 4
        with contextlib.suppress(ConnectionResetError):
            assert idle[0].recv(1) == b""
        assert select.select([busy], [], [], 0)[0] == []
        assert server.metric("requests_running") == 1
