"""Compares Keel's tokenizer with the tokenizers library on one thread: ids, offsets, decoded text and speed.

    peer_tokenizers.py FOLDER...    on a generated megabyte of mixed scripts, code and emoji, or on --text FILE
    peer_tokenizers.py --sweep      on every Unicode scalar value but NUL, through each step that has character tables

Times are the least processor time of several runs. The library's are of encode_batch_fast, which skips the offsets,
but for the row of that name. The sweep takes its Precompiled normalizer from the first folder that has one.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

SENTENCES = [
    "The harbour master's log says they'll sail at 06:45, but WE'VE heard otherwise (twice!) from the pilots.",
    "Unbelievably, 12,345 rivets cost $3,141.59; nobody re-counted them — “why bother?” she asked…",
    "L'été, le bateau mouille près de l'île. Größere Schiffe ankern draußen. Tàu về Việt Nam. İstanbul'a yelken açtık.",
    "Корабль стоит в гавани до утра. ΤΟ ΠΛΟΊΟ ΤΟΥΣ φεύγει αύριο. השייט חוזר לנמל السفينة في الميناء ٣٤٥",
    "船は港に着きました。 カモメが飛ぶ、 船已经到港了， 我们走吧。 배가 항구에 왔다.",
    "जहाज़ बंदरगाह में खड़ा है। জাহাজ বন্দরে கப்பல் துறைமுகம் เรือจอดอยู่ที่ท่า",
    "for (int i = 0; i < n; ++i) { sum += x[i] * 0.5f; } // <b>snake_case</b> camelCase 0xFF ../a?b=1",
    "def f(self, *args): return {'a': [1e-5, None]} if not args else f\"{args!r}\" # ## ▁",
    "⛵ 🚢🚢 👩\u200d👩\u200d👧 🇳🇴 👍🏽 ❤\ufe0f 🫠 𝕂𝕖𝕖𝕝 ½ ﬁn Ⅷ ℃",
]
GAPS = [" "] * 40 + ["", "", "  ", "\t", "    ", "\u00a0", "\u3000", "\r"]
SCALAR_VALUES = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]


def mixed_text(tokenizer: Tokenizer, size: int = 1_000_000) -> str:
    """Lines of shuffled words, with some decomposed or cut short, and with stray characters and added tokens."""
    rng = random.Random(0)
    added = [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items())] or [""]
    oddities: list[Callable[[str], str]] = [
        str.upper,
        lambda word: unicodedata.normalize("NFD", word),
        lambda word: word[rng.randrange(len(word)) :],
        lambda word: word + rng.choice(SCALAR_VALUES[: 0x20000 - 0x800]),
        lambda word: rng.choice(added) + word,
    ]
    lines = []
    while size > 0:
        words = " ".join(rng.choices(SENTENCES, k=rng.randint(1, 3))).split(" ")
        chosen = [
            rng.choice(oddities)(w) if rng.random() < 0.15 else w for w in rng.choices(words, k=rng.randrange(30))
        ]
        lines.append("".join(rng.choice(GAPS) + word for word in chosen)[rng.randrange(2) :] + "\n")
        size -= len(lines[-1].encode())
    return "".join(lines)


def run_json(*command: object) -> Any:
    return json.loads(subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout)


def keel_ids(programs: Path, folder: Path, file: Path) -> Any:
    return run_json(programs / "keel", "tokenize", folder, "--file", file, "--keep-line-ends", "--json")["ids"]


def compare(programs: Path, folder: Path, given: Path | None, repeats: int, scratch: Path) -> bool:
    seconds: dict[str, float] = {}

    def timed(name: str, work: Callable[[], Any]) -> Any:
        for _ in range(repeats):
            start = time.process_time()
            result = work()
            seconds[name] = min(time.process_time() - start, seconds.get(name, float("inf")))
        return result

    tokenizer = timed("load", lambda: Tokenizer.from_file(str(folder / "tokenizer.json")))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    text = given.read_bytes().decode("utf-8-sig") if given else mixed_text(tokenizer)
    lines = text.removesuffix("\n").split("\n")
    ids = timed("whole", lambda: tokenizer.encode_batch_fast([text]))[0].ids
    line_ids = [line.ids for line in timed("lines", lambda: tokenizer.encode_batch_fast(lines))]
    placed = timed("offsets", lambda: tokenizer.encode(text))
    at = [0, *itertools.accumulate(len(character.encode()) for character in text)]
    places = zip(placed.ids, placed.offsets, placed.word_ids, strict=True)
    decoded = timed("decode", lambda: tokenizer.decode(ids))

    file = scratch / "text.txt"
    file.write_bytes(text.encode())
    # Alone, since Keel would follow the folder's other files, as transformers does.
    shutil.copyfile(folder / "tokenizer.json", scratch / "tokenizer.json")
    ours = run_json(programs / "keel-bench-tokenizer", scratch, file, repeats)
    equal = {
        "whole": keel_ids(programs, scratch, file) == ids,
        "lines": ours["lines"] == line_ids,
        "offsets": ours["offsets"] == [[token, at[begin], at[end], word] for token, (begin, end), word in places],
        "decode": ours["decoded"] == decoded,
    }
    print(f"{folder}: {file.stat().st_size:,} bytes, {len(lines):,} lines, {len(ids):,} tokens")
    for name, theirs in seconds.items():
        mine = ours["seconds"][name]
        row = f"  {name:<8}Keel {mine * 1e3:7.1f} ms, library {theirs * 1e3:7.1f} ms, {theirs / mine:5.1f}x"
        if name in equal:
            row += f", {len(ids) / mine / 1e6:5.1f} M tokens/s, {'equal' if equal[name] else 'DIFFERENT'}"
        print(row)
    return all(equal.values())


def sweep(programs: Path, name: str, normalizer: Any, pre_tokenizer: Any, scratch: Path) -> bool:
    """There is a token for each byte and a space starts each piece, so the ids show all that the steps did."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.normalizer = normalizer
    spell = pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizer, spell] if pre_tokenizer else [spell])
    tokenizer.add_special_tokens(["<|>"])
    tokenizer.save(str(scratch / "tokenizer.json"))

    def context(character: str) -> str:
        """Between letters, and if it is known to Python also decomposed, and between marks that BERT keeps."""
        if unicodedata.category(character) in ("Cn", "Co") and ord(character) >= 0x20000:
            return f"a{character}b"
        # The table of replacements has a rule for ½, which takes with it whatever joins its grapheme.
        return f"a{character}b ½{character}½ {unicodedata.normalize('NFD', character)}\u302e{character}\u1b44"

    different = []
    for start in range(1, len(SCALAR_VALUES), 0x10000):  # keel takes no file with a NUL for text.
        characters = SCALAR_VALUES[start : start + 0x10000]
        texts = list(map(context, characters))
        (scratch / "text.txt").write_bytes("<|>".join(texts).encode())
        ids = keel_ids(programs, scratch, scratch / "text.txt")
        ours = [list(run) for is_gap, run in itertools.groupby(ids, lambda token: token == 256) if not is_gap]
        results = zip(characters, ours, tokenizer.encode_batch_fast(texts), strict=True)
        different += [f"U+{ord(character):04X}" for character, mine, theirs in results if mine != theirs.ids]
    print(f"{name}: {len(different):,} of {len(SCALAR_VALUES) - 1:,} differ", *different[:20])
    return not different


def main() -> None:
    steps = {
        "uncased": (normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
        "cased": (normalizers.BertNormalizer(lowercase=False), pre_tokenizers.BertPreTokenizer()),
        "Whitespace": (None, pre_tokenizers.Whitespace()),
        **{name: (getattr(normalizers, name)(), None) for name in ("NFC", "NFKC", "NFKD", "StripAccents", "Lowercase")},
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, help="each with a tokenizer.json")
    parser.add_argument("--programs", type=Path, required=True, help="the folder of keel and keel-bench-tokenizer")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sweep", nargs="*", choices=[*steps, "Precompiled"], help="all of them unless some are named")
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    for folder in arguments.folders if arguments.sweep is not None else []:
        normalizer = Tokenizer.from_file(str(folder / "tokenizer.json")).normalizer
        if isinstance(normalizer, normalizers.Precompiled):
            steps.setdefault("Precompiled", (normalizer, None))
    if "Precompiled" in (arguments.sweep or []) and "Precompiled" not in steps:
        parser.error("no folder has a Precompiled normalizer to sweep")

    programs = arguments.programs.resolve()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        equal = [compare(programs, folder, arguments.text, arguments.repeats, scratch) for folder in arguments.folders]
        if arguments.sweep is not None:
            equal += [sweep(programs, step, *steps[step], scratch) for step in arguments.sweep or steps]
    sys.exit(0 if all(equal) else 1)


if __name__ == "__main__":
    main()
