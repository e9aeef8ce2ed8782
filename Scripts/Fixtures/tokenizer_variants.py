"""The options that make_tokenizers.py tries, each as a change to one of its tokenizers."""

from typing import Any

SPLIT_TEXT = "--a-b---c 1234 d.e--\nαβ 船、é ab ab-"
ADDED_TEXT = "a  <l>  b \u3000<r>\u3000 c<r> <l>keel keels _keel ékeel (keel) <a><ab><abc>c e\u0301te\u0301 été <s>x<s"
WORDS_TEXT = " \u3000Keel's ÉTÉ, e\u0301te\u0301...船船 a_b$c\x07d \ufb01n ½ कि \u1112\u1161 "
SPACES_TEXT = "ab  c▁d <s>user<s> ab\n🧿é "

Json = dict[str, Any]
# For each option, a text and a JSON merge patch to a tokenizer.
Variants = dict[str, tuple[str, Json]]


def plain_variants(plain: Json) -> Variants:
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

    def trimming(keeps_prefix: bool) -> tuple[str, Json]:
        step = {"type": "ByteLevel", "trim_offsets": True, "add_prefix_space": keeps_prefix}
        tokens = added({"content": "<l>", "lstrip": True}, {"content": "<r>", "rstrip": True})
        return " " + ADDED_TEXT, {"post_processor": step} | tokens

    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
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
        "strip after bytes": (" a", {"decoder": {"type": "Sequence", "decoders": [plain["decoder"], strip]}}),
        "stripping": (ADDED_TEXT, added({"content": "<l>", "lstrip": True}, {"content": "<r>", "rstrip": True})),
        "trimmed offsets": trimming(False),
        "trimmed offsets but for the prefix": trimming(True),
        "single word": (ADDED_TEXT, added({"content": "keel", "single_word": True})),
        "longest added token": (ADDED_TEXT, added({"content": "<ab"}, {"content": "<abc>"}, {"content": "bc>c"})),
        "special token": (ADDED_TEXT, added({"content": "<s>", "special": True}, {"content": "s>x"})),
        "added before normalizing": (ADDED_TEXT, nfc | added({"content": " été"})),
        "added after normalizing": (ADDED_TEXT, nfc | added({"content": " e\u0301te\u0301", "normalized": True})),
    }


def bert_variants(bert: Json) -> Variants:
    def normalizer(*steps: Json) -> Json:
        flags = dict.fromkeys(["clean_text", "handle_chinese_chars", "strip_accents", "lowercase"])
        return {"normalizer": {"type": "Sequence", "normalizers": list(steps), **flags}}

    ends = {"cls": ["[MASK]", 4], "sep": ["[PAD]", 0], "single": None, "pair": None, "special_tokens": None}
    roberta = {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
    swapped = [{"Sequence": {"id": "B", "type_id": 2}}, {"Sequence": {"id": "A", "type_id": 1}}]
    whole = {"pre_tokenizer": None, "model": {"continuing_subword_prefix": ""}}
    word = {"id": len(bert["model"]["vocab"]), "content": "KeeL", "normalized": True, "special": False}
    added = {"added_tokens": [*bert["added_tokens"], bert["added_tokens"][0] | word]}
    patches: dict[str, Json] = {
        "cased": {"normalizer": {"lowercase": False}},
        "cased without accents": {"normalizer": {"lowercase": False, "strip_accents": True}},
        "uncased with accents": {"normalizer": {"strip_accents": False}},
        "ideographs together": {"normalizer": {"handle_chinese_chars": False}},
        "controls kept": {"normalizer": {"clean_text": False}},
        **{step: normalizer({"type": step}) for step in ("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents")},
        **{step: {"pre_tokenizer": {"type": step}} for step in ("Whitespace", "WhitespaceSplit")},
        "short words": {"model": {"max_input_chars_per_word": 3}},
        "no prefix": {"model": {"continuing_subword_prefix": ""}},
        "BertProcessing": {"post_processor": {"type": "BertProcessing", **ends}},
        "RobertaProcessing": {"post_processor": roberta | ends},
        "second text first": {"post_processor": {"pair": swapped}},
        "no post-processor": {"post_processor": None},
        "no clean-up": {"decoder": {"cleanup": False}},
        "no decoder": {"decoder": None},
    }
    return {name: (WORDS_TEXT, patch) for name, patch in patches.items()} | {
        "added word in capitals": ("KeeL keel Σ [SEP]", added | patches["cased"]),
        "Punctuation": ("a,.b$ c", {"pre_tokenizer": {"type": "Punctuation"}}),
        "Punctuation removed": ("a,.b$", {"pre_tokenizer": {"type": "Punctuation", "behavior": "Removed"}}),
        "clean-up within a token": ("ado notn't' s", whole | {"normalizer": None}),
    }


def mistral_variants(_: Json) -> Variants:
    def metaspace(scheme: str) -> Json:
        return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}

    def after(step: Json) -> Json:
        return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [step, metaspace("first")]}}

    def decoder(*steps: Json) -> Json:
        return {"decoder": {"decoders": list(steps)}}

    def normalizer(**step: Any) -> Json:
        return {"normalizer": step, "pre_tokenizer": {"prepend_scheme": "always"}}

    fallback = {"type": "ByteFallback"}
    patches: dict[str, Json] = {
        "always": {"pre_tokenizer": {"prepend_scheme": "always"}},
        "never": {"pre_tokenizer": {"prepend_scheme": "never"}},
        "older spelling": {"pre_tokenizer": {"prepend_scheme": None, "split": None, "add_prefix_space": True}},
        "first of several pieces": after({"type": "WhitespaceSplit"}),
        "first after a removal": after(
            {"type": "Split", "pattern": {"String": "a"}, "behavior": "Removed", "invert": False}
        ),
        "replace a pattern": normalizer(type="Replace", pattern={"Regex": " +|b"}, content="e"),
        "strip left": normalizer(type="Strip", strip_left=True, strip_right=False),
        "strip right": normalizer(type="Strip", strip_left=False, strip_right=True),
        "no fallback": {"model": {"byte_fallback": False}},
        "a byte token is missing": {"model": {"vocab": {"<0x0A>": None}}},
        "Metaspace decoder": decoder(metaspace("always")),
        "Metaspace decoder that keeps the space": decoder(metaspace("never")),
        "strip each token's end": decoder({"type": "Strip", "content": "b", "start": 0, "stop": 1}),
        "strip each token's start": decoder({"type": "Strip", "content": "e", "start": 2, "stop": 0}),
    }
    return {name: (SPACES_TEXT, patch) for name, patch in patches.items()} | {
        "Metaspace before bytes": ("    🧿 a", decoder(metaspace("first"), fallback)),
        "Metaspace after bytes": ("    🧿 a", decoder(fallback, metaspace("first"))),
        "split": ("The keel is laid first; the ribs follow, and then the planks.", {"pre_tokenizer": {"split": True}}),
    }


def xlmr_variants(xlmr: Json) -> Variants:
    vocabulary = xlmr["model"]["vocab"]
    with_bytes = [*vocabulary, *([f"<0x{byte:02X}>", 0.0] for byte in sorted(set("🧿ǅ".encode())))]
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    decoder = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]}
    first = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "pretokenizers": None}
    strip = {"type": "Strip", "strip_left": True, "strip_right": False}
    stripped = {"type": "Sequence", "normalizers": [xlmr["normalizer"], strip], "precompiled_charsmap": None}
    # With these scores read exactly, the other order of "w" and "ww" would win.
    tied = [*vocabulary[:3], ["▁", -2.8992161750793457], ["w", -7.9269537925720215], ["ww", -10.579057693481445]]
    return {
        "bytes": ("a🧿ǅb 🧿 🧿ẞ", {"model": {"vocab": with_bytes, "byte_fallback": True}, "decoder": decoder}),
        "a tie": ("www", {"model": {"vocab": tied}}),
        "a token that is listed twice": ("the keel", {"model": {"vocab": [*vocabulary, ["▁", -1.0], ["e", -30.0]]}}),
        "no table": ("\x01½\u0301 \ufb01n e\u0301\u0323", {"normalizer": None}),
        "first, with graphemes": ("\x01a\r\nb\x07 ½\u0301 e\u0301\u0323 \u0600²<s>c", {"pre_tokenizer": first}),
        "first after a strip": ("\u3000the keel", {"pre_tokenizer": first, "normalizer": stripped}),
    }


def patched(original: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    merged = dict(original) if isinstance(original, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = patched(merged.get(key), value)
    return merged
