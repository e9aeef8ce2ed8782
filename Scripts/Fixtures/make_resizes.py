"""Writes Tests/Data/Pipeline/Resize: what NVIDIA DALI 1.53 makes of some small images on the CPU.

Needs nvidia-dali and numpy. Each line of cases.txt has a name, the input's type, layout and shape, and the arguments.
Each line of crops.txt has an image's size, RandomResizedCrop's ranges and attempts, and then the mean and the deviation
of its windows' top, left, height and width.
"""

from pathlib import Path
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types

DATA = Path(__file__).resolve().parents[2] / "Tests/Data/Pipeline/Resize"
NEAREST, LINEAR, CUBIC, LANCZOS, TRIANGULAR, GAUSSIAN = range(6)
FLOAT = 9

Shape = tuple[int, ...]
Case = tuple[str, str, Shape, dict[str, Any]]


def image(shape: Shape = (23, 31, 3), kind: str = "uint8", layout: str = "HWC", **arguments: Any) -> Case:
    return kind, layout, shape, arguments


CASES = {
    "shorter": image(resize_shorter=16.0),
    "longer": image(resize_longer=40.0),
    "shorter_limited": image(resize_shorter=20.0, max_size=22.0),
    "x_alone": image(resize_x=17.5),
    "y_stretched": image(resize_y=11.0, mode="stretch"),
    "not_larger": image(size=[14.0, 14.0], mode="not_larger"),
    "not_smaller": image(size=[9.0, 20.0], mode="not_smaller", subpixel_scale=False),
    "limited_by_axis": image(size=[30.0, 30.0], max_size=[12.0, 19.0]),
    "negative_size": image(resize_x=-12.0, resize_y=-29.0),
    "aliased": image(size=[7.0, 9.0], antialias=False),
    "two_filters": image(size=[9.0, 44.0], min_filter=LANCZOS, mag_filter=NEAREST, interp_type=CUBIC),
    "region": image(size=[12.0, 15.0], roi_start=[2.5, 4.0], roi_end=[20.0, 13.25]),
    "region_flipped": image(resize_shorter=9.0, roi_start=[0.9, 0.8], roi_end=[0.1, 0.3], roi_relative=True),
    "region_outside": image(size=[12.0, 15.0], roi_start=[-6.0, -9.0], roi_end=[30.0, 45.0], interp_type=CUBIC),
    "region_thin": image(size=[4.0, 5.0], roi_start=[7.25, 3.0], roi_end=[7.25, 20.0]),
    "nearest_ties": image((70, 70, 1), size=[49.0, 21.0], interp_type=NEAREST),
    "nearest_drift": image((400, 2, 1), size=[1100.0, 3.0], interp_type=NEAREST),
    "nearest_region": image(
        (90, 90, 1), size=[35.0, 21.0], roi_start=[61.0, 47.0], roi_end=[81.0, 77.0], interp_type=0
    ),
    "planar": image((2, 19, 14), layout="CHW", size=[8.0, 21.0]),
    "frames": image((3, 12, 10, 2), layout="FHWC", resize_x=7.0),
    "planar_frames": image((2, 2, 9, 11), layout="CFHW", resize_y=13.0),
    "five_channels": image((11, 13, 5), size=[7.0, 16.0]),
    "int16": image(kind="int16", size=[13.0, 37.0], interp_type=CUBIC),
    "uint16": image(kind="uint16", size=[29.0, 11.0], interp_type=LANCZOS),
    "to_float": image(resize_shorter=10.0, dtype=FLOAT),
    "widest_filter": image((2, 9000, 1), "float32", size=[2.0, 1.0]),
    "volume": image((9, 11, 8, 2), layout="DHWC", size=[5.0, 14.0, 6.0]),
    "volume_by_depth": image((2, 6, 9, 7), layout="CDHW", resize_z=9.0, interp_type=NEAREST),
    # The names that start with "cropped" are ResizeCropMirror's.
    "cropped": image(resize_shorter=16.0, crop=[12.0, 14.0], mirror=1),
    "cropped_off_centre": image(size=[33.0, 17.0], crop_h=9.0, crop_w=11.0, crop_pos_x=0.9, crop_pos_y=0.2, mirror=2),
    "cropped_region": image(size=[20.0, 20.0], roi_start=[20.0, 4.0], roi_end=[2.5, 25.0], crop=[7.0, 8.0], mirror=3),
    "cropped_overhanging": image(size=[8.0, 9.0], crop=[13.0, 4.0], rounding="truncate", dtype=FLOAT),
    "cropped_planar": image((2, 19, 14), layout="CHW", resize_x=21.0, crop=[8.0, 9.0]),
    "cropped_volume": image((9, 11, 8, 2), layout="DHWC", size=[7.0, 14.0, 6.0], crop=[3.0, 5.0, 4.0], mirror=5),
    **{
        f"{name}_{way}": image((14, 17, 1), "float32", size=size, interp_type=code)
        for name, code in {"cubic": CUBIC, "lanczos": LANCZOS, "triangular": TRIANGULAR, "gaussian": GAUSSIAN}.items()
        for way, size in {"down": [5.0, 11.0], "up": [19.0, 34.0]}.items()
    },
}

CROPS = [
    ((30, 40), [0.08, 1.0], [0.75, 4 / 3], 10),
    ((10, 100), [0.08, 1.0], [0.75, 4 / 3], 10),
    ((9, 7), [0.08, 1.0], [0.25, 4.0], 10),
    ((30, 40), [0.3, 0.6], [0.5, 1.0], 1),
    ((100, 10), [0.5, 1.0], [0.75, 4 / 3], 10),
]


def noise(kind: str, shape: Shape) -> Any:
    """The tests make the same."""
    index = np.arange(1, np.prod(shape) + 1, dtype=np.uint32)
    bits = (index * index * np.uint32(2654435761) >> 16).astype(np.float64)
    values = {"uint8": bits // 256, "int16": bits - 32768, "uint16": bits, "float32": bits / 256}[kind]
    return values.astype(kind).reshape(shape)


def resized(operator: Any, kind: str, layout: str, shape: Shape, arguments: dict[str, Any]) -> Any:
    enums = dict.fromkeys(["interp_type", "min_filter", "mag_filter"], types.DALIInterpType)
    enums["dtype"] = types.DALIDataType
    typed = {name: enums[name](value) if name in enums else value for name, value in arguments.items()}
    with Pipeline(batch_size=1, num_threads=1, device_id=None) as pipeline:
        pipeline.set_outputs(operator(fn.external_source(lambda: [noise(kind, shape)], layout=layout), **typed))
    return np.array(pipeline.run()[0][0])


def windows(shape: Shape, area: list[float], aspect: list[float], attempts: int) -> Any:
    """Crops an image of its own coordinates, and enlarges it so that the corners survive."""
    batch = [np.ascontiguousarray(np.indices(shape, np.uint8).transpose(1, 2, 0))] * 1000
    with Pipeline(batch_size=len(batch), num_threads=1, device_id=None, seed=1) as pipeline:
        images = fn.external_source(lambda: batch, layout="HWC")
        ranges = {"random_area": area, "random_aspect_ratio": aspect, "num_attempts": attempts}
        pipeline.set_outputs(fn.random_resized_crop(images, size=shape, interp_type=types.INTERP_NN, **ranges))
    crops = np.concatenate([np.array(pipeline.run()[0].as_tensor()) for _ in range(40)])
    return np.hstack([crops[:, 0, 0], crops[:, -1, -1] - crops[:, 0, 0] + 1])


def spelled(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)


def write(folder: Path, cases: dict[str, Case]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "cases.txt").open("w") as listing:
        for name, (kind, layout, shape, arguments) in cases.items():
            operator = fn.resize_crop_mirror if name.startswith("cropped") else fn.resize
            np.save(folder / f"{name}.npy", resized(operator, kind, layout, shape, arguments))
            settings = (f"{key}={spelled(value)}" for key, value in arguments.items())
            print(name, kind, layout, spelled(shape), *settings, file=listing)


if __name__ == "__main__":
    write(DATA, CASES)
    with (DATA / "crops.txt").open("w") as statistics:
        for shape, area, aspect, attempts in CROPS:
            found = windows(shape, area, aspect, attempts)
            moments = np.stack([found.mean(0), found.std(0)], 1).round(3).ravel()
            print(*shape, *area, *aspect, attempts, *moments, file=statistics)
