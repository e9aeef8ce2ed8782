"""Runs 64 clients against `keel serve`, with disconnects and malformed requests among their good ones.

Each answer must be the one that its request got alone, and the server must end idle, no larger, and with status 0.
The environment's KEEL_PROGRAM names the program.
"""

import argparse
import json
import random
import socket
import statistics
import struct
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving import (
    DATA,
    EMBEDDER,
    Server,
    events,
    make_chat_model,
    make_reranker,
    post_bytes,
    read_json,
    read_response,
    wait_until,
)

CLIENTS = 64
MALFORMED = [
    (post_bytes("/v1/chat/completions", b'{"messages": ['), 400),
    (post_bytes("/v1/chat/completions", {"messages": [{"role": 1}]}), 400),
    (post_bytes("/v1/completions", {"prompt": [[5], [5] * 600], "stream": True}), 400),
    (post_bytes("/v1/completions", {"prompt": "It", "regex": "("}), 400),
    (post_bytes("/v1/completions", {"prompt": "It", "model": "other"}), 404),
    (post_bytes("/v1/completions", b"[" * 5000), 400),
    (post_bytes("/v1/embeddings", {"input": [[99999]]}), 400),
    (post_bytes("/v1/embeddings", {"input": "a"}, "Origin: null\r\n"), 403),
    (b"POST /v1/rerank HTTP/1.1\r\nContent-Length: 999999999\r\n\r\n", 413),
    (b"\x16\x03\x01\xff\r\n\r\n", 400),
]


@dataclass
class Case:
    path: str
    body: dict[str, Any]
    alone: Any = None

    def ask(self, client: socket.socket, stream: bool = False) -> Any:
        """The texts of the choices, or else the numbers of the answer."""
        client.sendall(post_bytes(self.path, self.body | {"stream": stream}))
        response = read_response(client)
        assert response.status == 200, response.read()
        if self.path == "/v1/embeddings":
            return json.load(response)["data"][0]["embedding"]
        if self.path == "/v1/rerank":
            return [each["relevance_score"] for each in json.load(response)["results"]]
        *chunks, done = events(response) if stream else (json.load(response), "[DONE]")
        assert done == "[DONE]", done
        texts = [""] * self.body["n"]
        for choice in (choice for chunk in chunks for choice in chunk["choices"]):
            texts[choice["index"]] += choice.get("text") or choice.get("delta", choice.get("message", {})).get(
                "content", ""
            )
        return texts

    def check(self, answer: Any) -> None:
        for got, expected in zip(answer, self.alone, strict=True):
            assert got == expected if isinstance(got, str) else abs(got - expected) < 2e-3, (self, answer)


def make_cases() -> list[Case]:
    words = read_json(DATA / "Learnt/keel-tiny.json")["text"].split()
    cases = []
    for seed in range(16):
        text = " ".join(words[seed * 5 : seed * 5 + 6])
        sampled = {"temperature": 0.8, "seed": seed, "max_tokens": 4 + seed, "n": 1 + seed % 2}
        formatted = {"regex": "[a-z ]{5,20}"} if seed % 4 == 0 else {"stop": "the"}
        cases += [
            Case("/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **sampled, **formatted}),
            # These share a prefix of more than a page.
            Case("/v1/completions", {"prompt": " ".join([*words[:50], text]), "logprobs": 2, **sampled}),
            Case("/v1/embeddings", {"input": text}),
            Case("/v1/rerank", {"query": text, "documents": words[seed : seed + 3]}),
        ]
    return cases


def disconnect(server: Server, case: Case, draw: random.Random) -> None:
    """While sending, while waiting, or in the middle of an answer; politely or with a reset."""
    request = post_bytes(case.path, case.body | {"stream": draw.random() < 0.5, "max_tokens": 60})
    with server.send(request[: draw.randrange(len(request))] if draw.random() < 0.2 else request) as client:
        time.sleep(draw.choice([0, 0.001, 0.01, 0.05]))
        if draw.random() < 0.5:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def run_client(server: Server, cases: list[Case], seed: int, pause: float, ended: threading.Event) -> Counter[str]:
    draw = random.Random(seed)
    done: Counter[str] = Counter()
    try:
        while not ended.wait(draw.uniform(0, 2 * pause)):
            (kind,) = draw.choices(["answers", "disconnects", "malformed"], [3, 1, 1])
            if kind == "answers":
                with server.connect() as client:
                    for case in draw.choices(cases, k=draw.randint(1, 2)):
                        case.check(case.ask(client, stream=draw.random() < 0.5))
                        done[kind] += 1
                continue
            if kind == "disconnects":
                disconnect(server, draw.choice(cases), draw)
            else:
                request, status = draw.choice(MALFORMED)
                with server.send(request) as client:
                    assert read_response(client).status == status, request
            done[kind] += 1
    finally:
        ended.set()
    return done


def soak(server: Server, seconds: float, pause: float) -> None:
    cases = make_cases()
    for case in cases:
        with server.connect() as client:
            case.alone = case.ask(client)
    files = Path(f"/proc/{server.process.pid}/fd")
    threads, open_files = server.status("Threads"), len(list(files.iterdir()))

    ended = threading.Event()
    sizes: list[float] = []
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(run_client, server, cases, seed, pause, ended) for seed in range(CLIENTS)]
        try:
            while len(sizes) < 60 and not ended.wait(seconds / 60):
                sizes.append(server.status("VmRSS") / 1024)
                assert server.metric("allocated_bytes") == server.announced["plannedBytes"]
        finally:
            ended.set()
        done = sum((client.result() for client in clients), Counter[str]())

    # The first third is left to the allocator, to grow its pools. A run of seconds is all first third.
    middle, end = statistics.median(sizes[20:30]), statistics.median(sizes[50:])
    print(f"{dict(done)}; resident memory went from {middle:.1f} to {end:.1f} MiB")
    assert len(done) == 3
    assert end <= middle * (1.1 if seconds >= 60 else 1.5)
    wait_until(server.is_idle)
    wait_until(lambda: server.status("Threads") <= threads and len(list(files.iterdir())) <= open_files)
    assert server.metric("requests_total", status=500) == 0
    assert server.stop() == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("--pause", type=float, default=0.1, help="a client's mean wait between connections, in seconds")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        models = make_chat_model(Path(folder, "tiny")), EMBEDDER, make_reranker(Path(folder, "ranker"))
        with Server(*models, "--weights", "fp32", "--context", 256) as server:
            try:
                soak(server, arguments.seconds, arguments.pause)
            finally:
                print(server.log(), end="", file=sys.stderr)


if __name__ == "__main__":
    main()
