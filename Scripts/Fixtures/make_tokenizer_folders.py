"""Writes Tests/Data/Tokenizers/Folders: model folders of many forms, and what AutoTokenizer makes of some text in each.

Needs transformers, sentencepiece and protobuf. It builds on the tokenizers that make_tokenizers.py writes.
"""

import io
import json
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from make_tokenizers import DATA, TEXTS, compact, places_of, write, write_cases
from sentencepiece import SentencePieceTrainer, sentencepiece_model_pb2
from tokenizer_variants import Json
from transformers import AutoTokenizer
from unigram_pieces import train_unigram

TEXT = (
    "The keel's  12345 ÉTÉ e\u0301 船船 HER'S ' s ß\n<s> the<|endoftext|>planks <new>  <New>s a<new>b <more> "
    "<mask> [MASK] [mask] <sep> <|im_end|> <ctl>the<tag>the o'clock"
)
FILLERS = 100_000

PIECES = {"tokenizer.model": "Folders/llama.model"}
PLAIN_PIECES = {"tokenizer.model": "Folders/plain.model"}
UNIGRAM = "Folders/unigram.model"
MERGES = {"vocab.json": "Folders/vocab.json", "merges.txt": "Folders/merges.txt"}
LINES = {"vocab.txt": "Folders/vocab.txt"}


@dataclass
class Folder:
    name: str
    copied: str | dict[str, str]  # The small tokenizer whose tokenizer.json it has, or else where each file is from.
    model_type: str | None
    config: Json | None = None
    others: Json = field(default_factory=dict)
    filled: bool = False  # An added_tokens.json makes the vocabulary as large as Mistral's.


def train_pieces(**options: Any) -> Any:
    file = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS[2:6], TEXT] * 3),
        model_writer=file,
        model_type="bpe",
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return sentencepiece_model_pb2.ModelProto.FromString(file.getvalue())


def write_sources() -> None:
    def model_of(name: str) -> Any:
        return json.loads((DATA / name / "tokenizer.json").read_text(encoding="utf-8"))["model"]

    gpt2, words = model_of("gpt2"), model_of("bert")["vocab"]
    write("Folders/vocab.json", compact(gpt2["vocab"]))
    write("Folders/merges.txt", "\n".join(gpt2["merges"]))
    write("Folders/vocab.txt", "\n".join(sorted(words, key=words.get)))

    llama = train_pieces(
        vocab_size=460,
        byte_fallback=True,
        character_coverage=0.98,
        remove_extra_whitespaces=False,
        control_symbols=["<ctl>"],
        user_defined_symbols=["<tag>", "'s"],
    )
    # As in Llama's own, the scores are not all in the order of the ids. One conversion follows each.
    for piece in llama.pieces[262:400:3]:
        piece.score -= 1000
    plain = train_pieces(vocab_size=160, character_coverage=0.98, add_dummy_prefix=False, bos_id=-1, eos_piece="<sep>")
    unigram = train_unigram(
        [*TEXTS[2:6], TEXT],
        vocab_size=420,
        byte_fallback=True,
        control_symbols=["<ctl>"],
        user_defined_symbols=["<tag>"],
    )
    for name, model in {"llama": llama, "plain": plain, "unigram": unigram}.items():
        (DATA / f"Folders/{name}.model").write_bytes(model.SerializeToString())


def listed(*tokens: Json, first: int = 9000) -> Json:
    return {"added_tokens_decoder": {str(first + index): token for index, token in enumerate(tokens)}}


def typed(content: str, **flags: bool) -> Json:
    return {"__type": "AddedToken", "content": content, **flags}


def of_class(name: str, **settings: Any) -> Json:
    return {"tokenizer_class": name, **settings}


def class_folders() -> list[Folder]:
    llama, generic = of_class("LlamaTokenizer"), of_class("PreTrainedTokenizerFast")
    own_code = {"auto_map": {"AutoTokenizer": ["mine.Mine", None]}}
    return [
        Folder("no settings", "llama3", None),
        Folder("the class of the model type", "llama3", "gpt2"),
        Folder("a class in config.json", "llama3", None, others={"config.json": of_class("GPT2Tokenizer")}),
        Folder("a class that replaces the pre-tokenizer", "smollm2", "llama", of_class("GPT2TokenizerFast")),
        Folder("GPT-2 with a prefix", "smollm2", "gpt2", {"add_prefix_space": True}),
        Folder("the generic class ignores a prefix", "smollm2", "gpt2", generic | {"add_prefix_space": True}),
        Folder("Qwen2 forces its class", "llama3", "qwen2", generic),
        Folder("Qwen3 does not", "llama3", "qwen3", generic),
        Folder("Qwen2 with a prefix", "qwen2", "qwen3", {"add_prefix_space": True}),
        Folder("Qwen3.5 forces its class", "llama3", "qwen3_5", of_class("Qwen2Tokenizer", unk_token=None)),
        Folder("Phi-4-mini is generic", "llama3", "phi3", of_class("GPT2Tokenizer")),
        Folder("Llama", "llama2", "llama", llama),
        Folder("Llama, legacy", "llama2", "llama", llama | {"legacy": True}),
        Folder("Llama with no prefix", "llama2", "llama", llama | {"add_prefix_space": False}),
        Folder("Llama on bytes is generic", "llama3", "llama", llama),
        Folder("Llama with no class is generic", "llama2", "llama"),
        Folder("a file's template wins", "llama2", "llama", llama | {"add_bos_token": False, "add_eos_token": True}),
        Folder("Mistral is generic", "llama2", "mistral", llama),
        Folder("code of its own", "llama2", "mistral", llama | own_code),
        Folder("Code Llama", "llama2", "llama", of_class("CodeLlamaTokenizer", fill_token=None)),
        Folder("Gemma", "mistral", "gemma3_text", {"unk_token": "<s>"}),
        Folder("GPT-NeoX", "llama3", "llama", of_class("GPTNeoXTokenizer", add_bos_token=True)),
        Folder("RoBERTa", "smollm2", "bert", of_class("RobertaTokenizer", add_prefix_space=True)),
        Folder("RoBERTa by its type", "smollm2", "roberta"),
        Folder("RoBERTa, untrimmed", "smollm2", "roberta", {"trim_offsets": False}),
        Folder("ModernBERT is generic", "qwen2", "modernbert", of_class("BertTokenizer")),
        Folder("XLM-RoBERTa", "xlmr", "xlm-roberta"),
        Folder("XLM-RoBERTa with no prefix", "xlmr", "bert", of_class("XLMRobertaTokenizer", add_prefix_space=False)),
        Folder("T5, tidied", "xlmr", "t5", {"extra_ids": 3, "clean_up_tokenization_spaces": True}),
        Folder("MPNet", "bert", None, of_class("MPNetTokenizer")),
        Folder("BERT, cased", "bert", "bert", {"do_lower_case": False}),
        Folder("BERT, accents", "bert", "bert", {"strip_accents": False, "tokenize_chinese_chars": False}),
        Folder("BERT's template", "bert", "bert", {"cls_token": "[PAD]", "sep_token": "<sep>"}),
        Folder("BERT, tidied", "bert", "bert", {"clean_up_tokenization_spaces": True}),
        Folder("BPE is not tidied", "smollm2", "gpt2", {"clean_up_tokenization_spaces": True}),
        Folder("special tokens as text", "qwen2", "qwen2", {"split_special_tokens": True}),
    ]


def token_folders() -> list[Folder]:
    new, more = {"content": "<new>"}, {"content": "<more>", "special": True}
    end = {"content": "<|endoftext|>", "rstrip": True, "special": False}
    names, numbers = "special_tokens_map.json", "added_tokens.json"
    older = {names: {"pad_token": new | {"lstrip": True}, "additional_special_tokens": ["<sep>"]}}
    return [
        Folder("listed tokens", "qwen2", "llama", listed(more, new | {"lstrip": True, "rstrip": True})),
        Folder("listed in the order of ids", "smollm2", "gpt2", listed(new | {"single_word": True}, more, first=999)),
        Folder("listed flags win", "qwen2", "llama", listed(end)),
        Folder("Qwen2 resets the flags", "qwen2", "qwen2", listed(end, new)),
        Folder("a list hides the file's tokens from a class", "smollm2", "gpt2", listed()),
        Folder("a list hides the older files", "smollm2", "gpt2", listed(more), older | {numbers: {"<mask>": 9}}),
        Folder("a listed token with a role", "bert", "bert", listed(new, more) | {"bos_token": "<new>"}),
        Folder("normalized tokens", "bert", "bert", listed(new, {"content": "<MORE>", "normalized": False})),
        Folder("roles", "smollm2", "gpt2", {"pad_token": "<new>", "eos_token": typed("<more>", lstrip=True)}),
        Folder("no roles", "llama3", "gpt2", dict.fromkeys(["bos_token", "eos_token", "unk_token"])),
        Folder("made-up roles", "smollm2", "gpt2", {"z_token": "<new>", "a_token": "<more>", "add_bos_token": True}),
        Folder("roles in an object", "gpt2", "llama", {"extra_special_tokens": {"z": "<new>", "a": "<more>"}}),
        Folder("additional tokens", "qwen2", "llama", {"additional_special_tokens": ["<new>", typed("<more>")]}),
        Folder(
            "extra tokens hide additional ones",
            "smollm2",
            "gpt2",
            {"extra_special_tokens": ["<new>"], "additional_special_tokens": ["<more>"]},
        ),
        Folder("the older names", "smollm2", "gpt2", {"pad_token": "<more>"}, older),
        Folder("roles in both files", "smollm2", "gpt2", {"a_token": "<more>"}, {names: {"z_token": "<new>"}}),
        Folder("the older numbers", "bert", "bert", {"bos_token": "<more>"}, {numbers: {"<more>": 901, "<new>": 900}}),
    ]


def source_folders() -> list[Folder]:
    llama = of_class("LlamaTokenizer", add_bos_token=True)
    renamed = listed({"content": "<new>", "special": True}, first=3)
    return [
        Folder("merges.txt of GPT-2", MERGES, "gpt2"),
        Folder("merges.txt with a start", MERGES, "gpt2", {"add_bos_token": True, "add_prefix_space": True}),
        Folder("merges.txt of Qwen2", MERGES, "qwen2", None, {"added_tokens.json": {"<|im_end|>": 701, "<s>": 700}}),
        Folder("vocab.txt", LINES, "bert"),
        Folder("vocab.txt, cased", LINES, None, of_class("ElectraTokenizer", do_lower_case=False, never_split=["a"])),
        Folder("pieces of Llama", PIECES, "llama", llama),
        Folder("pieces with no start", PIECES, "llama", of_class("LlamaTokenizer", add_eos_token=True, legacy=True)),
        Folder("pieces hidden by a list", PIECES, "llama", llama | {"additional_special_tokens": []}),
        Folder("pieces of Gemma", PIECES, "gemma3_text", {"add_bos_token": True, "bos_token": "<s>"}),
        Folder("pieces of Mistral", PIECES, "mistral", llama),
        Folder("pieces of Mistral, not legacy", PIECES, "mistral", llama | {"legacy": False}),
        Folder("a renamed piece", PIECES, "mistral", renamed),
        Folder("pieces with no class", PIECES, "llama"),
        Folder("pieces with no bytes or prefix", PLAIN_PIECES, "mistral", {"add_eos_token": True}),
        Folder("the same for Llama", PLAIN_PIECES, "llama", llama),
        Folder("Unigram with no class", {"tokenizer.model": UNIGRAM}, "llama"),
        Folder("Unigram, not legacy", {"tokenizer.model": UNIGRAM}, "mistral", renamed | {"legacy": False}),
        Folder("pieces of XLM-RoBERTa", {"sentencepiece.bpe.model": UNIGRAM}, "xlm-roberta"),
        Folder("pieces of T5", {"spiece.model": UNIGRAM}, "t5"),
        Folder("pieces of T5 with a list", {"spiece.model": UNIGRAM}, "t5", {"additional_special_tokens": ["<new>"]}),
    ]


def mistral_folders() -> list[Folder]:
    fix = {"fix_mistral_regex": True}
    recent = {"config.json": {"model_type": "mistral", "transformers_version": "5.0.0"}}
    return [
        Folder("Mistral's pattern, fixed", "llama3", "mistral", fix, filled=True),
        Folder("the fix ahead of one step", "gpt2", "ministral", fix, filled=True),
        Folder("the fix is for old folders", "llama3", None, fix, recent, filled=True),
        Folder("the fix is for large vocabularies", "llama3", "mistral", fix),
    ]


def case_of(folder: Folder) -> Json:
    copied = folder.copied if isinstance(folder.copied, dict) else {"tokenizer.json": f"{folder.copied}/tokenizer.json"}
    model = None if folder.model_type is None else {"model_type": folder.model_type}
    contents = {"config.json": model, "tokenizer_config.json": folder.config} | folder.others
    # As text, since the order of the keys matters.
    written = {name: compact(content) for name, content in contents.items() if content is not None}
    fillers = FILLERS if folder.filled else 0

    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary)
        for name, source in copied.items():
            shutil.copy(DATA / source, path / name)
        for name, text in written.items():
            (path / name).write_text(text, encoding="utf-8")
        if fillers:
            numbers = {f"<{index}>": index for index in range(fillers, 2 * fillers)}
            (path / "added_tokens.json").write_text(compact(numbers), encoding="utf-8")
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)

    ids = tokenizer.encode(TEXT)
    pair = tokenizer(" a", "b", return_token_type_ids=True)
    return {
        "name": folder.name,
        "copied": copied,
        "written": written,
        "fillers": fillers,
        "size": max(tokenizer.get_vocab().values()) + 1,
        "ids": ids,
        "places": places_of(tokenizer.backend_tokenizer, TEXT),
        "decoded": tokenizer.decode(ids, skip_special_tokens=True),
        "pairIds": pair["input_ids"],
        "segments": pair["token_type_ids"],
    }


def main() -> None:
    write_sources()
    write("Folders/text.txt", TEXT)
    folders = class_folders() + token_folders() + source_folders() + mistral_folders()
    write_cases("Folders/expected.json", [case_of(folder) for folder in folders])


if __name__ == "__main__":
    main()
