"""Prompts, dimensions, token vectors, labels and entities, against transformers and sentence-transformers."""

import json

import pytest
from serving import DATA, Server, read_json

MODELS = {name: DATA / "Text" / name for name in ("qwen3-embedder", "modernbert", "distilbert-tokens")}
EMBEDDED, CLASSIFIED, TAGGED = (read_json(folder / "expected.json") for folder in MODELS.values())


@pytest.fixture(scope="module")
def server():
    with Server(*MODELS.values(), "--weights", "fp32") as started:
        yield started


def data_of(server, path, **request):
    response = server.request("POST", f"/v1/{path}", request)
    body = json.load(response)
    assert response.status == 200, body
    assert [entry["index"] for entry in body["data"]] == list(range(len(body["data"])))
    return body["data"]


@pytest.mark.parametrize(
    ("call", "options"), [(0, {"prompt_name": "query"}), (1, {"prompt": "Zoë: "}), (3, {"dimensions": 5})]
)
def test_prompts_and_dimensions(server, call, options):
    data = data_of(server, "embeddings", input=EMBEDDED["texts"], **options)
    for entry, expected in zip(data, EMBEDDED["calls"][call]["values"], strict=True):
        assert entry["embedding"] == pytest.approx(expected, abs=1e-4)


def test_token_vectors(server):
    wanted = EMBEDDED["tokens"]
    assert data_of(server, "embeddings", input=wanted["text"], tokens=True)[0]["tokens"] == [
        {"id": token, "start": start, "end": end, "embedding": pytest.approx(vector, abs=1e-4)}
        for token, (start, end), vector in zip(wanted["ids"], wanted["offsets"], wanted["values"], strict=True)
    ]


def test_labels(server):
    data = data_of(server, "classify", model="modernbert", input=CLASSIFIED["texts"], top_n=3)
    for entry, logits in zip(data, CLASSIFIED["values"], strict=True):
        assert [label["logit"] for label in entry["labels"]] == pytest.approx(sorted(logits)[:-4:-1], abs=1e-4)
        assert entry["labels"][0]["label"] == f"LABEL_{logits.index(max(logits))}"


@pytest.mark.parametrize(("aggregation", "options"), [("simple", {}), ("first", {"aggregation": "first"})])
def test_entities(server, aggregation, options):
    data = data_of(server, "classify", model="distilbert-tokens", input=TAGGED["texts"], **options)
    for entry, text, entities in zip(data, TAGGED["texts"], TAGGED["entities"][aggregation], strict=True):
        assert entry["entities"] == [
            {
                "label": label,
                "score": pytest.approx(score, abs=1e-4),
                "text": text[start:end],
                "start": start,
                "end": end,
            }
            for label, score, start, end in entities
        ]


@pytest.mark.parametrize(
    ("path", "request_", "words"),
    [
        ("embeddings", {"dimensions": 25}, "1 to 24 dimensions"),
        ("embeddings", {"prompt_name": "title"}, "no prompt named"),
        ("embeddings", {"prompt_name": "query", "input": [5]}, "token ids"),
        ("embeddings", {"prompt": "a" * 100_000, "input": ["a"] * 2000}, "repeated for each input"),
        ("embeddings", {"tokens": True, "input": ["b" * 200] * 2000}, "at most 40.0 MiB, which is 262144 of"),
        ("classify", {}, "'model' is missing"),
        ("classify", {"model": "qwen3-embedder"}, "cannot classify"),
        ("classify", {"model": "modernbert", "aggregation": "max"}, "finds entities"),
        ("classify", {"model": "modernbert", "input": [5]}, "must be texts"),
        ("classify", {"model": "distilbert-tokens", "aggregation": "most"}, "unknown aggregation"),
    ],
)
def test_a_request_that_does_not_suit_is_refused(server, error_of, path, request_, words):
    assert words in error_of(server.request("POST", f"/v1/{path}", {"input": "a"} | request_), 400)["message"]
