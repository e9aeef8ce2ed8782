"""Writes Tests/Data/Tokenizers: small tokenizers of each kind, and what the tokenizers library makes of some text.

Needs tokenizers and huggingface_hub, which fetches the two published tokenizers.
"""

import itertools
import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

DATA = Path(__file__).resolve().parents[2] / "Tests/Data/Tokenizers"
PUBLISHED = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}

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
# Each is repeated 100,000 times and followed by a full stop.
RUNS = ["\n", " ", "\r\n", "a", "the", "7", "船", "e\u0301"]

SPLIT_TEXT = "--a-b---c 1234 d.e--\nαβ 船、é ab ab-"
ADDED_TEXT = "a  <l>  b \u3000<r>\u3000 c<r> <l>keel keels _keel ékeel (keel) <a><ab><abc>c e\u0301te\u0301 été <s>x<s"

Json = dict[str, Any]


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

    built = {"gpt2": gpt2, "smollm2": smollm2, "llama3": llama3, "qwen2": qwen2, "plain": plain}
    files = {name: json.loads(tokenizer.to_str()) for name, tokenizer in built.items()}
    # The published GPT-2 file is older than the pair form of merges, and than these keys.
    old = files["gpt2"]
    old["model"]["merges"] = ["#version: 0.2", *(" ".join(pair) for pair in old["model"]["merges"])]
    del old["model"]["type"], old["model"]["ignore_merges"], old["pre_tokenizer"]["use_regex"]
    return files


def make_variants(plain: Json) -> dict[str, tuple[str, Json]]:
    """For each option, a text and a JSON merge patch to the plain tokenizer."""
    size = len(plain["model"]["vocab"])

    def before_bytes(step: Json, text: str = SPLIT_TEXT) -> tuple[str, Json]:
        return text, {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [step, plain["pre_tokenizer"]]}}

    def split(pattern: Json, behavior: str = "Isolated", invert: bool = False) -> Json:
        return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}

    def added(*tokens: Json) -> Json:
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
        return {"added_tokens": [{"id": size + index, **flags, **token} for index, token in enumerate(tokens)]}

    def template(*items: str) -> Json:
        single = [{"Sequence" if item == "A" else "SpecialToken": {"id": item, "type_id": 0}} for item in items]
        marks = {"<": {"id": "<", "ids": [1, 2], "tokens": ["", ""]}, ">": {"id": ">", "ids": [3], "tokens": [""]}}
        return {"post_processor": {"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": marks}}

    nfc = {"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}]}}
    variants = {
        f"split {behavior}{' inverted' * invert}": before_bytes(split({"String": "-"}, behavior, invert))
        for behavior in ("Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous")
        for invert in (False, True)
    }
    return variants | {
        "split at a literal dot": before_bytes(split({"String": "."})),
        "split at empty matches": before_bytes(split({"Regex": "-*"})),
        "split at line ends": before_bytes(split({"Regex": "-$|^."})),
        "split by script": before_bytes(split({"Regex": r"[\p{Han}\p{Greek}]+"})),
        "digits together": before_bytes({"type": "Digits", "individual_digits": False}),
        "prefix space": (ADDED_TEXT, {"pre_tokenizer": {"add_prefix_space": True}} | added({"content": "<l>"})),
        "unknown token": ("a?!b?", {"model": {"unk_token": "."}}),
        "fused unknown token": ("a?!b?", {"model": {"unk_token": ".", "fuse_unk": True}}),
        "template on both sides": ("ab", template("<", "A", ">", ">")),
        "stripping": (ADDED_TEXT, added({"content": "<l>", "lstrip": True}, {"content": "<r>", "rstrip": True})),
        "single word": (ADDED_TEXT, added({"content": "keel", "single_word": True})),
        "longest added token": (ADDED_TEXT, added({"content": "<ab"}, {"content": "<abc>"}, {"content": "bc>c"})),
        "special token": (ADDED_TEXT, added({"content": "<s>", "special": True}, {"content": "s>x"})),
        "added before normalizing": (ADDED_TEXT, nfc | added({"content": " été"})),
        "added after normalizing": (ADDED_TEXT, nfc | added({"content": " e\u0301te\u0301", "normalized": True})),
    }


def patched(original: Any, patch: Any) -> Any:
    if not (isinstance(original, dict) and isinstance(patch, dict)):
        return patch
    return original | {key: patched(original.get(key), value) for key, value in patch.items()}


def text_case(tokenizer: Tokenizer, text: str) -> Json:
    """Results that equal an earlier one are left out."""
    ids = tokenizer.encode(text).ids
    tokenizer.encode_special_tokens = True
    plain_ids = tokenizer.encode(text, add_special_tokens=False).ids
    tokenizer.encode_special_tokens = False
    decoded = tokenizer.decode(ids)
    case = {"text": text, "ids": ids}
    for key, value, usual in [
        ("plainIds", plain_ids, ids),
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


def expectations(tokenizer: Tokenizer) -> list[Json]:
    return [
        {"size": tokenizer.get_vocab_size()},
        *(text_case(tokenizer, text) for text in TEXTS),
        *(run_case(tokenizer, unit) for unit in RUNS),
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

    plain = files["plain"]
    variants = []
    for name, (text, patch) in make_variants(plain).items():
        case = text_case(Tokenizer.from_str(compact(patched(plain, patch))), text)
        assert case["ids"] != Tokenizer.from_str(compact(plain)).encode(text).ids, f"'{name}' changes nothing"
        variants.append({"name": name, "patch": patch, **case})
    write_cases("plain/variants.json", variants)

    for name, model in PUBLISHED.items():
        tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
        write_cases(f"Published/{name}.json", expectations(tokenizer))


if __name__ == "__main__":
    main()
