"""Writes the encoders of Tests/Data/Models, and what transformers and sentence-transformers compute with them.

Needs torch, transformers 5 and sentence-transformers.
"""

import json
import shutil
import string
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertTokenizer,
    PreTrainedModel,
)
from transformers.utils import logging

DATA = Path(__file__).resolve().parents[2] / "Tests/Data/Models"

CHARACTERS = string.ascii_lowercase + string.digits
WORDS = ["the", "keel", "boat", "of", "and", "##ing", "A", "##B"]
VOCABULARY = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *CHARACTERS,
    *(f"##{c}" for c in CHARACTERS),
    *".,?:",
    *WORDS,
]

TEXTS = [
    "The keel is the first timber that a shipwright lays.",
    "",
    "How long does oak take to dry?",
    "AB",
    "the [SEP] AB",
    "In the yard at Ålesund they chose the oak in winter, let it dry for 3 years, and would not begin until the owner "
    "had paid €1,250.",
    "A sailing boat with a deep keel points higher into the wind, and drifts less.",
    "長崎 ⛵",
]
QUERY = TEXTS[2]


def modules(*names: str) -> list[dict[str, Any]]:
    return [
        {"idx": i, "name": str(i), "path": f"{i}_{name}" if i else "", "type": f"sentence_transformers.models.{name}"}
        for i, name in enumerate(names)
    ]


def pooling(**settings: Any) -> dict[str, Any]:
    return {"1_Pooling/config.json": {"word_embedding_dimension": 64, **settings}}


SENTENCE_FILES = {"modules.json": modules("Transformer", "Pooling", "Normalize")} | pooling(
    pooling_mode_mean_tokens=True
)

# Files that replace the folder's own; None removes one.
VARIANTS: dict[str, dict[str, Any]] = {
    "as it is": {},
    "no modules": {"modules.json": None},
    "first": pooling(pooling_mode_cls_token=True, pooling_mode_mean_tokens=False),
    "three flags": pooling(
        pooling_mode_lasttoken=True, pooling_mode_max_tokens=True, pooling_mode_weightedmean_tokens=True
    ),
    "two names": pooling(pooling_mode=["mean_sqrt_len_tokens", "cls"])
    | {"modules.json": modules("Transformer", "Pooling")},
    "short": {"sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": False}},
    "lowercase": {"sentence_bert_config.json": {"max_seq_length": 160, "do_lower_case": True}},
    "tokenizer's length": {"sentence_bert_config.json": {"tokenizer_args": {"model_max_length": 11}}},
    "call's length": {"sentence_bert_config.json": {"processing_kwargs": {"text": {"max_length": 14}}}},
    "plain text": {
        "tokenizer_config.json": {
            "tokenizer_class": "BertTokenizer",
            "do_lower_case": False,
            "split_special_tokens": True,
        }
    },
    "prompt": {"config_sentence_transformers.json": {"prompts": {"query": "q: "}, "default_prompt_name": "query"}},
}


def rounded(values: torch.Tensor) -> list[list[float]]:
    return [[round(value, 6) for value in row] for row in values.tolist()]


def write_files(folder: Path, files: dict[str, Any]) -> None:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink()
        else:
            path.write_text(json.dumps(content, ensure_ascii=False) + "\n", encoding="utf-8")


def save_random(name: str, model_class: Any, family: str, **settings: Any) -> Path:
    """The weights are large enough for every tensor to shape the output, and exact in bf16."""
    torch.manual_seed(0)
    model: PreTrainedModel = model_class.from_config(AutoConfig.for_model(family, **settings))
    for tensor, weight in model.named_parameters():
        if tensor.endswith("bias"):
            weight.normal_(0, 0.15)
        elif weight.ndim == 1:
            weight.uniform_(0.5, 1.5)
        elif "embeddings" in tensor and "projection" not in tensor:
            weight.normal_(0, 0.5)
        else:
            weight.normal_(0, 1.2 / weight[0].numel() ** 0.5)
    folder = DATA / name
    shutil.rmtree(folder, ignore_errors=True)
    model.to(torch.bfloat16).save_pretrained(folder)
    if family == "bert":
        BertTokenizer({token: i for i, token in enumerate(VOCABULARY)}, do_lower_case=False).save_pretrained(folder)
    return folder


def with_errors(compute: Callable[[torch.dtype], torch.Tensor]) -> dict[str, Any]:
    """The results in fp32, and the library's own root-mean-square error in 16 bits."""
    exact = compute(torch.float32)

    def error(dtype: torch.dtype) -> float:
        return round(float((compute(dtype).float() - exact).square().mean().sqrt()), 7)

    return {"values": rounded(exact), "bf16Error": error(torch.bfloat16), "fp16Error": error(torch.float16)}


def embed(source: str | Path, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return SentenceTransformer(str(source), model_kwargs={"dtype": dtype}).encode(TEXTS, convert_to_tensor=True)


def bert_shape(width: int, inner: int, layers: int, heads: int) -> dict[str, int]:
    return {
        "vocab_size": len(VOCABULARY) + 3,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": 160,
    }


def make_embedder() -> None:
    folder = save_random("bert", AutoModel, "bert", **bert_shape(width=64, inner=88, layers=3, heads=2))
    write_files(folder, SENTENCE_FILES)
    variants = {}
    for name, files in VARIANTS.items():
        with tempfile.TemporaryDirectory() as temporary:
            copy = Path(shutil.copytree(folder, Path(temporary) / "model"))
            write_files(copy, files)
            variants[name] = {"files": files, "values": rounded(embed(copy))}
    if len({str(variant["values"]) for variant in variants.values()}) < len(variants):
        raise SystemExit("a variant changes nothing")
    expected = {"texts": TEXTS, "variants": variants} | with_errors(lambda dtype: embed(folder, dtype))
    write_files(folder, {"expected.json": expected})


def make_text_classifier() -> None:
    labels = {i: f"class {i}" for i in range(11)}
    shape = bert_shape(width=36, inner=50, layers=2, heads=3)
    settings = {"hidden_act": "relu", "layer_norm_eps": 0.02, "type_vocab_size": 4, "id2label": labels}
    folder = save_random("bert-classifier", AutoModelForSequenceClassification, "bert", **shape, **settings)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def logits(dtype: torch.dtype, *texts: list[str], segments: bool = True) -> Any:
        model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype)
        return model(**tokenizer(*texts, padding=True, return_token_type_ids=segments, return_tensors="pt")).logits

    single = logits(torch.float32, TEXTS)
    expected = {
        "texts": TEXTS,
        "query": QUERY,
        "passages": TEXTS,
        "logits": rounded(single),
        "withoutSegments": rounded(logits(torch.float32, [QUERY] * len(TEXTS), TEXTS, segments=False)),
        "probabilities": rounded(single.softmax(1)),
    }
    write_files(
        folder,
        {"expected.json": expected | with_errors(lambda dtype: logits(dtype, [QUERY] * len(TEXTS), TEXTS))},
    )


def make_vit(name: str, channels: int, size: tuple[int, int], **settings: Any) -> None:
    folder = save_random(
        name, AutoModelForImageClassification, "vit", num_channels=channels, image_size=size, **settings
    )
    # The tests make the same pixels, which are exact in every type.
    index = torch.arange(9 * channels * size[0] * size[1])
    pixels = ((index * index % 251 - 125) / 64).reshape(9, channels, *size)

    def logits(dtype: torch.dtype) -> Any:
        return AutoModelForImageClassification.from_pretrained(folder, dtype=dtype)(pixels.to(dtype)).logits

    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": size[0], "width": size[1]}}
    write_files(folder, {"expected.json": with_errors(logits), "preprocessor_config.json": processor})


def make_learnt() -> None:
    embedder, reranker = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
    scores = CrossEncoder(reranker).predict([(QUERY, passage) for passage in TEXTS])
    write_files(
        DATA / "Learnt",
        {
            "minilm.json": {"model": embedder, "texts": TEXTS, "values": rounded(embed(embedder))},
            "ms-marco.json": {
                "model": reranker,
                "query": QUERY,
                "passages": TEXTS,
                "values": rounded(torch.tensor(scores)[:, None]),
            },
        },
    )


def main() -> None:
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    shape = {"hidden_size": 96, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 3}
    make_vit("vit", 3, (24, 32), patch_size=8, id2label={i: f"class {i}" for i in range(12)}, **shape)
    shape = {"hidden_size": 40, "intermediate_size": 30, "num_hidden_layers": 3, "num_attention_heads": 4}
    options = {"qkv_bias": False, "hidden_act": "gelu_new", "layer_norm_eps": 0.02}
    make_vit("vit-options", 1, (46, 50), patch_size=(5, 6), num_labels=7, **shape, **options)
    make_embedder()
    make_text_classifier()
    make_learnt()


if __name__ == "__main__":
    main()
