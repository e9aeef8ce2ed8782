"""Writes Tests/Data/Pipeline/ResNet: the pipeline that DALI 1.53 trains ResNet-50 with, and what it draws.

The pipeline reads the folder `images`, whose one picture has its row in red and its column in green. Each row of
draws.npy is one sample's first row, last row, first column and last column, so the columns fall if it is mirrored.
Needs nvidia-dali, numpy and Pillow, and no GPU.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types
from nvidia.dali._utils import dali_trace
from PIL import Image

FOLDER = Path(__file__).resolve().parents[2] / "Tests/Data/Pipeline/ResNet"
MEAN = np.array([0.485, 0.456, 0.406]) * 255
DEVIATION = np.array([0.229, 0.224, 0.225]) * 255
SIDE = 224
BATCH_SIZE = 16
BATCHES = 250


def training(on_gpu: bool) -> Any:
    with Pipeline(BATCH_SIZE, num_threads=2, device_id=None, seed=12) as pipeline:
        files, labels = fn.readers.file(
            file_root="images", shard_id=0, num_shards=1, random_shuffle=True, pad_last_batch=True, name="Reader"
        )
        hints = {
            "device_memory_padding": 211025920,
            "host_memory_padding": 140544512,
            "preallocate_width_hint": 5980,
            "preallocate_height_hint": 6430,
        }
        images = fn.decoders.image_random_crop(
            files,
            device="mixed" if on_gpu else "cpu",
            output_type=types.RGB,
            random_aspect_ratio=[0.8, 1.25],
            random_area=[0.1, 1.0],
            num_attempts=100,
            **(hints if on_gpu else {}),
        )
        images = fn.resize(images, resize_x=SIDE, resize_y=SIDE, interp_type=types.INTERP_TRIANGULAR)
        images = fn.crop_mirror_normalize(
            images,
            dtype=types.FLOAT,
            output_layout="CHW",
            crop=(SIDE, SIDE),
            mean=MEAN.tolist(),
            std=DEVIATION.tolist(),
            mirror=fn.random.coin_flip(probability=0.5),
        )
        pipeline.set_outputs(images, labels.gpu() if on_gpu else labels)
    return pipeline


def corners(images: Any) -> Any:
    """Enlarging keeps the corners of a crop as they are."""
    levels = images[:, :2, [0, -1], [0, -1]] * DEVIATION[:2, None] + MEAN[:2, None]
    return levels.round().astype(np.uint8).reshape(-1, 4)


def main() -> None:
    dali_trace.set_tracing(enabled=False)  # It would store this file's path.
    (FOLDER / "images/places").mkdir(parents=True, exist_ok=True)
    os.chdir(FOLDER)
    rows, columns = np.indices((90, 120), np.uint8)
    Image.fromarray(np.dstack([rows, columns, 0 * rows])).save("images/places/places.png", optimize=True)
    training(True).serialize(filename="training_gpu.pb")
    pipeline = training(False)
    pipeline.serialize(filename="training.pb")
    np.save("draws.npy", np.concatenate([corners(np.array(pipeline.run()[0].as_tensor())) for _ in range(BATCHES)]))


if __name__ == "__main__":
    main()
