"""Embeddings and reranking, against what transformers and sentence-transformers gave."""

import base64
import math
import struct

import openai
import pytest
from serving import DATA, EMBEDDER, Server, read_json

EMBEDDED = read_json(EMBEDDER / "expected.json")
RANKED = read_json(DATA / "bert-classifier/expected.json")


@pytest.fixture(scope="module")
def client(reranker, client_of):
    with Server(EMBEDDER, reranker, "--weights", "fp32", "--chunk", 160) as server:
        yield client_of(server)


def embed(client, texts, **request):
    return client.embeddings.create(model="bert", input=texts, **request)


def rerank(client, **request):
    return client.post("/rerank", body={"query": RANKED["query"]} | request, cast_to=object)


def test_a_list_of_texts_that_takes_many_turns(client):
    answer = embed(client, EMBEDDED["texts"] * 9, encoding_format="float")
    assert [entry.index for entry in answer.data] == list(range(len(EMBEDDED["texts"]) * 9))
    for entry, expected in zip(answer.data, EMBEDDED["values"] * 9, strict=True):
        assert entry.embedding == pytest.approx(expected, abs=1e-4)


def test_one_text_in_base64(client):
    # The client's own type has only numbers.
    lenient = client.copy(_extra_kwargs={"_strict_response_validation": False})
    text, expected = EMBEDDED["texts"][0], pytest.approx(EMBEDDED["values"][0], abs=1e-4)
    encoded = embed(lenient, text, encoding_format="base64").data[0].embedding
    assert struct.unpack("<64f", base64.b64decode(encoded, validate=True)) == expected
    assert embed(lenient, text, dimensions=64).data[0].embedding == expected


def test_token_ids(client):
    vocabulary = read_json(EMBEDDER / "tokenizer.json")["model"]["vocab"]
    empty = [vocabulary["[CLS]"], vocabulary["[SEP]"]]
    for inputs, count in ((empty, 1), ([empty] * 3, 3), ("", 1)):
        answer = embed(client, inputs, encoding_format="float")
        assert answer.data[-1].embedding == pytest.approx(EMBEDDED["values"][EMBEDDED["texts"].index("")], abs=1e-4)
        assert (len(answer.data), answer.usage.prompt_tokens, answer.usage.total_tokens) == (
            count,
            2 * count,
            2 * count,
        )


def test_a_long_text_is_refused_or_cut(client):
    with pytest.raises(openai.BadRequestError, match="index 1") as caught:
        embed(client, ["a", "a " * 400])
    assert caught.value.code == "context_length_exceeded"
    answer = embed(client, "a " * 400, encoding_format="float", extra_body={"truncate": True})
    assert answer.usage.prompt_tokens == 160


def test_a_bad_id_is_named_by_its_place_in_the_request(client):
    with pytest.raises(openai.BadRequestError, match="index 20 has the id 99999"):
        embed(client, [[5] * 100] * 20 + [[99999]])


def test_documents_are_ranked(client):
    expected = [1 / (1 + math.exp(-logits[0])) for logits in RANKED["values"]]
    answer = rerank(client, documents=RANKED["passages"])
    assert [result["relevance_score"] for result in answer["results"]] == pytest.approx(
        sorted(expected)[::-1], abs=1e-4
    )
    for result in answer["results"]:
        assert result["relevance_score"] == pytest.approx(expected[result["index"]], abs=1e-4)
        assert result["logit"] == pytest.approx(RANKED["values"][result["index"]][0], abs=1e-4)
        assert result["document"] == {"text": RANKED["passages"][result["index"]]}
    assert answer["model"] == "ranker"

    best = rerank(client, documents=[{"text": text} for text in RANKED["passages"]], top_n=2, return_documents=False)
    assert best["results"] == [{key: each[key] for key in each.keys() - {"document"}} for each in answer["results"][:2]]


def test_no_model_generates(client):
    with pytest.raises(openai.NotFoundError, match="no model that can generate"):
        client.post("/completions", body={"prompt": "It was"}, cast_to=object)
