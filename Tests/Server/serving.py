"""Starts `keel serve` on a free port of loopback, and makes the small models that the tests give it."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parents[2]
KEEL = os.environ.get("KEEL_PROGRAM", str(ROOT / "build/release/bin/keel"))
TINY = ROOT / "Models/keel-tiny"
DATA = ROOT / "Tests/Data/Models"
EMBEDDER = DATA / "bert"
ENDLESS = {"prompt": "It was", "max_tokens": 100_000, "ignore_eos": True}

# A lone message comes out as it went in, so a chat must give what transformers gave for that prompt.
TEMPLATE = """\
{%- if tools %}Call one of {{ tools | tojson }} as <tool_call>
{"name": NAME, "arguments": ARGUMENTS}
</tool_call>
{% endif %}
{%- for message in messages %}
{{- message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}
{%- endfor %}"""


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def patch_config(folder: Path, **settings: Any) -> None:
    (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | settings))


def patch_weights(folder: Path, change: Callable[[str, list[int], bytes], tuple[list[int], bytes]]) -> None:
    """Gives each tensor the shape and the bytes that `change` returns for it."""
    stored = (folder / "model.safetensors").read_bytes()
    start = 8 + struct.unpack_from("<Q", stored)[0]
    header, data = json.loads(stored[8:start]), b""
    header.pop("__metadata__", None)
    for name, tensor in header.items():
        begin, end = tensor["data_offsets"]
        tensor["shape"], values = change(name, tensor["shape"], stored[start + begin : start + end])
        tensor["data_offsets"] = [len(data), len(data) + len(values)]
        data += values
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)


def make_chat_model(folder: Path) -> Path:
    """keel-tiny with a template, and with room for answers that take minutes."""
    shutil.copytree(TINY, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    patch_config(folder, max_position_embeddings=1 << 17)
    return folder


def make_reranker(folder: Path) -> Path:
    """The tiny classifier with only its first label."""

    def keep_first_label(name: str, shape: list[int], values: bytes) -> tuple[list[int], bytes]:
        return ([1, *shape[1:]], values[: len(values) // shape[0]]) if "classifier" in name else (shape, values)

    shutil.copytree(DATA / "bert-classifier", folder)
    patch_config(folder, id2label={"0": "relevance"})
    patch_weights(folder, keep_first_label)
    return folder


def command(*arguments: object, port: int = 0) -> list[str]:
    return [KEEL, "serve", "--json", "--device", "cpu", "--threads", "1", "--port", str(port), *map(str, arguments)]


def environment(key: str = "") -> dict[str, str]:
    return os.environ | {"KEEL_API_KEY": key}


def wait_until(condition: Callable[[], object], seconds: float = 20) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def post_bytes(path: str, body: object, headers: str = "") -> bytes:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(data)}\r\n\r\n".encode() + data


def read_response(client: socket.socket) -> http.client.HTTPResponse:
    response = http.client.HTTPResponse(client)
    response.begin()
    return response


def events(response: http.client.HTTPResponse) -> Iterator[Any]:
    """Of a stream. Each is parsed, but for the "[DONE]" at the end."""
    for line in response:
        if line != b"\n":
            assert line.startswith(b"data: "), line
            yield "[DONE]" if line == b"data: [DONE]\n" else json.loads(line[6:])


class Server:
    def __init__(self, *arguments: object, key: str = "", line: list[str] | None = None, **options: Any) -> None:
        """`line` takes the place of the whole command."""
        self.key = key
        self.log_file = tempfile.TemporaryFile()  # noqa: SIM115
        options = {"stdout": subprocess.PIPE, "stderr": self.log_file, "env": environment(key), **options}
        self.process: subprocess.Popen[bytes] = subprocess.Popen(line or command(*arguments), **options)
        assert self.process.stdout is not None
        with self.process.stdout:
            announcement = self.process.stdout.readline()
        assert announcement, self.log()
        self.announced = json.loads(announcement)
        self.port: int = self.announced["port"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self.log_file.close()

    def stop(self) -> int:
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def log(self) -> str:
        return os.pread(self.log_file.fileno(), 1 << 20, 0).decode()

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def send(self, data: bytes) -> socket.socket:
        client = self.connect()
        client.sendall(data)
        return client

    def request(self, method: str, path: str, body: Any = None, **headers: str) -> http.client.HTTPResponse:
        if self.key:
            headers.setdefault("Authorization", f"Bearer {self.key}")
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        named = {name.replace("_", "-"): value for name, value in headers.items()} | {"Connection": "close"}
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, named)
        return connection.getresponse()

    def metric(self, name: str, **labels: object) -> float:
        """The sum of the samples that have these labels."""
        samples = re.findall(rf"^keel_{name}{{(.*)}} (\S+)$", self.request("GET", "/metrics").read().decode(), re.M)
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(value) for has, value in samples if all(label in has for label in wanted))

    def is_idle(self) -> bool:
        return self.metric("requests_running") + self.metric("requests_waiting") == 0

    def status(self, field: str) -> int:
        """A number of the kernel's about the process, such as Threads, or VmRSS in KiB."""
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split(f"\n{field}:")[1].split()[0])
