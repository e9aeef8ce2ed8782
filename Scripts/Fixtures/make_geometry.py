"""Records what DALI 1.53's slices, warps, colour spaces and cropping decoders give for random arguments.

It writes Tests/Data/Pipeline/Rearrange/geometry.txt, in the form that make_rearrange.py describes, and needs that
script's .npy files. DALI's experimental decoders need the folder of nvidia-nvimgcodec-cu13 on LD_LIBRARY_PATH.
"""

import argparse
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from make_rearrange import DATA, POOL_SIZE, SAMPLES, TYPES, Case, draw_images, draw_real, draw_tensors, record

FOLDER = DATA / "Pipeline/Rearrange"
RGB, BGR, GRAY, YCBCR, ANY_DATA = range(5)
COLOURED = [f"Pipeline/Decoder/{name}.jpg" for name in ("411", "420", "422", "440", "444", "progressive", "restarts")]
COLOURED += [f"Pipeline/Decoder/{name}.png" for name in ("interlaced", "palette4", "rgb8", "rgba8")]
TURNED = [f"Vision/exif{code}.jpg" for code in range(1, 9)]
OTHERS = [f"Pipeline/Decoder/{name}" for name in ("grey.jpg", "grey8.png", "cmyk.jpg")]


def draw_bounds(case: Case, rank: int, largest: int, overhang: float) -> None:
    """The arguments or inputs that Slice and the slicing decoder share."""
    count = random.randint(1, rank)
    choice = random.random()
    if choice < 0.3 and case.layout:
        case.fixed["axis_names"] = "".join(random.sample(case.layout[:rank], count))
    elif choice < 0.8:
        case.maybe("axes", lambda: [axis - random.choice([0, rank]) for axis in random.sample(range(rank), count)], 1)
    else:
        count = 2

    def relative(low: float, high: float) -> Callable[[], list[float]]:
        return lambda: [random.randint(round(low * 20), round(high * 20)) / 20 for _ in range(count)]

    def whole(low: float, high: float) -> Callable[[], list[int]]:
        return lambda: [random.randint(round(low * largest), round(high * largest)) for _ in range(count)]

    starts, ends, shapes = (-overhang, 0.4), (0.4, 1 + overhang), (0, 0.6 + overhang)
    if random.random() < 0.6:
        for ranges in ({"start": starts}, {"end": ends, "shape": shapes}):
            name = random.choice(list(ranges))
            is_relative = random.random() < 0.5
            case.maybe("rel_" * is_relative + name, (relative if is_relative else whole)(*ranges[name]), 0.85)
        return
    kind = random.choice([np.float32, np.float32, np.int32, np.int64])
    for name, limits in {"normalized_anchor": starts, "normalized_shape": shapes}.items():
        case.maybe(name, lambda: random.random() < 0.3, varies=False)
        unit = 1 if kind is np.float32 and case.fixed.get(name, True) else largest
        case.more_inputs.append([(np.array(relative(*limits)()) * unit).astype(kind) for _ in range(SAMPLES)])


def draw_slice() -> Case:
    case = draw_images("slice", TYPES + ["uint8"] * 10) if random.random() < 0.6 else draw_tensors("slice")
    policy = random.choice(["error", "pad", "pad", "trim_to_shape"])
    case.fixed["out_of_bounds_policy"] = policy
    draw_bounds(case, len(case.shapes[0]), 6, 0 if policy == "error" else 0.4)
    # DALI hangs if the fill values do not suit the output's channels.
    counts = {shape[case.layout.find("C")] for shape in case.shapes}
    channels = max(counts) if len(counts) == 1 and "C" not in case.fixed.get("axis_names", "C") else 1
    case.maybe("fill_values", lambda: [draw_real(0, 300) for _ in range(channels)], 0.7, varies=False)
    # DALI clamps what overflows the output's type, except in some samples that it pads.
    if policy != "pad" or case.type == "uint8":
        case.maybe("dtype", lambda: TYPES.index(random.choice(["fp32", "fp16", "uint8"])), 0.3, varies=False)
    return case


def draw_paste() -> Case:
    channels = random.choice([1, 3, 3, 4])
    shapes = [(random.randint(1, 20), random.randint(1, 60), channels) for _ in range(SAMPLES)]
    case = Case("paste", "uint8", random.choice(["HWC", ""]), list(shapes), {"n_channels": channels})
    case.fixed["fill_value"] = [random.randint(0, 255) for _ in range(random.choice([1, channels]))]
    case.maybe("ratio", lambda: random.randint(10, 30) / 10, 1)
    case.maybe("min_canvas_size", lambda: draw_real(0, 70))
    for axis in "xy":
        case.maybe(f"paste_{axis}", lambda: random.randint(0, 10) / 10)
    return case


def draw_frames(operator: str, channels: int) -> Case:
    layout = random.choice(["HWC"] * 4 + ["FHWC", "DHWC", "FDHWC"])
    widest = random.choice([40, 40, 600])
    limits = {"F": (2, 3), "D": (1, 5), "H": (1, 20), "W": (1, widest), "C": (channels, channels)}
    shapes = [tuple(random.randint(*limits[letter]) for letter in layout) for _ in range(SAMPLES)]
    return Case(operator, "uint8", layout if "D" in layout else random.choice([layout, ""]), shapes)


def draw_colour_space() -> Case:
    before, after = random.sample(range(4), 2)
    case = draw_frames("color_space_conversion", 1 if before == GRAY else 3)
    case.fixed = {"image_type": before, "output_type": after}
    return case


def draw_warp(operator: str) -> tuple[Case, int]:
    case = draw_frames(operator, random.choice([1, 2, 3, 3, 3, 5]))
    rank = 3 if "D" in case.layout else 2
    case.type = random.choice(["uint8", "uint8", "int16", "int32", "fp32"])
    case.pool = "finite" if case.type == "fp32" else ""
    outputs = ["uint8", "int16", "int32"] if case.type == "fp32" else ["fp32"]
    case.maybe("dtype", lambda: TYPES.index(random.choice(outputs)), 0.4, varies=False)
    case.maybe("interp_type", lambda: random.randint(0, 1), 0.7, varies=False)
    case.maybe("fill_value", lambda: draw_real(-9, 300), varies=False)
    case.maybe("size", lambda: [draw_real(1, limit) for limit in (6, 30, random.choice([30, 600]))[-rank:]], 0.4)
    return case, rank


def vary_by_frame(case: Case, name: str, draw: Callable[[], Any], rank: int) -> None:
    if len(case.shapes[0]) == rank + 2 and random.random() < 0.6:
        case.per_sample[name] = [[draw() for _ in range(shape[0])] for shape in case.shapes]
        case.per_frame.add(name)
    else:
        case.maybe(name, draw, 1)


def draw_warp_affine() -> Case:
    case, rank = draw_warp("warp_affine")

    def draw_matrix() -> list[list[float]]:
        """Tenths land on the borders of pixels, where rounding decides."""
        linear = [[(10 * (i == j) + random.randint(-4, 4)) / 10 for j in range(rank)] for i in range(rank)]
        return [[*row, random.randint(-8, 8) / 2] for row in linear]

    if random.random() < 0.3:
        case.more_inputs = [[np.array(draw_matrix(), np.float32) for _ in range(SAMPLES)]]
    else:
        vary_by_frame(case, "matrix", draw_matrix, rank)
    if "matrix" in case.fixed:
        case.fixed["matrix"] = np.ravel(case.fixed["matrix"]).tolist()
    if rank == 2:  # Keel's inverse of a volume's matrix can differ in its last bits.
        case.maybe("inverse_map", lambda: random.random() < 0.3, varies=False)
    return case


def draw_rotate() -> Case:
    case, rank = draw_warp("rotate")
    if "size" not in case.fixed | case.per_sample and rank == 3:
        case.shapes = [(*shape[:-2], shape[-2] % 40 + 1, shape[-1]) for shape in case.shapes]
    vary_by_frame(case, "angle", lambda: random.choice([draw_real(-400, 400), 15.0 * random.randint(-24, 24)]), rank)
    if rank == 3:
        vary_by_frame(case, "axis", lambda: [random.choice([0.0, draw_real(-2, 2)]), 0.5, draw_real(-2, 2)], rank)
    case.maybe("keep_size", lambda: True, 0.3, varies=False)
    return case


def draw_files(operator: str) -> Case:
    case = Case(random.choice(["", "experimental."]) + operator)
    case.files = random.choices(COLOURED + TURNED + OTHERS, k=SAMPLES)
    if case.operator.startswith("experimental"):
        case.maybe("adjust_orientation", lambda: random.random() < 0.5, 0.3, varies=False)
    return case


def draw_peek() -> Case:
    case = draw_files("peek_image_shape")
    case.maybe("dtype", lambda: TYPES.index(random.choice(["int32", "uint64", "fp32", "fp64"])), varies=False)
    # As stored, a CMYK file has four channels for DALI's experimental operators alone.
    if case.operator.startswith("experimental") and OTHERS[-1] not in case.files:
        case.maybe("image_type", lambda: random.randint(RGB, ANY_DATA), varies=False)
    return case


def draw_decoder() -> Case:
    case = draw_files("decoders.image" + random.choice(["", "_crop", "_crop", "_slice", "_slice"]))
    # DALI overruns its memory for the other colour spaces of some files.
    spaces = [RGB, BGR, GRAY] if set(case.files) & {*OTHERS, COLOURED[-1]} else [RGB, BGR, GRAY, YCBCR]
    case.maybe("output_type", lambda: random.choice(spaces), varies=False)
    if case.operator.startswith("experimental") and case.fixed.get("output_type", RGB) in (RGB, BGR):
        kinds = ["fp32", "int8", "uint16", "int16", "int32", "uint32"]
        case.maybe("dtype", lambda: TYPES.index(random.choice(kinds)), 0.3, varies=False)
    if case.operator.endswith("slice"):
        case.layout = "HW"
        draw_bounds(case, 2, 15, 0)
    if case.operator.endswith("crop"):
        case.maybe("crop", lambda: [draw_real(3, 15), draw_real(3, 15)], 0.9)
        case.maybe("rounding", lambda: "truncate", 0.3, varies=False)
        for axis in "xy":
            case.maybe(f"crop_pos_{axis}", lambda: random.randint(0, 10) / 10, 0.8)
    return case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=15, help="for each of the lesser operators")
    cases = parser.parse_args().cases
    random.seed(1)

    pools = {name: np.load(FOLDER / f"{name}.npy") for name in TYPES}
    pools["finite"] = np.array([random.uniform(-300, 300) for _ in range(POOL_SIZE)], np.float32)
    np.save(FOLDER / "finite.npy", pools["finite"])
    shares = {draw_slice: 4, draw_paste: 1, draw_colour_space: 2, draw_warp_affine: 3, draw_rotate: 3}
    shares |= {draw_peek: 1, draw_decoder: 3}
    lines = [line for draw, share in shares.items() for line in record(draw, share * cases, pools)]
    (FOLDER / "geometry.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
