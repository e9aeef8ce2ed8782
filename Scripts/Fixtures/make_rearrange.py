"""Records what DALI 1.53's CPU operators give for random arguments, in Tests/Data/Pipeline/Rearrange.

Each line of cases.txt is one batch: the operator, its input, its arguments, and the output's form and CRC-32. An input
takes its elements from its type's .npy file, round and round. Arguments that DALI refuses are drawn again.
"""

import argparse
import functools
import importlib
import random
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

dali = importlib.import_module("nvidia.dali")

# In the order of DALI's codes for them.
TYPES = ["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "fp16", "fp32", "fp64", "bool"]
IMAGE_LAYOUTS = ["HWC"] * 6 + ["CHW", "DHWC", "CDHW", "FHWC", "FCHW", "CFHW", "FDHWC", "FCDHW", "CFDHW"]
ENUMS = {
    "dtype": dali.types.DALIDataType,
    "interp_type": dali.types.DALIInterpType,
    "image_type": dali.types.DALIImageType,
    "output_type": dali.types.DALIImageType,
}
DATA = Path(__file__).parents[2] / "Tests/Data"
POOL_SIZE = 509
SAMPLES = 3

Shape = tuple[int, ...]


@dataclass
class Case:
    operator: str
    type: str = ""
    layout: str = ""
    shapes: list[Shape] = field(default_factory=list)
    fixed: dict[str, Any] = field(default_factory=dict)
    per_sample: dict[str, list[Any]] = field(default_factory=dict)
    per_frame: set[str] = field(default_factory=set)  # Those of per_sample that have a value for each frame.
    pool: str = ""  # In place of the type's.
    files: list[str] = field(default_factory=list)  # In place of shapes.
    more_inputs: list[list[NDArray[Any]]] = field(default_factory=list)

    def maybe(self, name: str, draw: Callable[[], Any], chance: float = 0.5, varies: bool = True) -> None:
        if random.random() >= chance:
            return
        if varies and random.random() < 0.4:
            self.per_sample[name] = [draw() for _ in range(SAMPLES)]
        else:
            self.fixed[name] = draw()


def make_pool(type_name: str) -> NDArray[Any]:
    """Values on both sides of every type's limits and of ties, and then ordinary ones."""
    dtype = np.dtype(type_name.replace("fp", "float"))
    powers = (0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64)
    edges = [sign * (2**power + step) for power in powers for step in (-1, 0, 1) for sign in (1, -1)]
    edges += [65519, 65520, 2**60 + 2**36 + 1]
    if dtype.kind == "b":
        return np.array([random.random() < 0.5 for _ in range(POOL_SIZE)])
    if dtype.kind == "f":
        reals = [*map(float, edges), -0.0, np.inf, -np.inf, 0.49999997, 0.5 - 2**-54, 2**-25, 3 * 2**-25, 1e-40]
        reals += [whole + 0.5 for whole in (-32769, -129, -128, -3, -2, -1, 0, 1, 2, 126, 127, 254, 255, 65534)]
        with np.errstate(over="ignore"):
            return np.array(reals + [random.uniform(-300, 300) for _ in range(POOL_SIZE - len(reals))]).astype(dtype)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    edges = [edge for edge in edges if low <= edge <= high]
    return np.array(edges + [random.randint(low, high) for _ in range(POOL_SIZE - len(edges))], dtype)


def draw_real(low: float, high: float) -> float:
    return round(random.uniform(low, high), 2)


def draw_images(operator: str, types: list[str]) -> Case:
    layout = random.choice(IMAGE_LAYOUTS)
    channels = random.choice([1, 2, 3, 3, 3, 3, 4, 5])
    limits = {"F": (1, 3), "D": (1, 4), "H": (4, 20), "W": (10, 60), "C": (channels, channels)}
    shapes = [tuple(random.randint(*limits[letter]) for letter in layout) for _ in range(SAMPLES)]
    return Case(operator, random.choice(types), layout, shapes)


def draw_tensors(operator: str) -> Case:
    rank = random.randint(1, 5)
    largest = [300, 70, 20, 8, 5][rank - 1]
    shapes = [tuple(random.randint(0, largest) for _ in range(rank)) for _ in range(SAMPLES)]
    return Case(operator, random.choice(TYPES), random.choice(["", "FDHWC"[-rank:]]), shapes)


def draw_crop(operator: str = "crop") -> Case:
    case = draw_images(operator, TYPES + ["uint8"] * 10)
    channels = case.shapes[0][case.layout.index("C")]
    limits = {"crop_d": 4, "crop_h": 12, "crop_w": 40}
    names = list(limits)[random.randint(0, 1) :]
    if random.random() < 0.5:
        case.maybe("crop", lambda: [draw_real(0, limits[name]) for name in names], 0.8)
    else:
        for name in names:
            case.maybe(name, lambda limit=limits[name]: draw_real(0, limit), 1)  # type: ignore[misc]
    for axis in "xyz":
        case.maybe(f"crop_pos_{axis}", lambda: random.randint(0, 10) / 10)
    case.maybe("rounding", lambda: random.choice(["round", "truncate"]), varies=False)
    case.maybe("out_of_bounds_policy", lambda: random.choice(["error", "pad", "trim_to_shape"]), 0.8, varies=False)
    case.maybe("fill_values", lambda: [draw_real(-9, 300) for _ in range(random.choice([1, channels]))], varies=False)
    case.maybe("dtype", lambda: TYPES.index(random.choice(["fp32", "fp16", "fp16", "uint8", "int8"])), varies=False)

    # DALI's Crop clamps what overflows the output's type, except in some samples that it pads.
    if operator == "crop" and case.fixed.get("out_of_bounds_policy") == "pad" and "dtype" in case.fixed:
        case.type = "uint8"
    return case


def draw_crop_mirror_normalize() -> Case:
    case = draw_crop("crop_mirror_normalize")
    channels = case.shapes[0][case.layout.index("C")]
    means, deviations = random.choices([1, channels], k=2)
    case.maybe("mean", lambda: [draw_real(0, 200) for _ in range(means)], 0.8)
    case.maybe("std", lambda: [draw_real(0.5, 70) for _ in range(deviations)], 0.8)
    case.maybe("mirror", lambda: random.randint(0, 2), 0.8)
    case.maybe("scale", lambda: draw_real(1, 64), 0.3, varies=False)
    case.maybe("shift", lambda: draw_real(-9, 128), 0.3, varies=False)
    case.maybe("pad_output", lambda: True, 0.4, varies=False)
    shuffled = "".join(random.sample(case.layout, len(case.layout)))
    case.maybe("output_layout", lambda: random.choice(["", shuffled]), 0.6, varies=False)

    # DALI goes wrong when it pads and only some lists are per channel: it zeroes channels, or reads past a list's end.
    given = {**case.fixed, **{name: values[0] for name, values in case.per_sample.items()}}
    statistics = max(len(given.get("mean", [])), len(given.get("std", [])))
    fills = len(given.get("fill_values", [0]))
    if given.get("out_of_bounds_policy") == "pad":
        normalizes = given.keys() & {"mean", "std", "scale", "shift"}
        if (normalizes and fills > max(statistics, 1)) or (channels > 4 and fills < statistics):
            return draw_crop_mirror_normalize()
    return case


def draw_flip() -> Case:
    case = draw_images("flip", TYPES)
    case.layout = random.choice([case.layout] * 3 + [""])
    for name in ("horizontal", "vertical", "depthwise"):
        case.maybe(name, lambda: random.randint(0, 1))
    return case


def draw_transpose() -> Case:
    case = draw_tensors("transpose")
    rank = len(case.shapes[0])
    case.maybe("perm", lambda: random.sample(range(rank), rank), 0.9, varies=False)
    case.maybe("transpose_layout", lambda: random.random() < 0.5, varies=False)
    case.maybe("output_layout", lambda: "ABCDE"[:rank], 0.2, varies=False)
    return case


def draw_pad() -> Case:
    case = draw_tensors("pad")
    rank = len(case.shapes[0])
    count = random.choice([rank, random.randint(1, rank)])
    if case.layout and random.random() < 0.5:
        case.fixed["axis_names"] = "".join(random.sample(case.layout, count))
    else:
        case.maybe("axes", lambda: [axis - random.choice([0, rank]) for axis in random.sample(range(rank), count)], 0.8)
    extents, multiples = random.choices([1, count], k=2)
    case.maybe("shape", lambda: [random.randint(-1, 12) for _ in range(extents)])
    case.maybe("align", lambda: [random.randint(1, 5) for _ in range(multiples)])
    case.maybe("fill_value", lambda: draw_real(0 if case.type[0] == "u" else -100, 300), 0.8)
    return case


def draw_constant() -> Case:
    case = Case("constant")
    shape = [random.randint(1, 3) for _ in range(random.randint(0, 3))]
    count = random.choice([1, int(np.prod(shape))])
    if random.random() < 0.5:
        case.fixed["fdata"] = [random.randint(-600, 600) / 2 for _ in range(count)]
    else:
        case.fixed["idata"] = [random.randint(-70000, 70000) for _ in range(count)]
    case.maybe("shape", lambda: shape, 0.8, varies=False)
    case.maybe("layout", lambda: "HWC"[: len(shape)], varies=False)
    case.maybe("dtype", lambda: random.randrange(len(TYPES)), varies=False)
    return case


def run(case: Case, pools: dict[str, NDArray[Any]]) -> tuple[list[NDArray[Any]], str]:
    def source(samples: list[NDArray[Any]], layout: str = "") -> Any:
        return dali.fn.external_source(source=lambda: samples, layout=layout or None)

    pipeline = dali.Pipeline(batch_size=SAMPLES, num_threads=1, device_id=None, prefetch_queue_depth=1)
    with pipeline:
        inputs = []
        if case.shapes:
            pool = pools[case.pool or case.type]
            inputs.append(source([np.resize(pool, shape) for shape in case.shapes], case.layout))
        if case.files:
            inputs.append(source([np.fromfile(DATA / name, np.uint8) for name in case.files]))
        inputs += map(source, case.more_inputs)
        arguments = {"device": "cpu", **case.fixed}
        arguments |= {name: enum(arguments[name]) for name, enum in ENUMS.items() if name in arguments}
        for name, values in case.per_sample.items():
            kind = np.float32 if np.array(values[0]).dtype.kind == "f" else np.int32
            arguments[name] = source([np.array(value, kind) for value in values])
            if name in case.per_frame:
                arguments[name] = dali.fn.per_frame(arguments[name])
        operator: Any = functools.reduce(getattr, case.operator.split("."), dali.fn)
        pipeline.set_outputs(operator(*inputs, **arguments))
    (output,) = pipeline.run()
    return [np.array(output[i]) for i in range(SAMPLES)], output.layout()


def describe(case: Case, samples: list[NDArray[Any]], layout: str) -> str:
    def listed(values: Any) -> str:
        return "[" + ",".join(str(value + 0) for value in np.ravel(values).tolist()) + "]"

    def form(type_name: str, layout: str, shapes: list[Shape]) -> str:
        return f'{type_name} "{layout}" ' + " ".join(map(listed, shapes))

    def name_of(array: NDArray[Any]) -> str:
        return array.dtype.name.replace("float", "fp")

    *modules, operator = case.operator.split(".")
    fields = ["__".join([*modules, operator.title().replace("_", "")])]
    if case.pool:
        fields.append(f"pool {case.pool}")
    if case.files:
        fields.append("files " + " ".join(case.files))
    if case.shapes:
        fields.append("input " + form(case.type, case.layout, case.shapes))
    fields += [f"values {name_of(batch[0])} " + " ".join(map(listed, batch)) for batch in case.more_inputs]
    for name, value in case.fixed.items():
        fields.append(f'text {name} "{value}"' if isinstance(value, str) else f"all {name} {listed(value)}")
    fields += [f"each {name} " + " ".join(map(listed, values)) for name, values in case.per_sample.items()]
    fields.append("output " + form(name_of(samples[0]), layout, [s.shape for s in samples]))
    fields.append(f"crc {zlib.crc32(b''.join(sample.tobytes() for sample in samples))}")
    return "  ".join(fields)


def record(draw: Callable[[], Case], count: int, pools: dict[str, NDArray[Any]]) -> list[str]:
    lines: list[str] = []
    while len(lines) < count:
        case = draw()
        try:
            samples, layout = run(case, pools)
        except (RuntimeError, ValueError):
            continue
        # A JPEG's chroma in a very narrow crop is not what DALI gives for the whole image.
        if "decoders" not in case.operator or all(min(sample.shape[:2]) >= 3 for sample in samples):
            lines.append(describe(case, samples, layout))
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=DATA / "Pipeline/Rearrange")
    parser.add_argument("--cases", type=int, default=30, help="for each of the lesser operators")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    random.seed(1)

    pools = {name: make_pool(name) for name in TYPES}
    for name, pool in pools.items():
        np.save(options.output / f"{name}.npy", pool)
    casts = [Case("cast", name, "", [(POOL_SIZE,), (0,), (3,)], {"dtype": to}) for name in TYPES for to in range(12)]
    lines = [describe(case, *run(case, pools)) for case in casts]
    draws: list[Callable[[], Case]] = [draw_crop, draw_flip, draw_transpose, draw_pad, draw_constant, draw_crop]
    for draw in draws + [draw_crop_mirror_normalize] * 4:
        lines += record(draw, options.cases, pools)
    (options.output / "cases.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
