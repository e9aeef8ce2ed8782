"""The program on several ranks: in one process, and under mpirun."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from serving import DATA, EMBEDDER, KEEL, ROOT, TINY, Server, command, read_json, wait_until

MPIRUN = shutil.which("mpirun")
needs_mpirun = pytest.mark.skipif(MPIRUN is None, reason="no mpirun")

EXPECTED = read_json(ROOT / "Tests/Data/Decoding/cases.json")  # From transformers.
PROMPT = "It was a fine morning"
GREEDY = ["--raw", "--weights", "fp32", "--max-tokens", 40, "--no-generation-config", "--threads", 1, "--json"]


def run(*line, text=""):
    return subprocess.run(list(map(str, line)), input=text, capture_output=True, text=True, timeout=60)


def launched(*line):
    return [MPIRUN, "-n", "2", *line]


def result_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def complaints(messages):
    return [line for line in messages.splitlines() if line.startswith("keel: ")]


def check_generated(result, ranks):
    assert result["ids"] == EXPECTED["plain"]["ids"]
    planned = result_of(
        run(KEEL, "footprint", TINY, "--device", "cpu", "--ranks", ranks, "--weights", "fp32", "--threads", 1, "--json")
    )
    totals = [rank["total"] for rank in planned["ranks"]]
    assert result["ranks"] == [
        {"device": "cpu", "plannedBytes": total, "allocatedBytes": total, "ncclBytes": 0} for total in totals
    ]
    assert len(totals) == ranks


def check_completion(server):
    body = {"prompt": PROMPT, "max_tokens": 40, "temperature": 0}
    assert json.load(server.request("POST", "/v1/completions", body))["choices"][0]["text"] == EXPECTED["text"]


def test_a_list_of_devices_splits_the_model():
    check_generated(result_of(run(KEEL, "generate", TINY, "--device", "cpu,cpu,cpu", "--prompt", PROMPT, *GREEDY)), 3)


def test_a_split_model_is_served():
    line = [*command(TINY, "--weights", "fp32"), "--rank-timeout", "30"]
    line[line.index("cpu")] = "cpu,cpu"
    with Server(line=line) as server:
        check_completion(server)
        assert [rank["allocatedBytes"] - rank["plannedBytes"] for rank in server.announced["ranks"]] == [0, 0]
        assert server.stop() == 0


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["generate", TINY, "--prompt", "a", "--device", "cpu,"], 2, "a list such as cuda:0,cuda:1"),
        (["generate", TINY, "--prompt", "a", "--device", "cpu,cuda"], 1, "all GPUs or all CPUs"),
        (["embed", EMBEDDER, "--file", "-", "--device", "cpu,cpu"], 1, "a text encoder runs on one device"),
        (["serve", TINY, EMBEDDER, "--port", 0, "--device", "cpu,cpu"], 1, "several ranks serve one language model"),
        (["footprint", EMBEDDER, "--ranks", 2], 1, "a text encoder runs on one device"),
        (["footprint", TINY, "--ranks", 0], 2, "from 1 to 1024"),
        (["footprint", TINY, "--ranks", 2, "--device", "cpu,cpu"], 2, "a list of devices"),
        (["footprint", TINY, "--ranks", "fewest", "--budget", "1GiB"], 2, "--ranks fewest excludes --budget"),
        (["footprint", TINY, "--ranks", "fewest", "--target", "0.5GiB"], 1, "even 64 ranks"),
    ],
)
def test_what_cannot_be_split_is_refused(arguments, status, words):
    done = run(KEEL, *arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert words in done.stderr


def test_the_footprint_finds_the_fewest_cards(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16", **sizes, **heads}))
    line = [KEEL, "footprint", tmp_path, "--target", "h100", "--chunk", 64, "--ranks"]
    fewest = result_of(run(*line, "fewest", "--json"))
    assert [rank["fits"] for rank in fewest["ranks"]] == [True, True]
    assert fewest["nccl"] > 0
    # Llama 3 70B has this many weights, and only its norms are on both ranks.
    assert sum(rank["weights"] for rank in fewest["ranks"]) == pytest.approx(2 * 70_553_706_496, rel=1e-4)
    assert not result_of(run(*line, 1, "--json"))["fits"]
    table = run(*line, 2).stdout
    assert table.startswith("bf16 on 2 x h100") and "NCCL" in table


@needs_mpirun
def test_launched_ranks_answer_once_from_the_first_ones_input():
    line = launched(KEEL, "generate", TINY, "--device", "cpu", "--prompt-file", "-", *GREEDY)
    check_generated(result_of(run(*line, text=PROMPT)), 2)
    assert result_of(run(*launched(KEEL, "footprint", TINY, "--json")))["fits"]


@needs_mpirun
@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ([TINY, "--context", 1 << 30], [TINY], "expected a context"),
        ([TINY], [DATA / "llama"], "must agree on the model, but rank 1 has"),
        ([TINY], [DATA / "absent"], "rank 1"),
    ],
)
def test_a_launched_ranks_mistake_is_reported_once(first, second, words):
    line = [KEEL, "generate", "--device", "cpu", "--prompt", "a"]
    done = run(MPIRUN, "-n", 1, *line, *first, ":", "-n", 1, *line, *second)
    assert done.returncode != 0
    (complaint,) = complaints(done.stderr)
    assert words in complaint


def is_running(process):
    with suppress(FileNotFoundError, ProcessLookupError):
        return "\nState:\tZ" not in Path(f"/proc/{process}/status").read_text()
    return False


@contextmanager
def launched_server(folder):
    """Also gives each rank's process."""
    note_process = f'echo $$ > "{folder}/${{PMI_RANK:-$PMIX_RANK}}"; exec "$@"'
    line = launched("sh", "-c", note_process, "sh", *command(TINY, "--weights", "fp32", "--rank-timeout", 3))
    with Server(line=line, stdin=subprocess.DEVNULL) as server:
        processes = [int((folder / str(rank)).read_text()) for rank in range(2)]
        try:
            yield server, processes
        finally:
            for process in filter(is_running, processes):
                os.kill(process, signal.SIGKILL)


@needs_mpirun
def test_an_interrupt_ends_launched_ranks_cleanly(tmp_path):
    with launched_server(tmp_path) as (server, processes):
        os.kill(processes[1], signal.SIGINT)
        check_completion(server)  # The second rank stays for as long as the first needs it.
        os.kill(processes[0], signal.SIGINT)
        assert server.process.wait(20) == 0
        assert complaints(server.log()) == []


@needs_mpirun
@pytest.mark.parametrize(("rank", "blow"), [(1, signal.SIGKILL), (1, signal.SIGSTOP), (0, signal.SIGSTOP)])
def test_a_rank_that_is_killed_or_stalls_ends_the_other(tmp_path, rank, blow):
    with launched_server(tmp_path) as (server, processes):
        check_completion(server)
        os.kill(processes[rank], blow)
        wait_until(lambda: not is_running(processes[1 - rank]))
        if blow == signal.SIGKILL:  # The launcher may be the first to notice that.
            assert server.process.wait(20) != 0
        else:
            wait_until(lambda: complaints(server.log()))
            (complaint,) = complaints(server.log())
            assert f"rank {rank}" in complaint
