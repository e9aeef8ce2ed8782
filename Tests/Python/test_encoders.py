import shutil
from concurrent.futures import ThreadPoolExecutor

import keel
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import DATA, DEVICES, MODELS, assert_interrupted, learnt, read_json, require_cached

BERT = read_json(MODELS / "bert" / "expected.json")
CLASSIFIER = read_json(MODELS / "bert-classifier" / "expected.json")
PICTURES = read_json(DATA / "Vision" / "logits.json")
FILES = [DATA / picture["image"] for picture in PICTURES]
LOGITS = [picture["logits"] for picture in PICTURES]


@pytest.fixture(scope="module", params=DEVICES)
def bert(request):
    return keel.TextEncoder(MODELS / "bert", request.param, weights="fp32")


@pytest.fixture(scope="module", params=DEVICES)
def vit(request, tmp_path_factory):
    folder = shutil.copytree(MODELS / "vit", tmp_path_factory.mktemp("vit"), dirs_exist_ok=True)
    shutil.copy(DATA / "Vision" / "preprocessor_config.json", folder)
    return keel.ImageClassifier(folder, request.param, weights="fp32")


def test_embeddings_agree_with_sentence_transformers(bert):
    vectors = bert.embed(text for text in BERT["texts"] * 50)
    assert vectors.dtype == np.float32
    assert_allclose(vectors, BERT["values"] * 50, atol=2e-5)
    assert_allclose(bert.embed(BERT["texts"][1]), BERT["values"][1], atol=2e-5)
    assert len(bert.embed([])) == 0


def test_a_long_text_is_cut_only_when_asked():
    encoder = keel.TextEncoder(MODELS / "bert", "cpu", weights="fp32", context=20)
    assert_allclose(encoder.embed(BERT["texts"], truncate=True), BERT["variants"]["short"]["values"], atol=2e-5)
    with pytest.raises(keel.TextTooLongError, match="index 2000 has") as caught:
        encoder.embed(["short"] * 2000 + ["long " * 30])
    assert caught.value.index == 2000
    with pytest.raises(TypeError, match="expected a str, found NoneType"):
        encoder.embed(["text", None])


def test_texts_and_pairs_are_classified():
    encoder = keel.TextEncoder(MODELS / "bert-classifier", "cpu", weights="fp32")
    assert encoder.labels[10] == "class 10"
    assert_allclose(encoder.classify(CLASSIFIER["texts"]), CLASSIFIER["probabilities"], atol=2e-5)
    assert_allclose(encoder.classify(CLASSIFIER["texts"][0], logits=True), CLASSIFIER["logits"][0], atol=2e-5)
    pairs = [(CLASSIFIER["query"], passage) for passage in CLASSIFIER["passages"]]
    assert_allclose(encoder.classify(pairs, logits=True), CLASSIFIER["values"], atol=2e-5)
    with pytest.raises(ValueError, match="a reranker has one label, and this model has 11"):
        encoder.rerank("query", ["passage"])


def test_a_published_reranker_gives_the_scores_of_sentence_transformers():
    expected = learnt("ms-marco")
    require_cached(expected["model"])
    scores = keel.TextEncoder(expected["model"], weights="fp32").rerank(expected["query"], expected["passages"])
    assert_allclose(scores, np.ravel(expected["values"]), atol=1e-3)


def test_threads_take_turns_on_one_encoder(bert):
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda text: bert.embed([text] * 40), BERT["texts"]))
    assert_allclose(results, [[row] * 40 for row in BERT["values"]], atol=2e-5)


def test_ctrl_c_stops_embedding():
    # Small passes are short even in an unoptimised build.
    encoder = keel.TextEncoder(MODELS / "bert", "cpu", weights="fp32", context=20, chunk=20)
    assert_interrupted(lambda: encoder.embed(["a short text"] * 1_000_000), after=0.3)
    assert_allclose(encoder.embed(BERT["texts"], truncate=True), BERT["variants"]["short"]["values"], atol=2e-5)


def test_images_agree_with_transformers_as_files_and_as_bytes(vit):
    tolerance = 1e-4 if vit.device == "cpu" else 0.05  # A GPU's JPEG decoder may round otherwise.
    assert_allclose(vit.classify(FILES, logits=True), LOGITS, atol=tolerance)
    assert_allclose(vit.classify([file.read_bytes() for file in FILES], logits=True), LOGITS, atol=tolerance)
    assert_allclose(vit.classify([str(FILES[0]), FILES[1].read_bytes()], logits=True), LOGITS[:2], atol=tolerance)
    assert_allclose(vit.classify(FILES[0]), np.exp(LOGITS[0]) / np.exp(LOGITS[0]).sum(), atol=tolerance)
    assert vit.classify([]).shape == (0, len(vit.labels))


@pytest.mark.parametrize("device", DEVICES)
def test_image_embeddings_agree_with_transformers(device):
    expected = read_json(MODELS / "dinov2" / "expected.json")
    files, vectors = [DATA / name for name in expected["images"]], expected["embeddings"]["values"]
    model = keel.ImageClassifier(MODELS / "dinov2", device, weights="fp32")
    assert_allclose(model.embed(files), vectors, atol=1e-4)
    assert_allclose(model.embed(files[1].read_bytes()), vectors[1], atol=1e-4)
    assert model.embed([]).shape == (0, len(vectors[0]))
    with pytest.raises(keel.BatchError, match="image 1"):
        model.embed([files[0], b"not a picture"])
    with pytest.raises(ValueError, match="has no classifier"):
        model.classify(files)


def test_a_bad_image_is_named(vit):
    with pytest.raises(keel.BatchError, match=r"absent\.png: no such file") as caught:
        vit.classify([FILES[0], "absent.png"])
    assert caught.value.index == 1
    with pytest.raises(keel.BatchError, match="image 0"):
        vit.classify(b"not a picture")
    with pytest.raises(TypeError, match="found ndarray"):
        vit.classify([np.zeros((8, 8, 3))])


def test_ctrl_c_stops_classifying_images(vit):
    encoded = FILES[0].read_bytes()
    assert_interrupted(lambda: vit.classify([encoded] * 200_000), after=0.5)
    assert vit.classify(FILES[0]).argmax() == np.argmax(LOGITS[0])


def test_prompts_dimensions_and_token_vectors():
    folder = MODELS / "Text" / "qwen3-embedder"
    expected = read_json(folder / "expected.json")
    encoder = keel.TextEncoder(folder, "cpu", weights="fp32")
    assert encoder.prompts == {"query": "Find this: ", "document": ""}
    assert encoder.footprint.total == keel.footprint(folder, "cpu", weights="fp32").total
    calls = [{"prompt_name": "query"}, {"prompt": "Zoë: "}, {"dimensions": 5}, {"dimensions": 5, "normalize": True}]
    for options, call in zip(calls, expected["calls"], strict=True):
        assert_allclose(encoder.embed(expected["texts"], **options), call["values"], atol=2e-5)
    with pytest.raises(ValueError, match="no prompt named 'title'"):
        encoder.embed("a", prompt_name="title")

    wanted = expected["tokens"]
    for tokens in (encoder.embed_tokens(wanted["text"]), encoder.embed_tokens(["a", wanted["text"]] * 300)[-1]):
        assert (tokens.ids, tokens.offsets) == (wanted["ids"], [tuple(offset) for offset in wanted["offsets"]])
        assert_allclose(tokens.vectors, wanted["values"], atol=2e-5)


def test_entities_agree_with_transformers():
    folder = MODELS / "Text" / "roberta-tokens"
    expected = read_json(folder / "expected.json")
    encoder, texts = keel.TextEncoder(folder, "cpu", weights="fp32"), expected["texts"]
    for aggregation, wanted in expected["entities"].items():
        assert encoder.find_entities(texts, aggregation=aggregation) == [
            [
                keel.Entity(label, pytest.approx(score, abs=1e-5), text[start:end], start, end)
                for label, score, start, end in entities
            ]
            for text, entities in zip(texts, wanted, strict=True)
        ]
    assert encoder.find_entities(texts[0]) == encoder.find_entities(texts[:1])[0]
    with pytest.raises(ValueError, match="finds entities"):
        encoder.classify(texts)
