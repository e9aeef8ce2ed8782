"""Runs keel-bench's chat.x256 workload through `keel serve`, which it starts, and prints the tokens per second.

For the 8B shape on an 80 GB card:

    python Benchmarks/server.py build/release/bin/keel meta-llama/Llama-3.1-8B --cache-tokens 320000

Options that it does not know go to the server.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

REQUESTS = 512
AT_ONCE = 256
CONTEXT = 2048


def make_request(number: int, vocabulary: int) -> bytes:
    """With the lengths of ServingRows.cpp. No two start alike, so nothing is shared."""
    body = {
        "prompt": random.Random(number).choices(range(vocabulary), k=32 + number * 7919 % 993),
        "max_tokens": 32 + number * 104729 % 481,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    data = json.dumps(body).encode()
    return b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)


async def run_client(port: int, requests: Iterator[bytes]) -> tuple[int, int]:
    """Counts tokens and events. It parses only a stream's last event, so as not to be the bottleneck itself."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 22)
    tokens = events = 0
    for request in requests:
        writer.write(request)
        if not (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
            raise RuntimeError((await reader.read()).decode())
        chunks = (await reader.readuntil(b"\r\n0\r\n\r\n")).split(b"\r\n")[1::2]
        *parts, usage, done, _ = b"".join(chunks).split(b"\n\n")
        if done != b"data: [DONE]":
            raise RuntimeError(done.decode())
        tokens += json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"]
        events += len(parts)
    writer.close()
    return tokens, events


def cpu_seconds(stat: Path) -> float:
    user, system = stat.read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def http_seconds(pid: int) -> float:
    """With no client connected, the process's time less that of its remaining threads is that of the connections."""
    threads = Path(f"/proc/{pid}/task").glob("*/stat")
    return cpu_seconds(Path(f"/proc/{pid}/stat")) - sum(map(cpu_seconds, threads))


async def measure(port: int, pid: int, vocabulary: int) -> None:
    requests = iter([make_request(number, vocabulary) for number in range(REQUESTS)])
    before = http_seconds(pid)
    start = time.perf_counter()
    counts = await asyncio.gather(*(run_client(port, requests) for _ in range(AT_ONCE)))
    seconds = time.perf_counter() - start
    await asyncio.sleep(1)
    tokens, events = map(sum, zip(*counts, strict=True))
    print(f"chat.x256: {tokens / seconds:.0f} tok/s; {tokens} tokens in {events} events and {seconds:.1f} s")
    print(f"the connections' threads took {1e6 * (http_seconds(pid) - before) / tokens:.1f} µs of CPU for each token")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("keel", help="the program")
    parser.add_argument("model", help=f"a language model that takes {CONTEXT} tokens")
    parser.add_argument("--vocabulary", type=int, default=2048, help="the prompts' ids are below this")
    arguments, options = parser.parse_known_args()
    sizes = ["--sequences", str(AT_ONCE), "--context", str(CONTEXT)]
    command = [arguments.keel, "serve", arguments.model, "--json", "--port", "0", *sizes, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"KEEL_API_KEY": ""}) as server:
        try:
            assert server.stdout is not None
            if not (line := server.stdout.readline()):
                raise SystemExit(server.wait())
            asyncio.run(measure(json.loads(line)["port"], server.pid, arguments.vocabulary))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
