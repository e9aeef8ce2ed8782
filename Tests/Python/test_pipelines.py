import gc
import itertools
import threading

import keel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import DATA, DEVICES, assert_interrupted, read_json

DALI = DATA / "Dali"
# The largest difference from DALI, for the cases that draw nothing at random.
BOUNDS = {
    "cmn_mirror": 0,
    "crop_flip_transpose_pad": 0,
    "decode_rgb": 0,
    "file_reader": 0,
    "imagenet_eval": 0.018,
    "normalize_arithmetic": 1e-6,
    "resize_filters": 1,
    "source_cast": 0,
}
IMAGES = np.arange(2 * 3 * 4 * 3, dtype=np.uint8).reshape(2, 3, 4, 3)


class Foreign:
    """An array of some other library, from before DLPack had versions."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def flipper(device="cpu", **arguments):
    graph = keel.PipelineGraph()
    images = graph.input("images", np.uint8, 3, "HWC", **arguments)
    graph.output(graph.add("Flip", images if device == "cpu" else images.gpu(), horizontal=True))
    return keel.Pipeline(graph, batch_size=2)


def reader(**arguments):
    graph = keel.PipelineGraph()
    files, labels = graph.add(
        "readers__File", outputs=2, name="files", file_root=DALI / "file_reader/data", **arguments
    )
    graph.output(graph.add("decoders__Image", files), labels)
    return graph


@pytest.mark.parametrize("name", BOUNDS)
def test_dalis_pipelines_give_dalis_outputs(name, monkeypatch):
    monkeypatch.chdir(DALI / name)
    case = read_json(DALI / name / "case.json")
    pipeline = keel.Pipeline((DALI / name / case["pipeline"]).read_bytes())
    assert pipeline.batch_size == case["max_batch_size"]
    assert pipeline.inputs == sorted(declared["name"] for declared in case["inputs"])
    for iteration in case["iterations"]:
        inputs = {name: [np.load(file) for file in batch["files"]] for name, batch in iteration["inputs"].items()}
        outputs = pipeline.run(**inputs)
        for batch, declared, stored in zip(outputs, case["outputs"], iteration["outputs"], strict=True):
            assert (batch.dtype, batch.layout) == (declared["dtype"], declared["layout"])
            for sample, file in zip(batch, stored["files"], strict=True):
                assert_allclose(sample.numpy(), np.load(file), rtol=0, atol=BOUNDS[name], strict=True)


def test_a_graph_built_here_reads_what_dali_reads():
    pipeline = keel.Pipeline(reader().serialize(batch_size=3))
    assert pipeline.epoch_size("files") == 5
    for number, (images, labels) in zip(range(2), pipeline, strict=False):
        for sample in range(3):
            assert_array_equal(images[sample], np.load(DALI / f"file_reader/it{number}_out0_s{sample}.npy"))
            assert_array_equal(labels.numpy()[sample], np.load(DALI / f"file_reader/it{number}_out1_s{sample}.npy"))
    with pytest.raises(ValueError, match="differ in shape"):
        images.numpy()


@pytest.mark.parametrize("device", DEVICES)
def test_batches_go_in_as_arrays_lists_and_dlpack(device):
    pipeline = flipper(device)
    frozen = IMAGES.copy()
    frozen.flags.writeable = False
    for batch in (IMAGES, list(IMAGES), Foreign(IMAGES), frozen, np.asfortranarray(IMAGES)):
        (flipped,) = pipeline.run(images=batch)
        assert_array_equal(flipped, IMAGES[:, :, ::-1])
    assert flipped.device.startswith(device)
    assert_array_equal(pipeline.run(images=flipped)[0], IMAGES)
    assert_array_equal(np.from_dlpack(flipped[-1], device="cpu"), IMAGES[1, :, ::-1])


def test_outputs_outlive_later_runs_and_their_pipeline():
    pipeline = flipper(no_copy=True)
    views = []
    for number in range(10):
        batch = IMAGES + number
        pipeline.feed("images", batch)
        batch.fill(0)
        views.append(np.from_dlpack(Foreign(pipeline.run()[0])))
    del pipeline
    gc.collect()
    assert_array_equal(views, [IMAGES[:, :, ::-1] + number for number in range(10)])


def test_arguments_take_types_lists_and_edges():
    graph = keel.PipelineGraph()
    images = graph.input("images", layout="HWC")
    mean = np.array([1.5, 2, 3])
    normalized = graph.add(
        "CropMirrorNormalize", images, mean=mean, std=[2.0], mirror=graph.input("mirror"), output_layout="HWC"
    )
    graph.output(normalized, graph.add("Cast", images, dtype="bfloat16"), graph.add("Cast", images, dtype=np.float16))
    found, brain, half = keel.Pipeline(graph, batch_size=2).run(images=IMAGES, mirror=np.array([0, 1], np.int32))
    assert_allclose(found, (np.stack([IMAGES[0], IMAGES[1, :, ::-1]]) - mean) / 2)
    assert (brain.dtype, brain.shape) == ("bfloat16", IMAGES.shape)
    assert_array_equal(brain, IMAGES)
    assert_array_equal(half.numpy(), IMAGES.astype(np.float16), strict=True)


def test_a_checkpoint_goes_on_where_it_was():
    def labels_of(pipeline):
        return [labels.numpy().tolist() for _, labels in itertools.islice(pipeline, 5)]

    first = keel.Pipeline(reader(random_shuffle=True), batch_size=2, seed=1)
    first.run()
    second = keel.Pipeline(reader(random_shuffle=True), batch_size=2, seed=2)
    assert second.restore(first.checkpoint(b"epoch 0")) == b"epoch 0"
    assert labels_of(second) == labels_of(first)


def test_a_failed_batch_is_the_only_one_lost():
    graph = keel.PipelineGraph()
    graph.output(graph.add("decoders__Image", graph.input("encoded")))
    pipeline = keel.Pipeline(graph, batch_size=2)
    good = (DALI / "file_reader/data/ant/a.jpg").read_bytes()
    pipeline.feed("encoded", [good, b"damaged"])
    pipeline.feed("encoded", [good])
    with pytest.raises(keel.BatchError, match="sample 1") as caught:
        pipeline.run()
    assert caught.value.index == 1
    assert_array_equal(pipeline.run()[0][0], np.load(DALI / "file_reader/it0_out0_s0.npy"))


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ({}, RuntimeError, "feed it first"),
        ({"pictures": IMAGES}, ValueError, "no input 'pictures'"),
        ({"images": []}, ValueError, "no samples"),
        ({"images": "text"}, TypeError, "found str"),
        ({"images": IMAGES.astype(np.float32)}, ValueError, "uint8"),
        ({"images": IMAGES.astype(np.complex64)}, ValueError, "complex"),
        ({"images": [IMAGES[0], IMAGES[1].astype(np.int16)]}, ValueError, "mixes uint8 and int16"),
        ({"images": np.concatenate([IMAGES, IMAGES])}, ValueError, "up to 2 samples"),
        ({"images": Foreign(IMAGES[:, :, ::2])}, ValueError, "make it contiguous"),
    ],
)
def test_a_bad_batch_is_refused_and_does_no_harm(batches, error, message):
    pipeline = flipper()
    with pytest.raises(error, match=message):
        pipeline.run(**batches)
    assert_array_equal(pipeline.run(images=IMAGES)[0], IMAGES[:, :, ::-1])


def test_a_batch_left_over_by_a_refusal_is_not_paired_with_a_later_one():
    graph = keel.PipelineGraph()
    graph.output(graph.input("a"), graph.input("b", np.int64))
    pipeline = keel.Pipeline(graph)
    with pytest.raises(ValueError, match="int64"):
        pipeline.run(a=[1], b=[1.5])
    with pytest.raises(RuntimeError, match="'a' has 1 batches queued and 'b' has 0"):
        pipeline.run(a=[2], b=[2])
    assert_array_equal(pipeline.run(b=[1]), [[1], [1]])


def test_a_bad_pipeline_is_refused():
    with pytest.raises(ValueError, match="pipeline"):
        keel.Pipeline(b"\xff" * 10)
    with pytest.raises(ValueError, match="colour"):
        keel.Pipeline(reader(colour=1))
    with pytest.raises(TypeError, match="no option 'batch'"):
        keel.Pipeline(reader(), batch=1)
    with pytest.raises(keel.OutOfMemoryError):
        keel.Pipeline(reader(), host_bytes_cap=100).run()


def test_ctrl_c_leaves_outputs_in_step_with_their_inputs():
    pipeline = flipper()
    large = np.zeros((2, 1000, 1000, 3), np.uint8)
    for after in (0.01, 0.02, 0.03, 0.04):
        assert_interrupted(lambda: [len(pipeline.run(images=large)) for _ in range(100_000)], after)
        assert_array_equal(pipeline.run(images=IMAGES)[0], IMAGES[:, :, ::-1])


def test_ctrl_c_stops_a_wait_for_input_and_another_thread_ends_one():
    pipeline = flipper(blocking=True)
    assert_interrupted(pipeline.run)
    threading.Timer(0.05, pipeline.feed, ("images", IMAGES)).start()
    assert_array_equal(pipeline.run()[0], IMAGES[:, :, ::-1])
