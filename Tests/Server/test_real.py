"""Published models, if they are in the Hugging Face cache."""

import math
import subprocess

import pytest
from serving import DATA, KEEL, Server, read_json

CHAT, EMBEDDED, RANKED = (read_json(DATA / f"Learnt/{name}.json") for name in ("smollm2", "minilm", "ms-marco"))


@pytest.fixture(scope="module")
def client(client_of):
    names = [each["model"] for each in (CHAT, EMBEDDED, RANKED)]
    for name in names:
        if subprocess.run([KEEL, "footprint", "--target", "cpu", name], capture_output=True).returncode != 0:
            pytest.skip(f"{name} is not in the cache")
    with Server(*names, "--weights", "fp32", "--context", 128, "--sequences", 2) as server:
        yield client_of(server)


def test_a_question_is_answered(client):
    assert client.models.retrieve(CHAT["model"]).id == CHAT["model"]
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    (choice,) = client.chat.completions.create(model=CHAT["model"], messages=messages, temperature=0).choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"


def test_a_text_is_continued(client):
    answer = client.completions.create(model=CHAT["model"], prompt=CHAT["prompt"], max_tokens=32, temperature=0)
    assert answer.choices[0].text == CHAT["greedyText"]


def test_texts_are_embedded(client):
    answer = client.embeddings.create(model=EMBEDDED["model"], input=EMBEDDED["texts"], encoding_format="float")
    for entry, expected in zip(answer.data, EMBEDDED["values"], strict=True):
        assert entry.embedding == pytest.approx(expected, abs=1e-4)


def test_passages_are_ranked(client):
    answer = client.post("/rerank", body={"query": RANKED["query"], "documents": RANKED["passages"]}, cast_to=object)
    scores = {result["index"]: result["relevance_score"] for result in answer["results"]}
    assert scores == pytest.approx({i: 1 / (1 + math.exp(-row[0])) for i, row in enumerate(RANKED["values"])}, rel=1e-2)
