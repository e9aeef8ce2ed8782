"""Devices, footprints, options, the tokenizer and the stubs."""

import ast
import inspect
import re
import shutil

import keel
import numpy as np
import pytest
from keel import _keel
from support import DATA, MODELS, ROOT, TINY, read_json


def test_the_cpu_is_the_last_device():
    cpu = keel.devices()[-1]
    assert cpu.id == "cpu"
    assert cpu.memory > 0


def test_a_footprint_needs_no_gpu_and_no_weights(tmp_path):
    shutil.copy(TINY / "config.json", tmp_path)
    planned = keel.footprint(tmp_path, "h100", context=128, sequences=2)
    keys_and_values = 2 * 4 * 2 * 32 * 2  # For each token: 4 layers of 2 heads of 32 bf16 numbers.
    longer = keel.footprint(tmp_path, "h100", context=256, sequences=2)
    assert longer.state - planned.state == pytest.approx(2 * 128 * keys_and_values, rel=0.01)
    assert planned.weights == pytest.approx((TINY / "model.safetensors").stat().st_size, rel=0.01)
    assert planned.total == planned.weights + planned.state + planned.activations + planned.scratch + planned.workspace
    assert planned.fits
    assert keel.footprint(tmp_path, "24GiB").capacity == 24 << 30


@pytest.mark.parametrize(
    ("kind", "folder", "options"),
    [
        (keel.LanguageModel, TINY, {"context": 100, "sequences": 3, "cache": "fp8", "weights": "fp8"}),
        (keel.TextEncoder, MODELS / "bert", {"context": 20, "chunk": 64}),
        (keel.ImageClassifier, MODELS / "vit", {"sequences": 2, "image_memory": 1 << 26}),
    ],
)
def test_a_loaded_model_has_the_footprint_that_was_stated(kind, folder, options):
    model = kind(folder, "cpu", **options)
    assert model.device == "cpu"
    assert model.footprint == keel.footprint(folder, "cpu", **options) != keel.footprint(folder, "cpu")


def test_snapshots_are_in_the_footprint(tmp_path):
    shutil.copy(MODELS / "qwen3.5" / "config.json", tmp_path)
    none, usual, nine = (keel.footprint(tmp_path, "h100", snapshots=count).state for count in (0, None, 9))
    assert none < usual == nine


def test_the_longest_context_is_the_last_that_fits():
    budget = keel.footprint(TINY, "h100", context=256).peak
    context = keel.longest_context(TINY, "h100", budget=budget)
    assert keel.footprint(TINY, "h100", context=context).peak <= budget
    assert keel.footprint(TINY, "h100", context=context + 1).peak > budget
    assert keel.longest_context(TINY, "h100") == 512
    assert keel.longest_context(TINY, "h100", budget=1000) is None


def test_a_quantized_copy_scores_as_the_original_does(tmp_path):
    keel.quantize(TINY, tmp_path / "small", weights="int4")
    text = "It is a truth universally acknowledged"
    original = keel.LanguageModel(TINY, "cpu", weights="int4")
    assert list(keel.LanguageModel(tmp_path / "small", "cpu").score(text)) == list(original.score(text))
    with pytest.raises(RuntimeError, match="exists already"):
        keel.quantize(TINY, tmp_path / "small", weights="fp8")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: keel.LanguageModel("nobody/nothing"), FileNotFoundError, "hf download nobody/nothing"),
        (lambda: keel.LanguageModel("/absent/\udcff"), FileNotFoundError, "no such folder"),
        (lambda: keel.LanguageModel(DATA), RuntimeError, "config.json"),
        (lambda: keel.LanguageModel(TINY, "tpu"), ValueError, "tpu"),
        (lambda: keel.LanguageModel(TINY, "cuda:63"), RuntimeError, "(?i)cuda|gpu|driver"),
        (lambda: keel.LanguageModel(TINY, contxt=3), TypeError, "a language model has no option 'contxt'"),
        (lambda: keel.LanguageModel(TINY, context="3"), TypeError, "'context' must be an integer, not str"),
        (lambda: keel.LanguageModel(TINY, context=1 << 70), ValueError, "'context' is out of range"),
        (lambda: keel.LanguageModel(TINY, weights="int3"), ValueError, "int3"),
        (lambda: keel.LanguageModel(TINY, threads=-1), ValueError, "threads"),
        (lambda: keel.LanguageModel(MODELS / "bert"), ValueError, "bert"),
        (lambda: keel.TextEncoder(TINY), ValueError, "llama"),
        (lambda: keel.footprint(MODELS / "bert", cache="fp8"), TypeError, "a text encoder has no option 'cache'"),
        (lambda: keel.footprint(TINY, "h1000"), ValueError, "h100"),
        (lambda: keel.ImageClassifier(MODELS / "vit", "cpu", image_memory=10), keel.OutOfMemoryError, "(?i)memory"),
        (lambda: keel.Tokenizer(TINY).encode(b"text"), TypeError, "expected a str, found bytes"),
        (lambda: keel.Tokenizer(TINY).encode("\ud800"), UnicodeEncodeError, "surrogate"),
    ],
)
def test_errors_have_fitting_types_and_name_their_causes(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_tokenizer_agrees_with_tokenizers():
    folder = DATA / "Tokenizers" / "gpt2"
    tokenizer = keel.Tokenizer(folder / "tokenizer.json")
    header, *cases = read_json(folder / "expected.json")
    assert len(tokenizer) == header["size"]
    plain = [case for case in cases if case.keys() == {"text", "ids", "places"}]
    assert len(plain) > 5
    for case in plain:
        assert tokenizer.encode(case["text"]) == case["ids"]
        assert tokenizer.decode(np.array(case["ids"]), skip_special_tokens=False) == case["text"]
        assert b"".join(map(tokenizer.token_bytes, case["ids"])) == case["text"].encode()


def test_offsets_count_characters():
    folder = DATA / "Tokenizers" / "xlmr"
    tokenizer = keel.Tokenizer(folder / "tokenizer.json")
    cases = [case for case in read_json(folder / "expected.json") if "text" in case]
    assert len(cases) > 5
    for case in cases:
        tokens = tokenizer.encode_with_offsets(case["text"])
        assert [token.id for token in tokens] == case["ids"]
        assert [len(case["text"][: token.start].encode()) for token in tokens] == case["places"][0::3]
        assert [len(case["text"][: token.end].encode()) for token in tokens] == case["places"][1::3]
        assert [token.word for token in tokens] == [None if word < 0 else word for word in case["places"][2::3]]


def test_a_footprint_is_only_for_a_folder_that_would_load(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    shutil.copy(MODELS / "bert" / "model.safetensors", folder)
    with pytest.raises(RuntimeError, match="embed_tokens"):
        keel.footprint(folder, "h100")
    with pytest.raises(RuntimeError, match="embed_tokens"):
        keel.footprint(TINY, "h100", draft=folder)


def test_special_tokens_can_stay_text():
    tokenizer = keel.Tokenizer(TINY)
    end = "<|endoftext|>"
    assert tokenizer.encode(end) == [tokenizer.token_to_id(end)] == [0]
    assert tokenizer.decode(tokenizer.encode(end, match_special_tokens=False)) == end
    assert tokenizer.decode([0]) == ""
    assert tokenizer.token_to_id("no such token") is None


def stub_outline(body):
    """Each name's parameters, or for a class its outline. Data has None."""
    outline = {}
    for node in body:
        if isinstance(node, ast.ClassDef):
            outline[node.name] = stub_outline(node.body)
        elif isinstance(node, ast.FunctionDef):
            outline[node.name] = None if node.decorator_list else [argument.arg for argument in node.args.args]
        elif isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            outline[node.target.id] = None
    return outline


def extension_outline(owner):
    outline = {}
    for name, member in vars(owner).items():
        if hasattr(member, "__nb_signature__"):
            ((signature, *_),) = member.__nb_signature__
            outline[name] = re.findall(r"(?:\(|, )(self\b|\w+(?=:))", signature)
        elif not name.startswith("_"):
            outline[name] = extension_outline(member) if inspect.isclass(member) else None
    return outline


def test_the_stub_has_the_extensions_names_and_parameters():
    stub = ast.parse((ROOT / "Src/Python/keel/_keel.pyi").read_text())
    assert stub_outline(stub.body) == extension_outline(_keel)
