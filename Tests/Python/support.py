"""What the tests share. Their expected values are the stored outputs of transformers and DALI."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import keel
import pytest

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "Tests" / "Data"
MODELS = DATA / "Models"
TINY = ROOT / "Models" / "keel-tiny"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Messages that add up to a stored prompt get the stored continuation.
JOINING_TEMPLATE = "{{ opening }}{% for message in messages %}{{ message.content }}{% endfor %}"

DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=pytest.mark.skipif(len(keel.devices()) == 1 and not os.environ.get("KEEL_REQUIRE_GPU"), reason="no GPU"),
    ),
]


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def learnt(name):
    return read_json(MODELS / "Learnt" / f"{name}.json")


def require_cached(*names):
    for name in names:
        try:
            keel.footprint(name, "cpu")
        except FileNotFoundError:
            pytest.skip(f"{name} is not in the Hugging Face cache")


def assert_interrupted(endless, after=0.1):
    """Presses Ctrl-C during a call that would take far longer than the test allows."""
    timer = threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    start = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            endless()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - start < after + 3


def run_program(source):
    """Gives what a program prints. It must end by itself, cleanly, and print no error."""
    prelude = f"import threading, time, keel\nTINY, MODELS = {str(TINY)!r}, {str(MODELS)!r}\n"
    program = [sys.executable, "-X", "dev", "-c", prelude + textwrap.dedent(source)]
    result = subprocess.run(program, capture_output=True, text=True, timeout=60, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout
