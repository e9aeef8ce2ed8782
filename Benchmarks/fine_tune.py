"""Teaches a chat model a small task with `keel train --lora`, and asks Keel and transformers with the same adapter.

The task is to log an order in a fixed form. The questions have goods and towns that training never saw.
Needs torch, transformers and peft.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

SYSTEM = "Log it."
GOODS = ["apples", "chairs", "lamps", "books", "tires", "ropes", "nails", "coats", "drums", "eggs", "maps", "pipes"]
TOWNS = ["Paris", "Oslo", "Lima", "Cairo", "Tokyo", "Rome", "Delhi", "Boston", "Madrid", "Seoul", "Dublin", "Vienna"]
FORMS = ["Send {count} {goods} to {town}.", "{town} needs {count} {goods}.", "We owe {town} {count} {goods}."]
UNSEEN = 4

Chat = list[dict[str, str]]


def make_chats(count: int, part: slice, seed: int) -> list[Chat]:
    draw = random.Random(seed)
    chats = []
    for _ in range(count):
        order = {"count": draw.randrange(2, 99), "goods": draw.choice(GOODS[part]), "town": draw.choice(TOWNS[part])}
        turns = {
            "system": SYSTEM,
            "user": draw.choice(FORMS).format(**order),
            "assistant": "to {town} | {goods} | {count}".format(**order),
        }
        chats.append([{"role": role, "content": content} for role, content in turns.items()])
    return chats


def run_keel(keel: str, *words: object) -> Any:
    command = [keel, *map(str, words), "--weights", "fp32", "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def ask_keel(keel: str, model: object, chat: Chat, options: list[str]) -> str:
    question = ["--system", SYSTEM, "--prompt", chat[1]["content"], "--temperature", 0, "--max-tokens", 12]
    return str(run_keel(keel, "generate", model, *question, *options)["text"])


def ask_transformers(name: str, adapter: Path, chats: list[Chat]) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), adapter)
    answers = []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:2], add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, do_sample=False, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :]
        answers.append(tokenizer.decode(ids, skip_special_tokens=True))
    return answers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keel", help="the keel program")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    keel, model = arguments.keel, arguments.model
    options = ["--device", arguments.device, "--threads", str(arguments.threads)]
    logging.disable_progress_bar()
    torch.set_num_threads(arguments.threads)
    questions = make_chats(12, slice(UNSEEN), seed=1)

    with tempfile.TemporaryDirectory() as folder:
        data, adapter = Path(folder, "orders.jsonl"), Path(folder, "adapter")
        lines = [json.dumps({"messages": chat}) for chat in make_chats(200, slice(UNSEEN, None), seed=0)]
        data.write_text("\n".join(lines), encoding="utf-8")
        training = ["--lora", 8, "--steps", 40, "--chunk", 160, "--learning-rate", 1e-3]
        run = run_keel(keel, "train", model, "--file", data, "--output", adapter, *training, *options)
        before = [ask_keel(keel, model, chat, options) for chat in questions]
        after = [ask_keel(keel, adapter, chat, options) for chat in questions]
        theirs = ask_transformers(model, adapter, questions)

    right = [chat[2]["content"] for chat in questions]
    print(f"loss {run['losses'][0]:.3f} to {run['losses'][-1]:.3f}", end=" ")
    print(f"in {run['seconds']:.0f} s, at {run['tokensPerSecond']:.0f} tokens/s")
    print(f"{questions[0][1]['content']!r}: {before[0]!r} before, {after[0]!r} after")
    for name, answers, wanted in [
        ("right before", before, right),
        ("right after", after, right),
        ("as in transformers", after, theirs),
    ]:
        print(f"{name}: {sum(map(str.__eq__, answers, wanted))} of {len(questions)}")
    return 0 if after == theirs else 1


if __name__ == "__main__":
    sys.exit(main())
