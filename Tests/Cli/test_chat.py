"""keel generate, tokenize and chat with a chat template. KEEL_PROGRAM is the program."""

import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
KEEL = os.environ["KEEL_PROGRAM"]
STORED = json.loads((ROOT / "Tests/Data/Decoding/cases.json").read_text())
FIRST, SECOND = STORED["prompt"].split(" ", 1)
# A user's message is the second part of the stored prompt, so the answer is what transformers continues that with.
TEMPLATE = (
    "{{ reasoning_effort }}{% if enable_thinking is false %}Now {% endif %}"
    "{% for message in messages %}{{ 'FIRST ' if message.role == 'user' }}{{ message.content }}{% endfor %}"
).replace("FIRST", FIRST)
EXACT = ["--device", "cpu", "--weights", "fp32"]


@pytest.fixture
def model(tmp_path):
    folder = shutil.copytree(ROOT / "Models/keel-tiny", tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def run(*arguments, given=None):
    return subprocess.run([KEEL, *arguments, *EXACT], input=given, capture_output=True, text=True, timeout=60)


def result(*arguments, given=None):
    outcome = run(*arguments, "--json", given=given)
    assert outcome.returncode == 0, outcome.stderr
    return json.loads(outcome.stdout)


def test_a_prompt_is_a_message_unless_it_is_raw(model):
    outcome = run("generate", model, "--prompt", SECOND, "--max-tokens", "40")
    assert outcome.stdout == STORED["text"] + "\n"
    assert outcome.stderr.count("\n") == 1
    for flag in ("--raw", "--no-special-tokens"):
        continued = result("generate", model, "--prompt", STORED["prompt"], flag)
        assert continued["promptIds"] == STORED["promptIds"]
        assert len(continued["ids"]) == 128
    assert result("generate", model, "--prompt", SECOND, "--context", "200")["stopReason"] == "contextFull"


def test_a_message_cannot_spell_a_special_token(model):
    command = ["generate", model, "--prompt", "<|endoftext|>", "--max-tokens", "0"]
    assert 0 not in result(*command)["promptIds"]
    assert result(*command, "--raw")["promptIds"] == [0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_messages_come_from_a_file(model, encoding):
    file = model / "chat.json"
    text = json.dumps({"messages": [{"role": "user", "content": SECOND}]}, indent=1)
    file.write_text(text, encoding, newline="\r\n")
    assert result("tokenize", model, "--messages", file) == {"ids": STORED["promptIds"], "text": STORED["prompt"]}
    assert result("tokenize", model, "--messages", file, "--no-think")["text"] == "Now " + STORED["prompt"]
    assert result("tokenize", model, "--messages", file, "--reasoning-effort", "low")["text"].startswith("low")
    assert result("generate", model, "--messages", file, "--max-tokens", "40")["ids"] == STORED["plain"]["ids"]


def test_mistakes_name_their_cause(model):
    outcome = run("generate", model, "--messages", "-", given='{"messages": [{"content": "a"}]}')
    assert outcome.returncode == 1
    assert "role" in outcome.stderr
    assert "no chat template" in run("chat", ROOT / "Models/keel-tiny", given="").stderr
    assert run("generate", model, "--messages", "-", "--raw").returncode == 2
    (model / "chat_template.jinja").write_text("{% include 'other' %}")
    assert "include" in run("generate", model, "--prompt", "a").stderr
    assert run("generate", model, "--prompt", "a", "--raw").returncode == 0


def test_decoding_options_and_the_folders(model):
    command = ["generate", model, "--prompt", SECOND, "--max-tokens", "40"]
    by_key = {next(iter(case["settings"])): case for case in STORED["cases"]}
    assert result(*command, "--presence-penalty", "1.5")["ids"] == by_key["presence_penalty"]["ids"]
    suppressed = by_key["suppress_tokens"]
    first, second, _ = suppressed["settings"]["suppress_tokens"]
    assert result(*command, "--ban", str(first), "--logit-bias", f"{second}=-1e9")["ids"] == suppressed["ids"]
    assert result(*command, "--stop", "[x]", "--stop=ng lad")["ids"] == STORED["stoppedIds"]
    assert re.fullmatch("[0-9]{3}", result(*command, "--regex=[0-9][0-9][0-9]")["text"])
    top = result(*command, "--logprobs", "3")["logProbs"][0]["top"]
    assert [each["id"] for each in top] == STORED["plain"]["firstIds"][:3]

    (model / "generation_config.json").write_text('{"stop_strings": "ng lad", "min_new_tokens": 20}')
    assert result(*command)["ids"] == STORED["stoppedIds"]
    (model / "generation_config.json").write_text('{"forced_eos_token_id": 0}')
    assert "forced_eos_token_id" in run("serve", model, "--port", "0").stderr
    (model / "generation_config.json").write_text(json.dumps(suppressed["settings"] | {"num_beams": 2}))
    assert "num_beams" in run(*command).stderr
    assert result(*command, "--temperature", "0")["ids"] == suppressed["ids"]


def test_an_empty_option_is_still_given(model):
    (model / "chat_template.jinja").write_text("{{ messages | length }}")
    counts = [
        result("generate", model, *options, "--max-tokens", "0")["promptIds"]
        for options in (
            ["--prompt", ""],
            ["--prompt", "", "--system", ""],
            ["--raw", "--prompt", "1"],
            ["--raw", "--prompt", "2"],
        )
    ]
    assert counts[:2] == counts[2:]
    assert run("generate", model, "--prompt", "a", "--schema", "").returncode == 1


@pytest.mark.parametrize(("template", "text"), [("{{ tools }}", "None"), ("{{ tools | length }}", "0")])
def test_an_empty_list_of_tools_is_none_where_a_template_can_take_that(model, template, text):
    (model / "chat_template.jinja").write_text(template)
    request = json.dumps({"messages": [{"role": "user", "content": "a"}], "tools": []})
    assert result("tokenize", model, "--messages", "-", given=request)["text"] == text


def test_files_in_the_form_of_a_request_are_not_half_read_in_silence(model):
    wrapped = json.dumps({"name": "answer", "schema": {"type": "boolean"}})
    assert "OpenAI's wrapper" in run("generate", model, "--prompt", "a", "--schema", "-", given=wrapped).stderr
    request = json.dumps({"model": "any", "messages": [{"role": "user", "content": "a"}], "temperature": 1})
    assert "not read: temperature " in run("tokenize", model, "--messages", "-", given=request).stderr


def test_a_chat_that_fails_keeps_its_turns(model):
    outcome = run("chat", model, "--max-tokens", "40", "--json", given=f"{SECOND}\n{'! ' * 600}\n")
    assert outcome.returncode == 1
    assert json.loads(outcome.stdout)["messages"][1]["content"] == STORED["text"]
    assert "past the context" in json.loads(outcome.stdout)["error"]


def test_a_piped_chat_forgets_old_turns_and_gives_them_all(model):
    outcome = run("chat", model, "--max-tokens", "40", "--context", "200", "--json", given=f"{SECOND}\r\n\r\n" * 6)
    assert "forgotten" in outcome.stderr
    messages = json.loads(outcome.stdout)["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant"] * 6
    assert [message["content"] for message in messages[:2]] == [SECOND, STORED["text"]]


class Terminal:
    def __init__(self, *arguments):
        self.process, self.screen = pty.fork()
        if self.process == 0:
            os.execve(KEEL, [KEEL, *map(str, arguments), *EXACT], os.environ | {"TERM": "xterm"})
        self.unread = ""

    def type(self, keys):
        os.write(self.screen, keys.encode())

    def expect(self, text):
        deadline = time.monotonic() + 60
        while text not in self.unread:
            assert select.select([self.screen], [], [], max(deadline - time.monotonic(), 0))[0], self.unread
            self.unread += os.read(self.screen, 4096).decode(errors="replace")
        before, self.unread = self.unread.split(text, 1)
        return before

    def type_at_prompt(self, keys):
        self.expect("\n> ")
        time.sleep(0.1)  # The prompt is drawn just before keys are read.
        self.type(keys)


def test_a_terminal_chat(model):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 40_000}))
    terminal = Terminal("chat", model, "--context", "40000", "--ban", "0")
    try:
        terminal.type_at_prompt("never sent\x03")
        terminal.type_at_prompt(f"{SECOND[1:]}\x01{SECOND[0]}\r")
        terminal.expect(STORED["text"][:40])
        terminal.type("\x03")
        terminal.type_at_prompt("/new\r")
        terminal.type_at_prompt("\x1b[A\x1b[A\r")
        terminal.expect(STORED["text"][:40])
        terminal.type("\x03")
        terminal.type_at_prompt("\x04")
    except BaseException:
        os.kill(terminal.process, signal.SIGKILL)
        raise
    assert os.waitpid(terminal.process, 0)[1] == 0


def test_pasted_and_continued_lines_are_one_message(model):
    terminal = Terminal("chat", model, "--max-tokens", "1", "--json")
    terminal.type_at_prompt("one\r\tdeux é\r")
    terminal.type_at_prompt("three\\\r")
    time.sleep(0.3)
    terminal.type("four\r")
    terminal.type_at_prompt("/exit\r")
    terminal.expect('{"messages":')
    messages = json.loads(terminal.expect("}\r\n"))
    assert [message["content"] for message in messages[::2]] == ["one\n\tdeux é", "three\nfour"]
    assert os.waitpid(terminal.process, 0)[1] == 0
