"""Writes Tests/Data/Models/Text: a tiny model of each text family, and what the reference libraries compute with it.

Needs torch, transformers 5, tokenizers and sentence-transformers.
"""

import json
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from make_encoders import DATA, QUERY, TEXTS, modules, rounded, save_random, with_errors, write_files
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from tokenizers import pre_tokenizers, processors
from transformers import AutoModel, AutoTokenizer

# One is longer than MPNet's furthest distance. The last has padding, which RoBERTa and decoders treat apart.
LONG_TEXTS = [*TEXTS, f"{TEXTS[5]} {TEXTS[6]}", "a <pad> in the boat<pad>"]
SHORT_TEXTS = [TEXTS[0], "", "Zoë, of Ålesund (長崎), paid €12.", " the  boat⛵s\tkeel ", "AB"]
CONTEXT = 300
LETTERS = "abcdefghijklmnopqrstuvwxyzABT.,?:"
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "MISC", "E-ORG"]


def numbered(tokens: list[str]) -> dict[str, int]:
    return {token: i for i, token in enumerate(tokens)}


def word_pieces(kind: Any, special: list[str]) -> Any:
    return kind(
        numbered([*special, *LETTERS, *(f"##{c}" for c in LETTERS), "the", "boat", "##el"]), do_lower_case=False
    )


def byte_pairs(kind: Any) -> Any:
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("Ġ", "a"), ("i", "n"), ("e", "l"), ("o", "a")]
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    return kind(numbered([*tokens, *map("".join, merges)]), merges, **special)


def framed_byte_pairs(template: str) -> Any:
    """Of the generic class, which takes its rules from tokenizer.json."""
    backend = byte_pairs(transformers.GPT2Tokenizer).backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(
        template, f"{template} $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    return transformers.TokenizersBackend(tokenizer_object=backend, eos_token="</s>", pad_token="<pad>")


def unigrams() -> Any:
    pieces = ["▁", *LETTERS, "▁the", "▁a", "▁k", "el", "oa", "▁t"]
    special = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    return transformers.XLMRobertaTokenizer([*special, *((piece, -3.0) for piece in pieces), ("<mask>", 0.0)])


def save(name: str, model_class: Any, family: str, tokenizer: Any, **settings: Any) -> Path:
    folder = save_random(f"Text/{name}", model_class, family, vocab_size=len(tokenizer) + 3, **settings)
    tokenizer.save_pretrained(folder)
    backend = folder / "tokenizer.json"
    write_files(folder, {backend.name: json.loads(backend.read_text(encoding="utf-8"))})  # On one line.
    return folder


def outputs_of(folder: Path, model_class: Any, dtype: torch.dtype, texts: list[Any]) -> list[Any]:
    """Each text runs alone, with no padding."""
    model, tokenizer = model_class.from_pretrained(folder, dtype=dtype), AutoTokenizer.from_pretrained(folder)
    return [model(**tokenizer([text], return_tensors="pt")) for text in texts]


def token_vectors(folder: Path) -> dict[str, Any]:
    text = "Zoë's ⛵ keel"
    tokens = AutoTokenizer.from_pretrained(folder)(text, return_offsets_mapping=True)
    vectors = with_errors(lambda dtype: outputs_of(folder, AutoModel, dtype, [text])[0].last_hidden_state[0])
    return {"text": text, "ids": tokens.input_ids, "offsets": tokens.offset_mapping} | vectors


def variants_of(folder: Path, changes: list[dict[str, Any]], compute: Callable[[Path], torch.Tensor]) -> list[Any]:
    """The results after each change, which is a merge patch or a new list for some of the folder's files."""
    variants, seen = [], [compute(folder)]
    for files in changes:
        with tempfile.TemporaryDirectory() as temporary:
            copy = Path(shutil.copytree(folder, Path(temporary) / "model"))
            for name, patch in files.items():
                content = patch
                if isinstance(patch, dict):
                    merged = json.loads((copy / name).read_text()) | patch
                    content = {key: value for key, value in merged.items() if value is not None}
                write_files(copy, {name: content})
            values = compute(copy)
        if any(other.shape == values.shape and torch.allclose(other, values, atol=2e-4) for other in seen):
            raise SystemExit(f"{folder.name}: {files} changes nothing")
        seen.append(values)
        variants.append({"files": files, "values": rounded(values)})
    return variants


def make_classifier(name: str, family: str, tokenizer: Any, patches: list[dict[str, Any]], **settings: Any) -> None:
    kind = transformers.AutoModelForSequenceClassification
    folder = save(name, kind, family, tokenizer, num_labels=13, **settings)

    def logits(source: Path, dtype: torch.dtype = torch.float32, texts: list[Any] = LONG_TEXTS) -> torch.Tensor:
        return torch.cat([output.logits for output in outputs_of(source, kind, dtype, texts)])

    expected = {
        "texts": LONG_TEXTS,
        "pair": {"texts": [QUERY, TEXTS[0]], "values": rounded(logits(folder, texts=[(QUERY, TEXTS[0])]))},
        "tokens": token_vectors(folder),
        "variants": variants_of(folder, [{"config.json": patch} for patch in patches], logits),
    }
    write_files(folder, {"expected.json": expected | with_errors(lambda dtype: logits(folder, dtype))})


def make_tagger(name: str, family: str, tokenizer: Any, **settings: Any) -> None:
    kind = transformers.AutoModelForTokenClassification
    folder = save(f"{name}-tokens", kind, family, tokenizer, id2label=dict(enumerate(TAGS)), **settings)
    # Otherwise a random model gives nearly every token the same label.
    model = kind.from_pretrained(folder)
    model.classifier.bias -= outputs_of(folder, kind, torch.float32, SHORT_TEXTS[:1])[0].logits[0].mean(0)
    model.save_pretrained(folder)
    find = transformers.pipeline("token-classification", str(folder), dtype=torch.float32)

    def listed(found: dict[str, Any]) -> list[Any]:
        label = found.get("entity_group") or found["entity"]
        return [label, round(float(found["score"]), 6), found["start"], found["end"]]

    entities = {
        how: [[listed(found) for found in find(text, aggregation_strategy=how)] for text in SHORT_TEXTS]
        for how in ("simple", "first", "average", "max", "none")
    }
    if len(set(map(str, entities.values()))) < len(entities):
        raise SystemExit(f"{name}: an aggregation changes nothing")
    logits = with_errors(lambda dtype: outputs_of(folder, kind, dtype, SHORT_TEXTS[:1])[0].logits[0])
    write_files(folder, {"expected.json": {"texts": SHORT_TEXTS, "entities": entities} | logits})


def add_dense(folder: Path, inputs: int, outputs: int, activation: str, **settings: Any) -> None:
    shapes = {"linear.weight": (outputs, inputs), "linear.bias": (outputs,), "residual.weight": (outputs, inputs)}
    if not settings.get("bias", True):
        del shapes["linear.bias"]
    if not settings.get("use_residual") or inputs == outputs:
        del shapes["residual.weight"]
    config = {"in_features": inputs, "out_features": outputs, "activation_function": f"torch.nn.modules.{activation}"}
    write_files(folder, {"config.json": config | settings})
    weights = {name: (torch.randn(shape) / inputs**0.5).bfloat16() for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")


def finish_embedder(folder: Path, steps: list[str], pooling: str, changes: list[dict[str, Any]]) -> None:
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    files = {
        "modules.json": modules("Transformer", "Pooling", *steps),
        "1_Pooling/config.json": {"word_embedding_dimension": width, "pooling_mode": pooling},
        "config_sentence_transformers.json": {"prompts": {"query": "Find this: ", "document": ""}},
        "sentence_bert_config.json": {"max_seq_length": CONTEXT},
    }
    write_files(folder, files)

    def embed(source: Path, dtype: torch.dtype = torch.float32, **options: Any) -> torch.Tensor:
        model = SentenceTransformer(str(source), model_kwargs={"dtype": dtype})
        return model.encode(LONG_TEXTS[:1] + LONG_TEXTS[4:9], batch_size=1, convert_to_tensor=True, **options)

    calls: list[dict[str, Any]] = [
        {"prompt_name": "query"},
        {"prompt": "Zoë: "},
        {"truncate_dim": 5},
        {"truncate_dim": 5, "normalize_embeddings": True},
    ]
    expected = {
        "texts": LONG_TEXTS[:1] + LONG_TEXTS[4:9],
        "tokens": token_vectors(folder),
        "calls": [options | {"values": rounded(embed(folder, **options))} for options in calls],
        "variants": variants_of(folder, changes, embed),
    }
    write_files(folder, {"expected.json": expected | with_errors(lambda dtype: embed(folder, dtype))})


def shape(width: int, inner: int, layers: int, heads: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": CONTEXT,
    }


def make_bert_styles() -> None:
    options = {"hidden_act": "gelu_new", "layer_norm_eps": 0.02}
    patches: list[dict[str, Any]] = [{"hidden_act": "relu"}, {"layer_norm_eps": None}]
    bert_special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    mpnet = word_pieces(transformers.MPNetTokenizer, ["<s>", "<pad>", "</s>", "[UNK]", "<mask>"])
    families = [
        ("roberta", byte_pairs(transformers.RobertaTokenizer), shape(24, 34, 2, 3) | options | {"type_vocab_size": 1}),
        ("xlm-roberta", unigrams(), shape(20, 26, 3, 2) | options | {"type_vocab_size": 1}),
        ("mpnet", mpnet, shape(30, 22, 2, 5) | options),
    ]
    for family, tokenizer, settings in families:
        own = [] if family == "mpnet" else [{"pad_token_id": 3}, {"num_attention_heads": 1}]
        make_classifier(family, family, tokenizer, patches + own, **settings)
        make_tagger(family, family, tokenizer, **settings)

    tokenizer = word_pieces(transformers.DistilBertTokenizer, bert_special)
    sizes = {"dim": 28, "hidden_dim": 18, "n_layers": 3, "n_heads": 4, "max_position_embeddings": CONTEXT}
    make_classifier("distilbert", "distilbert", tokenizer, [{"activation": "relu"}, {"n_heads": 2}], **sizes)
    make_tagger("distilbert", "distilbert", tokenizer, sinusoidal_pos_embds=True, **sizes)


def make_modern_berts() -> None:
    tokenizer = framed_byte_pairs("<s> $A </s>")
    ids = {"pad_token_id": 1, "bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
    settings = shape(24, 14, 4, 3) | ids | {"local_attention": 11}
    make_tagger("modernbert", "modernbert", tokenizer, **settings)
    patches: list[dict[str, Any]] = [
        {"local_attention": 12},
        {"local_attention": None},
        {"classifier_pooling": "cls"},
        {"classifier_activation": "silu"},
        {"hidden_activation": "relu"},
        {"norm_eps": None},
        {"layer_types": None, "global_attn_every_n_layers": 2},
        {"rope_parameters": None, "global_rope_theta": 50.0},
        {"rope_parameters": None, "local_rope_theta": 5.0},
        {"rope_parameters": None, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
    ]
    biases = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
    options = {"classifier_pooling": "mean", "norm_eps": 0.02}
    make_classifier("modernbert", "modernbert", tokenizer, patches, **settings, **biases, **options)


def make_decoders() -> None:
    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    heads = {"num_key_value_heads": 2, "head_dim": 10, "layer_types": ["sliding_attention", "full_attention"] * 2}
    grouped = shape(24, 18, 4, 6) | ids | heads | {"sliding_window": 9}
    qwen = grouped | {"use_sliding_window": True, "tie_word_embeddings": True}
    plain = framed_byte_pairs("<s> $A")
    make_classifier("qwen3", "qwen3", plain, [{"pad_token_id": None}, {"sliding_window": 10}], **qwen)
    sizes = {"n_embd": 18, "n_layer": 2, "n_head": 3, "n_positions": CONTEXT}
    make_classifier("gpt2", "gpt2", framed_byte_pairs("<s> $A"), [{"scale_attn_weights": False}], **sizes, **ids)

    pooling, sentences = "1_Pooling/config.json", "config_sentence_transformers.json"
    prompted = {sentences: {"default_prompt_name": "query"}}
    every_pooling = {"pooling_mode": ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]}
    folder = save("qwen3-embedder", transformers.AutoModelForCausalLM, "qwen3", framed_byte_pairs("$A </s>"), **qwen)
    changes: list[dict[str, Any]] = [
        {sentences: {"truncate_dim": 7}},
        prompted | {pooling: every_pooling | {"include_prompt": False}},
    ]
    finish_embedder(folder, ["Normalize"], "lasttoken", changes)

    gemma = grouped | {"use_bidirectional_attention": True, "query_pre_attn_scalar": 20}
    folder = save("gemma3-embedder", AutoModel, "gemma3_text", framed_byte_pairs("<s> $A </s>"), **gemma)
    add_dense(folder / "2_Dense", 24, 37, "linear.Identity", bias=False)
    add_dense(folder / "3_Dense", 37, 15, "activation.Tanh", use_residual=True)
    add_dense(folder / "4_Dense", 15, 15, "activation.GELU", use_residual=True)
    steps = modules("Transformer", "Pooling", "Dense", "Dense", "Dense", "Normalize")
    changes = [
        {"config.json": {"use_bidirectional_attention": False}},
        {"config.json": {"sliding_window": 10}},
        prompted | {pooling: {"include_prompt": False}},
        {"modules.json": steps[:3]},
        {"modules.json": [*steps[:3], steps[5], steps[3]]},
        {"3_Dense/config.json": {"activation_function": "torch.nn.modules.activation.ReLU"}},
    ]
    finish_embedder(folder, ["Dense", "Dense", "Dense", "Normalize"], "mean", changes)


def main() -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "Tokenizer does not support real words")
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    shutil.rmtree(DATA / "Text", ignore_errors=True)
    make_bert_styles()
    make_modern_berts()
    make_decoders()


if __name__ == "__main__":
    main()
