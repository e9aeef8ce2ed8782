import json
import shutil
import subprocess
import sys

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


def test_ranks_in_one_process_follow_a_lone_one(sums, tmp_path):
    options = {"weights": "fp32", "threads": 1, "chunk": 16, "steps": 3, "accumulate": 2}
    tuner = keel.FineTuner(TINY, sums, tmp_path / "shared", "cpu,cpu", **options)
    assert tuner.plan == keel.plan_fine_tuning(TINY, sums, target="cpu", ranks=2, **options)
    alone = keel.FineTuner(TINY, sums, tmp_path / "alone", "cpu", **options).run()
    assert [step.loss for step in tuner.run()] == pytest.approx([step.loss for step in alone], abs=1e-3)


LAUNCHED = """
import sys
import keel

model, data, output = sys.argv[1:]
rank, _ = keel.launched_rank()


def loss(graph):
    guess = graph.add("linear", graph.input("x", (2, 1)), name="line", features=1)
    graph.output("guess", guess)
    return graph.add("squared_error", guess, graph.input("y", (2, 1)))


# Neither rank's points say where the line goes.
trainer = keel.Trainer(loss, device="cpu", threads=1, launched=True, optimizer="sgd", learning_rate=0.25)
for _ in range(30):
    trainer.step(x=[[2 * rank - 1]] * 2, y=[[1 + 4 * rank]] * 2)
trainer.step(x=[[0], [2]], y=[[3], [7]])
assert trainer.read("guess").round(2).ravel().tolist() == [3, 7]


def interrupt(step):
    if rank == 1:
        raise KeyboardInterrupt


tuner = keel.FineTuner(model, data, output, "cpu", threads=1, launched=True, lora=2, steps=100)
try:
    tuner.run(interrupt)
except KeyboardInterrupt:
    sys.stdout.write(f"stopped after {len(tuner.history)}\\n")
"""


@pytest.mark.skipif(shutil.which("mpiexec") is None, reason="there is no mpiexec")
def test_launched_ranks_train_together_and_stop_together(sums, tmp_path):
    command = ["mpiexec", "-n", "2", sys.executable, "-c", LAUNCHED, TINY, sums, tmp_path / "tuned"]
    assert subprocess.check_output(command, text=True, timeout=120) == "stopped after 2\n" * 2
    assert len(keel.FineTuner(TINY, sums, tmp_path / "tuned", lora=2, steps=100, resume=True).history) == 2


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
