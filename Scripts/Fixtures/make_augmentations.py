"""Writes Tests/Data/Pipeline/Augment: pipelines that DALI 1.53 serialized, and what its CPU gives for them.

Each NAME.pb has a twin for the GPU, and a NAME.json with one batch of its inputs and outputs. The EfficientNet
pipelines are random, so efficientnet.json has the quantiles of a few measures of their images instead.
Needs nvidia-dali and numpy, and no GPU.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from nvidia.dali import fn, newaxis, pipeline_def, types
from nvidia.dali._utils import dali_trace
from nvidia.dali.auto_aug import augmentations, auto_augment, rand_augment, trivial_augment
from nvidia.dali.auto_aug.core import select

FOLDER = Path(__file__).resolve().parents[2] / "Tests/Data/Pipeline/Augment"
RANDOM = np.random.default_rng(22)

Inputs = dict[str, tuple[str, list[Any]]]  # A layout and the samples, by name.
Place = Callable[[Any], Any]  # Moves a node to the device under test.


def noise(dtype: Any, *shapes: tuple[int, ...]) -> list[Any]:
    return [RANDOM.uniform(0 if np.dtype(dtype).kind == "u" else -100, 256, shape).astype(dtype) for shape in shapes]


def numbers(dtype: Any, *values: Any) -> list[Any]:
    return [np.array(value, dtype) for value in values]


def stored(layout: str, samples: list[Any]) -> dict[str, Any]:
    return {
        "type": samples[0].dtype.name.replace("float", "fp"),
        "layout": layout,
        "shapes": [sample.shape for sample in samples],
        "hex": b"".join(sample.tobytes() for sample in samples).hex(),
    }


def record(name: str, body: Callable[..., list[Any]], inputs: Inputs) -> None:
    samples = len(next(iter(inputs.values()))[1])

    def connect(on: Place) -> tuple[Any, ...]:
        return tuple(body(on, **{key: fn.external_source(name=key) for key in inputs}))

    settings = {"batch_size": samples, "num_threads": 1, "device_id": None, "prefetch_queue_depth": 1}
    define = pipeline_def(connect, enable_conditionals=True, **settings)
    define(lambda node: node.gpu()).serialize(filename=f"{name}_gpu.pb")
    pipeline = define(lambda node: node)
    pipeline.serialize(filename=f"{name}.pb")
    for key, (layout, batch) in inputs.items():
        pipeline.feed_input(key, batch, layout=layout)
    outputs = [stored(batch.layout(), [np.array(sample) for sample in batch]) for batch in pipeline.run()]
    recording = {"inputs": {key: stored(*batch) for key, batch in inputs.items()}, "outputs": outputs}
    Path(f"{name}.json").write_text(json.dumps(recording).replace('{"type', '\n{"type') + "\n")


def shapes(on: Place, image: Any, real: Any, index: Any, step: Any, extents: Any) -> list[Any]:
    x, y, i = on(image), on(real), on(index)
    height = x.shape(dtype=types.INT32)[0]
    return [
        *(x[1], x[-1, 0, 1], x[index], x[:, :, ::-1], x[1:, -3:9, 0], x[index:, ::step], x[3:-9:-1, :index], x[9:]),
        *(x[:, :], x[newaxis("F"), :, 1], y[::2], y[:, index, newaxis], x[height - 1, : 2**62]),
        fn.reshape(x, shape=[-1, 2]),
        fn.reshape(x, extents, layout="AB"),
        fn.reshape(x, shape=extents)[1],
        fn.reshape(x, rel_shape=[1, -1, 0.5]),
        fn.reshape(x, rel_shape=[2, 1, 0.5, 1], src_dims=[-1, 1, 2, 0]),
        fn.reshape(y, src_dims=[1, -1, 0]),
        fn.reinterpret(x, dtype=types.INT16),
        fn.reinterpret(y, dtype=types.UINT8, shape=[-1, 4]),
        fn.expand_dims(x, axes=[4, 0], new_axis_names="AB"),
        fn.expand_dims(i, axes=[0]),
        fn.squeeze(x[:1], axis_names="H"),
        fn.squeeze(y[:, :1], axes=[1]),
        *(fn.per_frame(y), fn.per_frame(x, replace=True)),
        fn.stack(x, x[::-1], axis=-1, axis_name="S"),
        fn.stack(y, -y, y, axis=1),
        fn.stack(i, i + 1),
        fn.cat(x, x[:, :, :1], x[:, :, 1:1], axis_name="C"),
        fn.cat(y, y[:, 1:], axis=-1),
        fn.cat(x, x[1:]),
        *(x.shape(), y.shape(dtype=types.FLOAT, device=y.device), i.shape(), on(x[1:].shape()) * 2),
        fn.lookup_table(x & 7, keys=[0, 3, 5, 3], values=[1.5, 2, -7, 300], default_value=9, dtype=types.UINT8),
        fn.lookup_table(i, keys=[1], values=[0.25]),
        *(fn.reductions.min(x, axis_names="HW", keep_dims=True), fn.reductions.max(x, axes=[-2]), fn.reductions.sum(x)),
        *(fn.reductions.sum(x, axes=[0, 2], dtype=types.UINT8), fn.reductions.max(y, axes=[1]), fn.reductions.min(i)),
        *(fn.reductions.sum(x[1:1], axes=[0]), fn.reductions.min(x[1:1], axes=[0]), fn.reductions.sum(x, axes=[])),
        *(fn.experimental.equalize(x), fn.experimental.equalize(fn.reshape(x, layout="CHW")[:, :1])),
    ]


def conditionals(on: Place, image: Any, choice: Any) -> list[Any]:
    x = on(image)
    if choice < 3:
        if choice == 1 or not choice < 2:
            y, note = fn.flip(x), choice * 10
        elif choice < 0:  # No sample comes here.
            y, note = fn.flip(x[1:])[::2], choice // 2
        else:
            y, note = x[:, 1:], choice + 1
    elif choice > 3 and x.shape()[0] > 2:
        y, note = fn.cat(x, fn.reshape(x, layout="HWC")), 7
    else:
        y, note = x, choice
    z = y
    if note & 1:
        z = types.Constant(255, dtype=types.UINT8) - y
    if choice >= 0:
        z = z[::-1]
    return [z, y, note, fn.reductions.sum(z) + on(note)]


def tones(on: Place, image: Any, real: Any, amount: Any, taps: Any) -> list[Any]:
    x, y, kernel = on(image), on(real), on(taps)
    filtered = fn.experimental.filter
    turn = fn.transforms.rotation(angle=amount * 40, center=[3, 5])
    return [
        fn.brightness(x, brightness=amount, brightness_shift=-0.1),
        fn.contrast(x, contrast=amount, dtype=types.FLOAT),
        fn.contrast(y, contrast=1.5, contrast_center=amount),
        fn.brightness_contrast(y, brightness=0.7, brightness_shift=0.001, contrast=amount, dtype=types.INT16),
        *(fn.hue(x, hue=amount * 90), fn.saturation(y, saturation=amount), fn.hsv(y, hue=20, value=amount)),
        fn.color_twist(x, hue=-50, saturation=amount, brightness=1.2, contrast=0.6, dtype=types.FLOAT),
        *(filtered(x, kernel, border=border) for border in ("reflect_101", "reflect_1001", "clamp")),
        filtered(x, kernel, x[0, 0, 0], border="constant", anchor=[0, -1], dtype=types.FLOAT),
        filtered(y, kernel[:2, :2], mode="valid"),
        filtered(fn.transpose(x, perm=[2, 0, 1]), kernel),
        *(fn.reductions.mean(x, axis_names="HW"), fn.reductions.sum(y, axes=[1], keep_dims=True)),
        *(fn.reductions.mean_square(y), fn.reductions.rms(x, axes=[0])),
        turn,
        fn.transforms.rotation(angle=70, axis=fn.stack(amount, amount * 2, amount - 1)),
        fn.transforms.translation(turn, offset=[1, -2], reverse_order=True),
        fn.transforms.scale(turn, scale=[2], center=[1, 4]),
        fn.transforms.shear(angles=[10, -20], center=fn.stack(amount, amount)),
        fn.transforms.shear(shear=[1, 2, 3, 4, 5, 6]),
        fn.transforms.crop(from_start=[9, 1], from_end=[2, 5], to_end=[3], absolute=True),
        fn.transforms.combine(turn, fn.transforms.scale(scale=[2, 3]), fn.transforms.translation(offset=[4, 5])),
    ]


def every_augmentation() -> list[Any]:
    """Each has a fixed sign, which its magnitude's bin gives."""
    names = "shear_x shear_y translate_x translate_y rotate brightness contrast color sharpness posterize solarize"
    chosen = []
    for name in [*names.split(), "solarize_add", "invert", "equalize", "auto_contrast", "identity"]:
        each = getattr(augmentations, name)
        if each.randomly_negate:
            each = each.augmentation(randomly_negate=False, mag_range=(-each.mag_range[1], each.mag_range[1]))
        chosen.append(each)
    return chosen


def augmented(on: Place, image: Any, choice: Any, magnitude: Any) -> list[Any]:
    arguments = {"magnitude_bin": magnitude, "num_magnitude_bins": 11, "shape": image.shape()}
    return [select(every_augmentation(), choice, data=on(image), **arguments)]


def training(on_gpu: bool, policy: str, side: int) -> tuple[Any, Any]:
    """The pipeline that DALI's examples train EfficientNet with."""
    files, labels = fn.readers.file(name="Reader", file_root="images", random_shuffle=True, pad_last_batch=True)
    images = fn.decoders.image_random_crop(
        files,
        device="mixed" if on_gpu else "cpu",
        output_type=types.RGB,
        random_aspect_ratio=[0.75, 4 / 3],
        random_area=[0.08, 1.0],
    )
    images = fn.resize(images, size=[side, side], interp_type=types.INTERP_LINEAR, antialias=False)
    images = fn.flip(images, horizontal=fn.random.coin_flip(probability=0.5))
    if policy == "auto":
        images = auto_augment.auto_augment_image_net(images, shape=[side, side])
    elif policy == "trivial":
        images = trivial_augment.trivial_augment_wide(images, shape=[side, side])
    else:
        images = rand_augment.rand_augment(images, n=2, m=9, shape=[side, side])
    mean, deviation = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]) * 255
    normalized = fn.crop_mirror_normalize(
        images, dtype=types.FLOAT, output_layout="CHW", crop=(side, side), mean=mean.tolist(), std=deviation.tolist()
    )
    return normalized, labels


def measures(images: Any) -> Any:
    """Of each image: the means of its colours, of its squares and of its steps, and of its top row."""
    planes = [images[:, colour] for colour in range(3)]
    parts = [*planes, images**2, abs(np.diff(images)), images[:, :, 0]]
    return np.stack([part.reshape(len(images), -1).mean(axis=1, dtype=np.float64) for part in parts], axis=1)


def record_training() -> None:
    efficientnet = pipeline_def(
        training, batch_size=50, num_threads=2, device_id=None, seed=7, enable_conditionals=True
    )
    quantiles = {}
    for policy in ("auto", "trivial", "rand"):
        efficientnet(True, policy, 16).serialize(filename=f"efficientnet_{policy}_gpu.pb")
        pipeline = efficientnet(False, policy, 16)
        pipeline.serialize(filename=f"efficientnet_{policy}.pb")
        found = np.concatenate([measures(np.array(pipeline.run()[0].as_tensor())) for _ in range(800)])
        quantiles[policy] = np.quantile(found, np.arange(1, 20) / 20, axis=0).T.round(5).tolist()
    Path("efficientnet.json").write_text(json.dumps(quantiles) + "\n")
    efficientnet(True, "auto", 224).serialize(filename=str(FOLDER.parents[3] / "Benchmarks/efficientnet.pb"))


def write_picture() -> None:
    """Smooth, with noise on it, as a BMP."""
    rows, columns = np.indices((36, 48))
    pixels = np.dstack([4 * rows + 40, 3 * columns + 20, 120 + 80 * np.sin(rows / 5) * np.cos(columns / 7)])
    body = (pixels + RANDOM.uniform(0, 30, pixels.shape)).astype(np.uint8).tobytes()
    header = np.array([54 + len(body), 0, 54, 40, 48, 36, 24 << 16 | 1, 0, len(body), 0, 0, 0, 0], "<u4")
    Path("images/waves").mkdir(parents=True, exist_ok=True)
    Path("images/waves/waves.bmp").write_bytes(b"BM" + header.tobytes() + body)


def main() -> None:
    dali_trace.set_tracing(enabled=False)  # It would store this file's path.
    FOLDER.mkdir(exist_ok=True)
    os.chdir(FOLDER)
    shape_inputs = {
        "image": ("HWC", noise(np.uint8, (4, 5, 2), (2, 3, 4), (3, 2, 2))),
        "real": ("", noise(np.float32, (3, 4), (0, 2), (5, 2))),
        "index": ("", numbers(np.int64, 1, -2, 0)),
        "step": ("", numbers(np.int8, 2, -1, -3)),
        "extents": ("", numbers(np.int32, [5, 8], [-1, 3], [12, 1])),
    }
    record("shapes", shapes, shape_inputs)
    images = noise(np.uint8, *((2 + i % 3, 3, 2) for i in range(9)))
    choices = numbers(np.int32, 3, 0, 5, 1, 4, 2, 4, 0, 1)
    record("conditionals", conditionals, {"image": ("HWC", images), "choice": ("", choices)})
    tone_inputs = {
        "image": ("HWC", noise(np.uint8, (4, 5, 3), (1, 2, 3))),
        "real": ("HWC", noise(np.float32, (2, 3, 3), (3, 2, 3))),
        "amount": ("", numbers(np.float32, 0.4, 1.7)),
        "taps": ("", [taps / 900 for taps in noise(np.float32, (3, 3), (4, 5))]),
    }
    record("tones", tones, tone_inputs)
    count = 2 * len(every_augmentation())
    augment_inputs = {
        "image": ("HWC", [pixels // 2 + 40 for pixels in noise(np.uint8, *((7 + i % 3, 10, 3) for i in range(count)))]),
        "choice": ("", numbers(np.int32, *(i % (count // 2) for i in range(count)))),
        "magnitude": ("", numbers(np.int32, *(3 if i < count // 2 else 9 for i in range(count)))),
    }
    record("augmentations", augmented, augment_inputs)
    write_picture()
    record_training()


if __name__ == "__main__":
    main()
