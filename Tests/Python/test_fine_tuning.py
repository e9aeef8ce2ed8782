import json

import keel
import pytest
from support import DEVICES, MODELS, TINY, assert_interrupted


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


@pytest.fixture
def sums(tmp_path):
    records = [{"prompt": f"Twice {n} is", "completion": f" {2 * n}"} for n in (1, 4, 9, 16)]
    return write_lines(tmp_path / "sums.jsonl", records)


@pytest.mark.parametrize("device", DEVICES)
def test_an_adapter_learns_its_answers(sums, tmp_path, device):
    options = {"lora": 8, "steps": 60, "learning_rate": 5e-3, "validate": sums}
    tuner = keel.FineTuner(TINY, sums, tmp_path / "tuned", device, **options)
    assert tuner.plan == keel.plan_fine_tuning(TINY, sums, target=device, **options)
    assert (tuner.plan.steps, tuner.plan.examples) == (60, 4)

    seen = []
    history = tuner.run(seen.append)
    assert seen == history
    assert tuner.done
    assert history[-1].validation_loss < 0.1
    assert keel.LanguageModel(tmp_path / "tuned", device).generate("Twice 9 is", max_tokens=5).text == " 18"


def test_an_encoder_gets_a_head_for_the_datas_labels(tmp_path):
    texts = {"a boat": "water", "the red car": "land", "kite": "air"}
    data = write_lines(tmp_path / "data.jsonl", [{"text": text, "label": label} for text, label in texts.items()])
    keel.FineTuner(MODELS / "bert", data, tmp_path / "tuned", steps=30, learning_rate=5e-3).run()
    encoder = keel.TextEncoder(tmp_path / "tuned")
    assert [encoder.labels[best] for best in encoder.classify(list(texts)).argmax(1)] == list(texts.values())


def test_ctrl_c_saves_first(sums, tmp_path):
    options = {"lora": 2, "steps": 100_000, "resume": True}
    tuner = keel.FineTuner(TINY, sums, tmp_path / "tuned", **options)
    tuner.step()
    assert_interrupted(tuner.run)
    history = tuner.history
    del tuner
    assert keel.FineTuner(TINY, sums, tmp_path / "tuned", **options).history == history


def test_a_loss_that_blows_up_gives_a_warning(sums, tmp_path):
    tuner = keel.FineTuner(TINY, sums, tmp_path / "tuned", steps=2, learning_rate=1.0, schedule="constant")
    with pytest.warns(RuntimeWarning, match="blew up at step 2"):
        tuner.run()


def test_mistakes_are_named(sums, tmp_path):
    output = tmp_path / "tuned"
    with pytest.raises(RuntimeError, match="line 4: it is too long"):
        keel.FineTuner(TINY, sums, output, context=3)
    with pytest.raises(TypeError, match="no option 'rate'"):
        keel.FineTuner(TINY, sums, output, rate=1)
    with pytest.raises(TypeError, match="'learning_rate' must be a number"):
        keel.FineTuner(TINY, sums, output, learning_rate="fast")
    with pytest.raises(TypeError, match="'labels' must be a list of str"):
        keel.FineTuner(TINY, sums, output, labels="yes")
    with pytest.raises(ValueError, match="steps or epochs"):
        keel.FineTuner(TINY, sums, output, steps=1, epochs=1)
    assert not output.exists()
