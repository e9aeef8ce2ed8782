"""Writes what DALI 1.53 does with files and serialized pipelines to Tests/Data/Pipeline/{Reader,Serialization}.

Two files there are Keel's own. written.pb is an input: DALI runs it, which shows that it reads what Keel writes.
version1.checkpoint must never be replaced. Needs nvidia-dali and numpy, and no GPU.
"""

import itertools
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types
from nvidia.dali._utils import dali_trace

DATA = Path(__file__).resolve().parents[2] / "Tests/Data"
READER = DATA / "Pipeline/Reader"
SERIALIZATION = DATA / "Pipeline/Serialization"


def define(outputs: Callable[[], Sequence[Any]], batch_size: int = 2, **options: Any) -> Any:
    pipeline = Pipeline(batch_size, num_threads=3, device_id=None, **options)
    with pipeline:
        pipeline.set_outputs(*outputs())
    return pipeline


def read_labels(batch_size: int, batches: int, **arguments: Any) -> list[int]:
    """The reader's padded size, and then its labels."""
    pipeline = define(lambda: fn.readers.file(name="reader", **arguments), batch_size)
    labels = [int(label) for _ in range(batches) for label in pipeline.run()[1].as_array().flat]
    return [pipeline.reader_meta("reader")["epoch_size_padded"], *labels]


def write_orders() -> None:
    """A line has files, shards, shard, sticking, padding and batch size, and then what read_labels gives."""
    lines = []
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_text("x")
        for files, shards in ((1, 1), (7, 1), (6, 2), (10, 3), (11, 4), (3, 3)):
            for shard, sticks, pads, batch_size in itertools.product(range(shards), (0, 1), (0, 1), (1, 3, 5)):
                labels = read_labels(
                    batch_size,
                    30 // batch_size,
                    files=[file.name] * files,
                    num_shards=shards,
                    shard_id=shard,
                    stick_to_shard=bool(sticks),
                    pad_last_batch=bool(pads),
                )
                lines.append(" ".join(map(str, [files, shards, shard, sticks, pads, batch_size, *labels])))
    (READER / "orders.txt").write_text("\n".join(lines) + "\n")


def idioms() -> Sequence[Any]:
    encoded, labels = fn.file_reader(file_root="data", name="reader")
    images = fn.image_decoder(encoded)
    pair = fn.random_resized_crop([images, images], size=[6, 8], name="crop")
    return [labels, fn.coin_flip(), fn.uniform(range=[2, 3]), *pair]


def write_idioms() -> None:
    pipeline = define(
        idioms,
        seed=7,
        prefetch_queue_depth={"cpu_size": 3, "gpu_size": 4},
        exec_dynamic=False,
        enable_checkpointing=True,
        output_dtype=[types.INT32, None, None, None, None],
        output_ndim=[1, None, None, None, None],
    )
    pipeline.serialize(filename=str(SERIALIZATION / "idioms.pb"))


def write_checkpoint() -> None:
    pipeline = define(lambda: [fn.random.coin_flip()], seed=1, enable_checkpointing=True)
    pipeline.run()
    pipeline.checkpoint(filename=str(SERIALIZATION / "dali.checkpoint"))


def run_what_keel_wrote() -> None:
    pipeline = Pipeline.deserialize(filename=str(SERIALIZATION / "written.pb"))
    pipeline.feed_input("mirror", np.array([1, 0], np.int32))
    pipeline.feed_input("mirror", np.array([1, 0], np.int32))
    for output, batch in enumerate(pipeline.run()):
        for sample in range(len(batch)):
            np.save(SERIALIZATION / f"written_out{output}_s{sample}.npy", batch.at(sample))


def main() -> None:
    dali_trace.set_tracing(enabled=False)  # It would store this file's path.
    os.chdir(DATA / "Dali/file_reader")
    write_orders()
    write_idioms()
    write_checkpoint()
    run_what_keel_wrote()


if __name__ == "__main__":
    main()
