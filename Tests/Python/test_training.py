"""Training a graph of one's own, against what Scripts/Fixtures/make_optimizers.py had PyTorch do."""

import json
import re
import struct

import keel
import numpy as np
import pytest
from support import DATA, DEVICES, ROOT

FILE = DATA / "Training" / "optimizers.safetensors"
MOMENTUM = {
    "optimizer": "sgd",
    "learning_rate": 0.05,
    "momentum": 0.9,
    "weight_decay": 0.1,
    "clip_norm": 1.5,
    "schedule": "linear",
    "warmup_steps": 2,
    "total_steps": 12,
}


def load(path):
    data = path.read_bytes()
    start = 8 + struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return {
        name: np.frombuffer(data[start:][slice(*entry["data_offsets"])], np.float32).reshape(entry["shape"])
        for name, entry in header.items()
    }


STORED = load(FILE)
X, Y = STORED["x"], STORED["y"]


def model(graph, rows):
    x = graph.add("linear", graph.input("x", (rows, 6)), name="hidden", features=12, activation="gelu")
    guess = graph.add("linear", graph.add("layer_norm", x, name="norm"), name="head", features=3)
    graph.output("guess", guess)
    return guess


def loss(graph):
    return graph.add("squared_error", model(graph, 8), graph.input("y", (8, 3)))


def halved(graph):
    rows = 4 if graph.training else 8
    return graph.add("squared_error", model(graph, rows), graph.input("y", (rows, 3)), graph.constant("terms", 24))


@pytest.mark.parametrize("device", DEVICES)
def test_training_follows_pytorch_across_a_checkpoint(device, tmp_path):
    options = {"device": device, "accumulates": True, "validates": True, **MOMENTUM}
    trainer = keel.Trainer(halved, FILE, **options)
    for step, expected in enumerate(STORED["momentum.results"]):
        assert trainer.validate(x=X[step], y=Y[step]) == pytest.approx(expected[0], abs=2e-5)
        assert np.mean((trainer.read("guess") - Y[step]) ** 2) == pytest.approx(expected[0], abs=2e-5)
        trainer.accumulate(x=X[step, :4], y=Y[step, :4])
        result = trainer.result(trainer.step(x=X[step, 4:], y=Y[step, 4:]))
        assert [result.loss, result.gradient_norm, result.learning_rate] == pytest.approx(expected, abs=2e-5)
        assert trainer.read("guess").shape == (4, 3)
        if step == 5:
            trainer.save(tmp_path / "checkpoint", b"\xff\0")
            trainer = keel.Trainer(halved, FILE, resume=tmp_path / "checkpoint", **options)
            assert (trainer.steps, trainer.notes) == (6, b"\xff\0")

    trainer.save_weights(tmp_path / "weights")
    for name, values in load(tmp_path / "weights").items():
        np.testing.assert_allclose(values, STORED[f"momentum.{name}"], atol=2e-5)
    graph = keel.Graph(device)
    model(graph, 8)
    trainer.validate(x=X[0], y=Y[0])
    guess = keel.Network(graph, tmp_path / "weights").run(x=X[0])["guess"]
    np.testing.assert_allclose(guess, trainer.read("guess"), atol=1e-6)
    assert trainer.result(trainer.step(0.5, x=X[0, :4] * np.nan, y=Y[0, :4])).skipped


@pytest.mark.parametrize("device", DEVICES)
def test_a_lora_learns_over_frozen_weights(device, tmp_path):
    options = {"frozen": ["*"], "lora": ["h*.weight"], "lora_rank": 2, "lora_alpha": 4, "learning_rate": 0.02}
    trainer = keel.Trainer(loss, FILE, device=device, **options)
    assert trainer.footprint == keel.training_footprint(loss, device, **options)
    assert trainer.footprint.parameters == 2 * (6 + 12) + 2 * (12 + 3)
    losses = [trainer.result(trainer.step(x=X[0], y=Y[0])).loss for _ in range(40)]
    assert losses[0] == pytest.approx(STORED["sgd.results"][0, 0], abs=2e-5)
    assert losses[-1] < losses[0] / 4
    trainer.save_weights(tmp_path / "adapter", trained_only=True)
    assert set(load(tmp_path / "adapter")) == {f"{n}.lora_{m}.weight" for n in ("hidden", "head") for m in "AB"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lr": 1}, "no option 'lr'"),
        ({"learning_rate": "high"}, "learning_rate"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"optimizer": "lion"}, "adamw, sgd"),
        ({"schedule": "cosine"}, "needs the total of steps"),
        ({"frozen": ["haed.*"]}, "no weight's name matches 'haed.*'"),
        ({"frozen": "*"}, "nothing to train"),
        ({"lora_rank": 4}, "needs 'lora'"),
        ({"recomputed": ["absent"]}, "cannot recompute 'absent'"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        keel.training_footprint(loss, "h100", **options)


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ZeroDivisionError):
        keel.Trainer(lambda graph: 1 / 0, device="cpu")
    with pytest.raises(TypeError, match="found NoneType"):
        keel.Trainer(lambda graph: None, device="cpu")
    with pytest.raises(FileNotFoundError):
        keel.Trainer(loss, resume=tmp_path / "absent", device="cpu")
    with pytest.raises(RuntimeError, match="not a training checkpoint"):
        keel.Trainer(loss, resume=FILE, device="cpu")

    def scaled(graph):
        return loss(graph) * graph.weight("scale", (1,))

    with pytest.raises(RuntimeError, match="scale"):
        keel.Trainer(scaled, FILE, device="cpu")
    trainer = keel.Trainer(scaled, FILE, device="cpu", new=["scale"])
    with pytest.raises(TypeError, match="expected the inputs"):
        trainer.step(x=X[0])
    with pytest.raises(ValueError, match="shape"):
        trainer.step(x=X[0], y=X[0])
    with pytest.raises(ValueError, match="validates=True"):
        trainer.validate(x=X[0], y=Y[0])
    assert trainer.steps == 0


def test_the_manuals_example_runs(tmp_path, monkeypatch, capsys):
    page = (ROOT / "Docs" / "training.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^print\(.*\)  # (.*)", example, re.MULTILINE)
