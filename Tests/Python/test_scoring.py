"""Scores, against what transformers gave."""

from concurrent.futures import ThreadPoolExecutor

import keel
import numpy as np
import pytest
from support import DEVICES, TINY, assert_interrupted, learnt

STORED = learnt("keel-tiny")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sequences", [1, 4])
def test_scores_and_replies_share_a_model(device, sequences):
    model = keel.LanguageModel(TINY, device, weights="fp32", sequences=sequences)
    with ThreadPoolExecutor(6) as pool:
        work = [
            (pool.submit(model.generate, STORED["prompt"], max_tokens=20), pool.submit(model.score, STORED["ids"]))
            for _ in range(6)
        ]
    for reply, scores in work:
        assert reply.result().ids == STORED["greedy"][:20]
        np.testing.assert_allclose(scores.result(), STORED["logProbs"], atol=2e-4)
    assert model.score(STORED["prompt"]).tolist() == model.score(STORED["promptIds"]).tolist()


@pytest.mark.parametrize("expected", learnt("keel-tiny-windows"), ids=lambda case: case["stride"])
def test_a_long_text_is_read_in_windows(expected):
    model = keel.LanguageModel(TINY, "cpu", weights="fp32", context=expected["context"])
    stride = None if expected["stride"] == expected["context"] // 2 else expected["stride"]
    found = model.score(np.array(STORED["ids"]), stride=stride)
    np.testing.assert_allclose(found, expected["logProbs"], atol=2e-4)


def test_mistakes_and_ctrl_c_leave_the_model_usable():
    model = keel.LanguageModel(TINY, "cpu", weights="fp32")
    with pytest.raises(ValueError, match="expected a stride"):
        model.score("It was", stride=model.context)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        model.score([1] * 100_000 + [-1], stride=1)
    with pytest.raises(TypeError, match="found bytes"):
        model.score(b"It was")
    assert [model.score(ids).size for ids in ([], [1])] == [0, 0]
    assert_interrupted(lambda: model.score([1] * 100_000, stride=1))
    np.testing.assert_allclose(model.score(STORED["ids"]), STORED["logProbs"], atol=2e-4)
