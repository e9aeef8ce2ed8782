"""Writes Tests/Data/Pipeline/Arithmetic/cases.json: what DALI's arithmetic and Normalize make of small batches.

Needs nvidia-dali and numpy, and no GPU. A batch's bytes are in hexadecimal.
"""

import importlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

dali = importlib.import_module("nvidia.dali")

CASES = Path(__file__).resolve().parents[2] / "Tests/Data/Pipeline/Arithmetic/cases.json"
# In the order of DALI's codes.
TYPES = ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "?"]

EXACT = ["plus", "minus", "abs", "fabs", "floor", "ceil", "sqrt"]
ROUNDED = ["rsqrt", "cbrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan"]
HYPERBOLIC = ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"]
INTEGER_PAIRS = [("u1", "u1"), ("i1", "u1"), ("i4", "i4"), ("u4", "u2"), ("u8", "u8"), ("i8", "u8"), ("u8", "i2")]
REAL_PAIRS = [("f4", "f4"), ("u1", "f4"), ("f4", "f8")]

Batch = list[Any]
Case = dict[str, Any]
random = np.random.default_rng(7)


def values(dtype: str) -> Batch:
    """Small and large values. None is 0 or -1, since dividing by those can stop DALI."""
    if dtype == "?":
        return [random.random(8) < 0.5]
    if dtype.startswith("f"):
        return [random.permutation(np.r_[random.uniform(-1, 1, 3), random.uniform(-9, 9, 3), 2, np.nan]).astype(dtype)]
    limits = np.iinfo(dtype)
    small = np.array([2, 3, 7, -2 if limits.min else 5, -7 if limits.min else 1], dtype)
    large = np.array([limits.min + 1, limits.max, limits.max // 3], dtype)
    return [random.permutation(np.concatenate([small, large]))]


def stored(batch: Batch, layout: str = "") -> Case:
    return {
        "type": [np.dtype(name) for name in TYPES].index(batch[0].dtype),
        "shapes": [sample.shape for sample in batch],
        "layout": layout,
        "bytes": b"".join(sample.tobytes() for sample in batch).hex(),
    }


def case(operator: str, inputs: list[tuple[Batch, str]], tolerance: float, **arguments: Any) -> Case:
    def source(batch: Batch, layout: str = "") -> Any:
        return dali.fn.external_source(lambda: batch, layout=layout or None)

    tensors = {name: value for name, value in arguments.items() if isinstance(value, tuple)}
    fixed = {name: value for name, value in arguments.items() if name not in tensors}
    with dali.Pipeline(len(inputs[0][0]), 1, None) as pipeline:
        sources = {name: source(list(batch)) for name, batch in tensors.items()}
        pipeline.set_outputs(getattr(dali.ops, operator)(**fixed)(*itertools.starmap(source, inputs), **sources))
    (output,) = pipeline.run()
    return {
        "operator": operator,
        "arguments": {name: int(value) if name == "dtype" else value for name, value in fixed.items()},
        "perSample": {name: stored(list(batch)) for name, batch in tensors.items()},
        "inputs": list(itertools.starmap(stored, inputs)),
        "output": stored([np.array(sample) for sample in output], output.layout()),
        "tolerance": tolerance,
    }


def call(function: str, types: tuple[str, ...], tolerance: float = 0) -> Case:
    expression = f"{function}({' '.join(f'&{i}' for i in range(len(types)))})"
    return case("ArithmeticGenericOp", [(values(dtype), "") for dtype in types], tolerance, expression_desc=expression)


def function_cases() -> Iterator[Case]:
    for function, dtype in itertools.product(EXACT, ["u1", "i2", "i8", "f4"]):
        yield call(function, (dtype,))
    for function, dtype in itertools.product(ROUNDED + HYPERBOLIC, ["f4", "f8"]):
        yield call(function, (dtype,), 1e-6 if dtype == "f4" else 1e-14)
    for function in ["sub", "mul", "div", "fdiv", "mod", "min", "max", "eq", "neq", "lt", "leq", "gt", "geq"]:
        yield from (call(function, pair) for pair in INTEGER_PAIRS + REAL_PAIRS)
    for function in ["pow", "bitand", "bitor", "bitxor"]:
        yield from (call(function, pair) for pair in INTEGER_PAIRS)
    for function, pair in itertools.product(["pow", "fpow", "atan2"], REAL_PAIRS):
        yield call(function, pair, 1e-6)
    yield from (call(function, ("i1", "i1"), 1e-6) for function in ["fpow", "atan2"])
    yield from (call(function, ("?", "?")) for function in ["mul", "bitxor", "lt"])
    yield from (call("clamp", types) for types in [("f4", "i4", "f4"), ("i1", "u1", "u2"), ("u8", "u1", "u4")])
    for pair in itertools.combinations([dtype for dtype in TYPES if dtype != "f2"], 2):
        yield call("add", pair)


def operand_cases() -> Iterator[Case]:
    def run(expression: str, inputs: list[tuple[Batch, str]], **constants: Any) -> Case:
        return case("ArithmeticGenericOp", inputs, 0, expression_desc=expression, **constants)

    images = [random.integers(0, 256, shape).astype("u1") for shape in [(2, 2, 3), (1, 3, 3)]]
    for name in ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]:
        yield run(f"sub($0:{name} &0)", [(images, "HWC")], integer_constants=[-300])
    for name in ["float32", "float64"]:
        yield run(f"mul(&0 $0:{name})", [(images, "HWC")], real_constants=[0.1])
    yield run("clamp(&0 $0:int32 $0:float32)", [(images, "HWC")], integer_constants=[50], real_constants=[99.5])
    yield run("mul(&0 &0)", [(images, "HWC")])
    for shape, layout in [((), ""), ((3,), "C"), ((1, 1), "WC"), ((2, 1, 1, 1), "")]:
        yield run("sub(&1 &0)", [(images, "HWC"), ([random.random(shape).astype("f4") for _ in images], layout)])


def normalize_cases() -> Iterator[Case]:
    images = [random.integers(0, 256, shape).astype("u1") for shape in [(3, 4, 2), (2, 5, 2)]]

    def tensors(*shapes: tuple[int, ...]) -> tuple[Any, ...]:
        return tuple(np.array(random.uniform(20, 150, shape), "f4") for shape in shapes)

    arguments: list[dict[str, Any]] = [
        {},
        {"axes": [0, 2], "ddof": 1},
        {"axis_names": "W", "epsilon": 500.0, "scale": 2.0, "shift": -1.0},
        {"axis_names": "C", "ddof": 2, "shift": 3.0},
        {"axis_names": "C", "ddof": 2, "epsilon": 4.0},
        {"axis_names": "HW", "batch": True, "ddof": 1},
        {"batch": True, "mean": 100.0},
        {"axes": [1], "stddev": -20.0},
        {"mean": 100.0, "stddev": 30.0, "epsilon": 700.0},
        {"mean": tensors((1, 1, 2), (1, 1, 2))},
        {"mean": 7.0, "stddev": tensors((3, 1, 2), (2, 1, 2)), "axes": [1]},
        {"mean": tensors((1, 4, 1), (1, 5, 1)), "stddev": tensors((1, 4, 1), (1, 5, 1))},
    ]
    yield from (case("Normalize", [(images, "HWC")], 1e-5, **given) for given in arguments)
    for dtype in [dali.types.UINT8, dali.types.INT8, dali.types.INT16]:
        yield case("Normalize", [(images, "HWC")], 0, scale=120.0, shift=90.0, dtype=dtype)


def main() -> None:
    cases = [*function_cases(), *operand_cases(), *normalize_cases()]
    CASES.parent.mkdir(parents=True, exist_ok=True)
    CASES.write_text("[\n" + ",\n".join(json.dumps(each, separators=(",", ":")) for each in cases) + "\n]\n")


if __name__ == "__main__":
    main()
