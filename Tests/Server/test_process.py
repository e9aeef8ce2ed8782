"""Starting and stopping."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from serving import (
    DATA,
    EMBEDDER,
    ENDLESS,
    KEEL,
    TINY,
    Server,
    command,
    environment,
    events,
    patch_config,
    post_bytes,
    read_response,
    wait_until,
)

COMPLETE = "/v1/completions"


def refusal(*arguments, port=0):
    result = subprocess.run(
        command(*arguments, port=port), env=environment(), capture_output=True, text=True, timeout=30
    )
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def is_listening(server):
    return f"0100007F:{server.port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()


def test_the_footprint_is_stated_and_kept(server, chat_model, reranker):
    def footprint(*arguments):
        line = [KEEL, "footprint", "--json", "--device", "cpu", "--threads", "1", *arguments]
        return json.loads(subprocess.check_output(line))["total"]

    decoder = footprint(chat_model, "--weights", "fp32", "--context", "512", "--sequences", "8")
    planned = {"tiny": decoder, "bert": footprint(EMBEDDER), "ranker": footprint(reranker)}
    assert {model["id"]: model["plannedBytes"] for model in server.announced["models"]} == planned
    assert server.announced["plannedBytes"] == sum(planned.values())
    assert [line.partition(":")[0] for line in server.log().splitlines()] == [*planned, "footprint"]

    assert server.request("POST", COMPLETE, {"prompt": [5] * 500, "n": 9, "logprobs": 20, "regex": "a+"}).status == 200
    assert server.request("POST", "/v1/embeddings", {"input": [[5] * 160] * 30}).status == 200
    for name, size in planned.items():
        assert server.metric("planned_bytes", model=name) == server.metric("allocated_bytes", model=name) == size


def test_what_cannot_fit_is_refused_before_any_weights_are_read(tmp_path):
    shutil.copy(TINY / "config.json", tmp_path)
    heads = {"num_attention_heads": 1024, "num_key_value_heads": 1024, "head_dim": 512}
    patch_config(tmp_path, max_position_embeddings=1 << 20, **heads)
    log = refusal(tmp_path, "--context", 1 << 20)
    assert f"8 sequences of up to {1 << 20} tokens, in a cache of {1 << 20}" in log
    assert "footprint: " in log
    assert "more than the device has" in log


def test_models_that_cannot_be_served_are_refused():
    assert "both be called 'bert'" in refusal(EMBEDDER, EMBEDDER)


def test_a_taken_port_fails_before_the_models_are_read(server):
    assert f"cannot listen on port {server.port}" in refusal("no-model", port=server.port)


def test_names_are_escaped(tmp_path):
    name = 'a"\n\x1b[2J'
    (tmp_path / name).symlink_to(EMBEDDER)
    with Server(tmp_path / name) as server:
        assert server.log().startswith('a"\\n\\u001b[2J: ')
        assert json.load(server.request("GET", "/v1/models"))["data"][0]["id"] == name
        assert server.metric("planned_bytes", model='a\\"\\n\x1b[2J') > 0


def test_sigpipe_is_harmless():
    reader, writer = os.pipe()
    os.close(reader)
    with Server(EMBEDDER, stderr=writer) as server:
        os.close(writer)
        server.process.send_signal(signal.SIGPIPE)
        assert server.request("GET", "/health").status == 200
        assert server.stop() == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_running_and_waiting_requests_finish(chat_model, learnt, number):
    request = {"prompt": learnt["prompt"], "max_tokens": 32}
    with Server(chat_model, "--weights", "fp32", "--context", 1 << 17, "--sequences", 1) as server:
        idle = server.connect()
        running = server.request("POST", COMPLETE, ENDLESS | {"stream": True})
        waiting = [server.send(post_bytes(COMPLETE, request | {"stream": stream})) for stream in (False, True)]
        wait_until(lambda: server.metric("requests_waiting") == 2 and server.metric("requests_running") == 1)
        generated = int(server.metric("generated_tokens_total"))
        assert is_listening(server)
        server.process.send_signal(number)
        assert idle.recv(1) == b""
        assert not is_listening(server)

        stream = events(running)
        assert all(next(stream)["choices"][0]["finish_reason"] is None for _ in range(generated + 500))
        running.close()
        assert json.load(read_response(waiting[0]))["choices"][0]["text"] == learnt["greedyText"]
        *chunks, done = events(read_response(waiting[1]))
        assert ("".join(chunk["choices"][0]["text"] for chunk in chunks), done) == (learnt["greedyText"], "[DONE]")
        assert server.process.wait(10) == 0


def test_a_second_signal_cancels(chat_model, error_of):
    with Server(chat_model, "--context", 1 << 17, "--sequences", 1) as server:
        running = server.request("POST", COMPLETE, ENDLESS | {"stream": True})
        waiting = server.send(post_bytes(COMPLETE, ENDLESS))
        wait_until(lambda: server.metric("requests_waiting") == server.metric("requests_running") == 1)
        server.process.terminate()
        wait_until(lambda: not is_listening(server))
        server.process.terminate()
        assert "shutting down" in list(events(running))[-1]["error"]["message"]
        error_of(read_response(waiting), 503)
        assert server.process.wait(10) == 0


def test_a_model_says_which_parts_are_left_out(tmp_path):
    folder = shutil.copytree(DATA / "mistral3", tmp_path / "sighted")
    words = {"type": "BPE", "vocab": {"a": 0}, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"model": words}))
    with Server(folder, TINY) as server:
        for models in (server.announced["models"], json.load(server.request("GET", "/v1/models"))["data"]):
            assert [model.get("omitted") for model in models] == [["vision"], None]
