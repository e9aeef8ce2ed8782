"""Writes Tests/Data/Tokenizers: small tokenizers of each kind, and what the tokenizers library makes of some text.

Needs tokenizers, sentencepiece, protobuf, and transformers, which fetches and sets up the published tokenizers.
"""

import itertools
import json
from pathlib import Path
from typing import Any

from tokenizer_variants import (
    ADDED_TEXT,
    SPLIT_TEXT,
    WORDS_TEXT,
    Json,
    Variants,
    bert_variants,
    mistral_variants,
    patched,
    plain_variants,
    xlmr_variants,
)
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer
from unigram_pieces import train_unigram

DATA = Path(__file__).resolve().parents[2] / "Tests/Data/Tokenizers"
PUBLISHED = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "multilingual-minilm": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_PATTERN = LLAMA3_PATTERN.replace(r"\p{N}{1,3}", r"\p{N}")

TEXTS = [
    "",
    " ",
    "The keel is laid first; the ribs follow, and then the planks.",
    "I'm sure they'll say it's HER'S, but WE'VE heard you'd RE'RE-read o'clock's.",
    "In 1987, 12345678 rivets cost $3,141.59: ½ of ٣٤٥, ४२ or Ⅷ².",
    "  two before,   three within\tand\t\ttabs  \n\n\n  lines\r\nend \r\n ",
    "for (int i = 0; i < n; ++i) {\n    sum += x[i] * 0.5f;  // ok?!\n}\n",
    "no\u00a0break, wide\u3000space,  \u180e gap, line\u2028end, next\u0085one, nul\x00bell\x07\x1c\x7f",
    "L'été, le bateau mouille près de l'île. Größere Schiffe ankern draußen. Tàu về Việt Nam.",
    "e\u0301te\u0301 Vie\u0323\u0302t Vie\u0302\u0323t \u212b \u1112\u1161\u11ab \u0958 \ufb01n",
    "Корабль стоит в гавани. Το πλοίο φεύγει. السفينة في الميناء",
    "船は港に着きました。船已经到港了，我们走吧。배가 항구에 왔다.",
    "जहाज़ बंदरगाह में खड़ा है। เรือจอดอยู่ที่ท่า",
    "⛵ 🚢🚢 👩\u200d👩\u200d👧 🇳🇴 𝕂𝕖𝕖𝕝 \ufffd \ufeff \U0010ffff",
    "<|endoftext|>user<|im_start|>user\nHi <|im_end|> <|im_end|><|im_end<|begin_of_text|> <think>so</think>",
]
# The tokenizers are not trained on these.
UNSEEN_TEXTS = [
    "[CLS] a[SEP]b [mask] [MASK]s <s>user</s> <s> user<unk>▁ ▁▁a <0x41> <start_of_turn>user\n\n<b>##s",
    "ΟΔΥΣΣΕΥΣ, Σ Α'Σ' ΑΣ.Α İSTANBUL ẞ ǅ $5+2^3 co\u00adop \ue000 a\u2e43b\u166dc\u0898\u0323 \U0002b820\U0002b920 "
    + "é" * 101,
]
# Each is repeated 100,000 times and followed by a full stop.
RUNS = ["\n", " ", "\r\n", "a", "the", "7", "船", "e\u0301"]

PAIRS = [("", ""), ("The keel is laid first", "the ribs"), ("a b", "c d e a b"), ("a b c", "c b a")]


def byte_level(*, use_regex: bool) -> pre_tokenizers.ByteLevel:
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)


def split_by(pattern: str) -> pre_tokenizers.Sequence:
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), byte_level(use_regex=False)])


def train(pre_tokenizer: pre_tokenizers.PreTokenizer, corpus: list[str], *, every_byte: bool = True) -> Tokenizer:
    """Merges are learnt with no regard for words, so a cut in the wrong place changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = byte_level(use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet() if every_byte else []
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, max_token_length=9, show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def train_word_pieces(corpus: list[str]) -> Tokenizer:
    """The library's own trainer numbers the tokens differently in each run, so they come from merges."""
    normalizer, pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    merged = Tokenizer(models.BPE())
    merged.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=420, max_token_length=6, show_progress=False)
    merged.train_from_iterator([*corpus, *map(normalizer.normalize_str, corpus)], trainer)
    parts = sorted(part for part in merged.get_vocab() if part.isprintable() and part not in "港⛵q")
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [*special, *parts, *(f"##{part}" for part in parts if part.isalnum()), "n't", "do not", "' s"]

    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, pre_tokenizer, decoders.WordPiece()
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    return tokenizer


def train_sentence_pieces(corpus: list[str]) -> Tokenizer:
    """Some merges span a space, and rare characters are left to the byte tokens."""
    tokenizer = Tokenizer(models.BPE())
    special = ["<unk>", "<s>", "</s>"]
    spelt = ["".join(c for c in text.replace(" ", "▁") if c not in "\n港⛵🚢ß") for text in corpus]
    trainer = trainers.BpeTrainer(vocab_size=480, special_tokens=special, max_token_length=7, show_progress=False)
    tokenizer.train_from_iterator(spelt, trainer)

    file = json.loads(tokenizer.to_str())
    vocabulary = file["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    file["model"] |= {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)])
    return tokenizer


def train_xlmr(corpus: list[str]) -> Tokenizer:
    pieces = train_unigram(corpus, vocab_size=300)
    tokenizer = Tokenizer(models.Unigram([(piece.piece, piece.score) for piece in pieces.pieces], 0))
    tokenizer.normalizer = normalizers.Precompiled(pieces.normalizer_spec.precompiled_charsmap)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 1), ("</s>", 2)]
    )
    return tokenizer


def make_tokenizers() -> dict[str, Json]:
    corpus = TEXTS + [run * 16 for run in RUNS]

    gpt2 = train(byte_level(use_regex=True), corpus)
    gpt2.add_special_tokens([AddedToken("<|endoftext|>", normalized=True)])
    gpt2.post_processor = processors.ByteLevel()

    # Like the published one, it lacks some bytes and has no token for the unknown.
    digits = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level(use_regex=True)])
    smollm2 = train(digits, [text.replace("\x07", "") for text in corpus], every_byte=False)
    smollm2.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])

    # No merge leads to this word, so only ignore_merges finds it.
    unreachable = json.loads(train(split_by(LLAMA3_PATTERN), corpus).to_str())
    unreachable["model"]["vocab"]["Ġplanks"] = len(unreachable["model"]["vocab"])
    unreachable["model"]["ignore_merges"] = True
    llama3 = Tokenizer.from_str(json.dumps(unreachable))
    first = "<|begin_of_text|>"
    llama3.add_special_tokens([first, "<|end_of_text|>"])
    template = processors.TemplateProcessing(f"{first} $A", special_tokens=[(first, llama3.token_to_id(first))])
    llama3.post_processor = processors.Sequence([processors.ByteLevel(), template])

    qwen2 = train(split_by(QWEN2_PATTERN), corpus)
    qwen2.normalizer = normalizers.NFC()
    qwen2.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    qwen2.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])

    # Every neighbouring pair has a merge, and the variants bring their own rules.
    pairs = ["".join(pair) for text in (SPLIT_TEXT, ADDED_TEXT) for pair in itertools.pairwise(" " + text)]
    plain = train(byte_level(use_regex=False), [*pairs, *[SPLIT_TEXT] * 2], every_byte=False)

    from_bytes = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    llama2, mistral, gemma3 = (train_sentence_pieces(corpus) for _ in range(3))
    llama2.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    mistral.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    llama2.decoder = mistral.decoder = decoders.Sequence([*from_bytes, decoders.Strip(" ", 1, 0)])
    gemma3.normalizer = normalizers.Replace(" ", "▁")
    gemma3.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    gemma3.decoder = decoders.Sequence(from_bytes)
    gemma3.add_special_tokens(["<start_of_turn>"])
    gemma3.add_tokens([AddedToken(token, normalized=False) for token in ("\n", "\n\n", "\n\n\n", "▁▁", "<b>")])

    built = {"gpt2": gpt2, "smollm2": smollm2, "llama3": llama3, "qwen2": qwen2, "plain": plain}
    built |= {
        "llama2": llama2,
        "mistral": mistral,
        "gemma3": gemma3,
        "bert": train_word_pieces([*corpus, WORDS_TEXT, "οδυσσευς σ"]),
        "xlmr": train_xlmr(TEXTS[:-1]),
    }
    files = {name: json.loads(tokenizer.to_str()) for name, tokenizer in built.items()}
    # The published GPT-2 file is older than the pair form of merges, and than these keys.
    old = files["gpt2"]
    old["model"]["merges"] = ["#version: 0.2", *(" ".join(pair) for pair in old["model"]["merges"])]
    del old["model"]["type"], old["model"]["ignore_merges"], old["pre_tokenizer"]["use_regex"]
    return files


def lowercasing(tokenizer: Tokenizer) -> Tokenizer:
    """What sentence-transformers makes of a tokenizer when a folder asks for lower case."""
    changed = Tokenizer.from_str(tokenizer.to_str())
    steps = [] if changed.normalizer is None else [changed.normalizer]
    changed.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    return changed


def places_of(tokenizer: Tokenizer, text: str) -> list[int]:
    """Each token's first byte, end and word in turn."""
    encoding = tokenizer.encode(text)
    places = []
    for (begin, end), word in zip(encoding.offsets, encoding.word_ids, strict=True):
        places += [len(text[:begin].encode()), len(text[:end].encode()), -1 if word is None else word]
    return places


def text_case(tokenizer: Tokenizer, text: str) -> Json:
    """Results that equal an earlier one are left out."""
    ids = tokenizer.encode(text).ids
    tokenizer.encode_special_tokens = True
    plain_ids = tokenizer.encode(text, add_special_tokens=False).ids
    tokenizer.encode_special_tokens = False
    decoded = tokenizer.decode(ids)
    case = {"text": text, "ids": ids, "places": places_of(tokenizer, text)}
    for key, value, usual in [
        ("plainIds", plain_ids, ids),
        ("lowercaseIds", lowercasing(tokenizer).encode(text).ids if "Σ" in text else ids, ids),
        ("decoded", decoded, text),
        ("decodedWithSpecial", tokenizer.decode(ids, skip_special_tokens=False), decoded),
    ]:
        if value != usual:
            case[key] = value
    return case


def run_case(tokenizer: Tokenizer, unit: str) -> Json:
    ids = tokenizer.encode(unit * 100_000 + ".").ids
    checksum = sum(position * token for position, token in enumerate(ids, 1))
    return {"unit": unit, "count": len(ids), "checksum": checksum}


def pair_case(tokenizer: Tokenizer, first: str, second: str, limit: int | None = None, special: bool = True) -> Json:
    if limit is not None:
        tokenizer.enable_truncation(limit)
    pair = tokenizer.encode(first, second, add_special_tokens=special)
    alone = tokenizer.encode(first, add_special_tokens=special)
    tokenizer.no_truncation()
    case = {"first": first, "second": second, "limit": limit, "special": special}
    return case | {"pairIds": pair.ids, "segments": pair.type_ids, "firstIds": alone.ids}


def truncation_cases(tokenizer: Tokenizer) -> list[Json]:
    limits = [(limit, True) for limit in (None, 3, 4, 6, 7, 8, 10, 99)] + [(0, False), (5, False)]
    return [pair_case(tokenizer, *texts, *limit) for texts in PAIRS for limit in limits]


def byte_run_cases(tokenizer: Tokenizer) -> list[Json]:
    """Sequences that no text encodes to."""
    runs = ["<0x20> <0x20> a", "<0x41> <0xC3> a", "<0xC3> <s> <0xA9>", "<0xC3> <0xA9> <0xA9> ▁ <0xE2> <0x96>", "▁ ▁ a"]
    sequences = [[tokenizer.token_to_id(token) for token in run.split()] for run in runs]
    return [{"sequence": ids, "decoded": tokenizer.decode(ids)} for ids in sequences]


def variant_cases(file: Json, variants: Variants) -> list[Json]:
    def results(description: Json, text: str) -> Json:
        tokenizer = Tokenizer.from_str(compact(description))
        has_pairs = description["model"]["type"] == "WordPiece"
        return text_case(tokenizer, text) | (pair_case(tokenizer, "a", "b") if has_pairs else {})

    cases = []
    for name, (text, patch) in variants.items():
        case = results(patched(file, patch), text)
        assert case != results(file, text), f"'{name}' changes nothing"
        cases.append({"name": name, "patch": patch, **case})
    return cases


def expectations(tokenizer: Tokenizer) -> list[Json]:
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return [
        {"size": tokenizer.get_vocab_size()},
        *(text_case(tokenizer, text) for text in TEXTS + UNSEEN_TEXTS),
        *(run_case(tokenizer, unit) for unit in RUNS),
        pair_case(tokenizer, *PAIRS[1]),
        *(byte_run_cases(tokenizer) if tokenizer.token_to_id("<0x20>") else []),
    ]


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def write(name: str, text: str) -> None:
    (DATA / name).parent.mkdir(parents=True, exist_ok=True)
    (DATA / name).write_text(text + "\n", encoding="utf-8")


def write_cases(name: str, cases: list[Json]) -> None:
    write(name, "[\n" + ",\n".join(map(compact, cases)) + "\n]")


def main() -> None:
    files = make_tokenizers()
    for name, file in files.items():
        write(f"{name}/tokenizer.json", compact(file))
        if name != "plain":
            write_cases(f"{name}/expected.json", expectations(Tokenizer.from_str(compact(file))))

    varied = {"plain": plain_variants, "bert": bert_variants, "mistral": mistral_variants, "xlmr": xlmr_variants}
    for name, variants in varied.items():
        write_cases(f"{name}/variants.json", variant_cases(files[name], variants(files[name])))
    write_cases("bert/truncation.json", truncation_cases(Tokenizer.from_str(compact(files["bert"]))))

    for name, model in PUBLISHED.items():
        tokenizer = AutoTokenizer.from_pretrained(model).backend_tokenizer
        write_cases(f"Published/{name}.json", expectations(tokenizer))


if __name__ == "__main__":
    main()
