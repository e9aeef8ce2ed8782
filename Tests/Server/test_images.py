"""Image models, against what transformers gave."""

import base64
import json
import struct

import pytest
from serving import DATA, Server, read_json

RESNET, DINOV2 = (read_json(DATA / name / "expected.json") for name in ("resnet", "dinov2"))
FILES = [DATA.parent / name for name in RESNET["images"]]
IMAGES = [base64.b64encode(file.read_bytes()).decode() for file in FILES]


@pytest.fixture(scope="module")
def server():
    with Server(DATA / "resnet", DATA / "dinov2", "--weights", "fp32", "--sequences", 2) as started:
        yield started


def post(server, path, status=200, **request):
    response = server.request("POST", f"/v1/{path}", request)
    body = json.load(response)
    assert response.status == status, body
    return body["data"] if status == 200 else body["error"]["message"]


def test_a_list_of_images_that_takes_several_turns(server):
    data = post(server, "embeddings", model="dinov2", input=IMAGES * 4)
    assert [entry["index"] for entry in data] == list(range(len(IMAGES) * 4))
    for entry, expected in zip(data, DINOV2["embeddings"]["values"] * 4, strict=True):
        assert entry["embedding"] == pytest.approx(expected, abs=1e-4)


def test_a_data_url_and_an_answer_in_base64(server):
    url = f"data:image/jpeg;base64,{IMAGES[0]}"
    (entry,) = post(server, "embeddings", model="resnet", input=url, encoding_format="base64")
    found = struct.unpack("<64f", base64.b64decode(entry["embedding"], validate=True))
    assert found == pytest.approx(RESNET["embeddings"]["values"][0], abs=1e-4)


def test_labels(server):
    for entry, logits in zip(post(server, "classify", input=IMAGES, top_n=2), RESNET["logits"]["values"], strict=True):
        assert [label["logit"] for label in entry["labels"]] == pytest.approx(sorted(logits)[:-3:-1], abs=1e-4)
        assert entry["labels"][0]["label"] == f"LABEL_{logits.index(max(logits))}"


def test_bad_requests_are_named_and_do_no_harm(server):
    def refusal(**request):
        return post(server, "embeddings", 400, model="dinov2", **request)

    assert "index 9: expected a JPEG" in refusal(input=[IMAGES[0]] * 9 + ["bm8gaW1hZ2U="])
    for name in (str(FILES[0]), FILES[0].as_uri(), "data:image/png,raw"):
        assert "index 1 must be an image file in base64" in refusal(input=[IMAGES[0], name])
    assert "not token ids" in refusal(input=[1, 2])
    assert "'dimensions' is for texts" in refusal(input=IMAGES, dimensions=4)
    assert "cannot classify" in post(server, "classify", 400, model="dinov2", input=IMAGES)
    assert len(post(server, "embeddings", model="dinov2", input=IMAGES)) == len(IMAGES)
