"""Networks of one's own, against NumPy in float64."""

import json
import math
import re
import struct
from concurrent.futures import ThreadPoolExecutor

import keel
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import DEVICES, ROOT

random = np.random.default_rng(1)
X = random.normal(size=(2, 6, 4, 3)).astype(np.float32).astype(np.float64)
IDS = np.array([4, 0, 4])
STORED = {
    name: random.uniform(0.5, 1.5, shape).astype(np.float32)
    for name, shape in {
        "fc.weight": (5, 3),
        "fc.bias": (5,),
        "conv.weight": (3, 3, 3, 1),
        "table.weight": (5, 2),
        "norm.weight": (3,),
        "norm.bias": (3,),
        "norm.running_mean": (3,),
        "norm.running_var": (3,),
        "sinks": (1,),
        "moe.gate_up_proj": (3, 4, 3),
        "moe.down_proj": (3, 3, 2),
        "delta.conv1d.weight": (7, 1, 2),
        "delta.A_log": (1,),
        "delta.dt_bias": (1,),
        "delta.norm.weight": (3,),
    }.items()
}
erf = np.vectorize(math.erf)


def windows(x, size, stride):
    return sliding_window_view(x, size, (1, 2))[:, :: stride[0], :: stride[1]]


def batch_norm(x):
    centred = (x - STORED["norm.running_mean"]) / np.sqrt(STORED["norm.running_var"] + 0.1)
    return centred * STORED["norm.weight"] + STORED["norm.bias"]


def convolved(x):
    padded = np.pad(x, ((0, 0), (1, 1), (0, 0), (0, 0)))
    return np.einsum("nhwcij,fcij->nhwf", windows(padded, (3, 1), (1, 1)), STORED["conv.weight"])


def root_mean_square(x):
    return np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def cross_entropy(logits, targets):
    return -np.log(softmax(logits)[np.arange(len(targets)), targets]).mean()


def delta_rule(qkvz, rates):
    def silu(x):
        return x / (1 + np.exp(-x))

    pairs = sliding_window_view(np.pad(qkvz[:, :7], ((1, 0), (0, 0))), 2, 0)
    mixed = silu((pairs * STORED["delta.conv1d.weight"][:, 0]).sum(-1))
    state, reads = np.zeros((2, 3)), []
    for row, (b, a) in zip(mixed, rates, strict=True):
        q, k = (x / np.sqrt(x @ x + 1e-6) for x in (row[:2], row[2:4]))
        state *= np.exp(-np.exp(STORED["delta.A_log"]) * np.logaddexp(0, a + STORED["delta.dt_bias"]))
        state += np.outer(k, (row[4:] - k @ state) / (1 + np.exp(-b)))
        reads.append(q @ state / np.sqrt(2))
    return reads / root_mean_square(np.array(reads)) * STORED["delta.norm.weight"] * silu(qkvz[:, 7:])


def mixed(x, scores):
    gate, up = np.split(np.einsum("...i,eoi->...eo", x, STORED["moe.gate_up_proj"]), 2, -1)
    results = np.einsum("...ei,eoi->...eo", gate / (1 + np.exp(-gate)) * up, STORED["moe.down_proj"])
    shares = softmax(np.where(scores > scores.min(-1, keepdims=True), scores, -np.inf))
    return np.einsum("...e,...eo->...o", shares, results)


def attended(qkv, window):
    queries, keys, values = np.split(qkv, 3, -1)
    rows = np.arange(len(qkv))
    behind = np.subtract.outer(rows, rows)

    def rotated(x):  # Of the two pairs in the first four elements, only the first turns.
        turned = (x[:, 0] + 1j * x[:, 2]) * np.exp(1j * rows)
        return np.column_stack([turned.real, x[:, 1], turned.imag, x[:, 3:]])

    scores = 0.5 * np.tanh(0.25 * rotated(queries) @ rotated(keys).T / 0.5)
    scores = np.where((behind >= 0) & (behind < window), scores, -np.inf)
    return softmax(np.column_stack([scores, np.repeat(STORED["sinks"], len(qkv))]))[:, :-1] @ values


ARITHMETIC = ["add", "subtract", "multiply", "divide"]
COMPARISONS = ["equal", "not_equal", "less", "less_or_equal", "greater", "greater_or_equal"]
CENTRED = X - X.mean(-1, keepdims=True)
CUBIC = np.sqrt(2 / np.pi) * (X + 0.044715 * X**3)

# For each operation, its inputs, its options and its result.
CASES = {
    **{
        name: ([X], {}, getattr(np, name)(X)) for name in ["abs", "sign", "floor", "round", "exp", "sin", "cos", "tanh"]
    },
    **{name: ([X * X], {}, getattr(np, name)(X * X)) for name in ["sqrt", "log"]},
    "negate": ([X], {}, -X),
    "rsqrt": ([X * X], {}, 1 / abs(X)),
    "erf": ([X], {}, erf(X)),
    "sigmoid": ([X], {}, 1 / (1 + np.exp(-X))),
    "relu": ([X], {}, np.maximum(X, 0)),
    "gelu": ([X], {}, X * (1 + erf(X / np.sqrt(2))) / 2),
    "gelu_tanh": ([X], {}, X * (1 + np.tanh(CUBIC)) / 2),
    "silu": ([X], {}, X / (1 + np.exp(-X))),
    **{name: ([X, X[0]], {}, getattr(np, name.replace("_or", ""))(X, X[0])) for name in ARITHMETIC + COMPARISONS},
    "power": ([X, 3], {}, X**3),
    "min": ([X, 0.25], {}, np.minimum(X, 0.25)),
    "max": ([0.25, X], {}, np.maximum(X, 0.25)),
    "where": ([np.floor(X), X, -np.inf], {}, np.where(np.floor(X), X, -np.inf)),
    "cast": ([X], {"dtype": np.int32}, X.astype(np.int32)),
    "reshape": ([X], {"shape": (12, 12)}, X.reshape(12, 12)),
    "transpose": ([X], {"order": np.array([3, 0, 2, 1])}, X.transpose(3, 0, 2, 1)),
    "slice": ([X], {"axis": 1, "first": 2, "count": 3}, X[:, 2:5]),
    "concatenate": ([X, X[..., :1], X], {"axis": -1}, np.concatenate([X, X[..., :1], X], -1)),
    "broadcast": ([X[0]], {"shape": X.shape}, np.broadcast_to(X[0], X.shape)),
    "reduce_sum": ([X], {}, X.sum()),
    "reduce_mean": ([X], {"axes": (0, 2), "keep_axes": True}, X.mean((0, 2), keepdims=True)),
    "reduce_min": ([X], {"axes": -1}, X.min(-1)),
    "reduce_max": ([X], {"axes": [1]}, X.max(1)),
    "arg_max": ([X], {"axis": 1}, X.argmax(1)),
    "top_k": ([X], {"k": 2}, (-np.sort(-X)[..., :2], np.argsort(-X)[..., :2])),
    "batched_matmul": ([X, X[0]], {"transpose_b": True}, X @ X[0].swapaxes(1, 2)),
    "softmax": ([X], {}, softmax(X)),
    "pick_rows": ([X[0, :, 0], IDS], {}, X[0, IDS, 0]),
    "embedding": ([IDS], {"name": "table", "entries": 5, "width": 2}, STORED["table.weight"][IDS]),
    "linear": (
        [X],
        {"name": "fc", "features": 5, "activation": "tanh"},
        np.tanh(X @ STORED["fc.weight"].T + STORED["fc.bias"]),
    ),
    "layer_norm": (
        [X],
        {"name": "norm"},
        CENTRED / root_mean_square(CENTRED) * STORED["norm.weight"] + STORED["norm.bias"],
    ),
    "rms_norm": ([X], {"name": "norm"}, X / root_mean_square(X) * STORED["norm.weight"]),
    "convolution": (
        [X, -X],
        {
            "name": "conv",
            "features": 3,
            "size": (3, 1),
            "padding": (1, 0),
            "bias": False,
            "batch_norm": "norm",
            "epsilon": 0.1,
            "activation": "relu",
        },
        np.maximum(batch_norm(convolved(X)) - X, 0),
    ),
    "batch_norm": ([X], {"name": "norm", "epsilon": 0.1}, batch_norm(X)),
    "max_pool": ([X], {}, windows(X, (2, 2), (2, 2)).max((4, 5))),
    "average_pool": ([X], {"size": 3, "stride": (2, 1)}, windows(X, (3, 3), (2, 1)).mean((4, 5))),
    "global_pool": ([X], {"pooling": "max"}, X.max((1, 2))),
    "causal_attention": (
        [X.reshape(6, 24), np.arange(6), np.array([0, 6])],
        {"heads": 1, "head_size": 8, "scale": 0.25, "window": 3, "soft_cap": 0.5, "sinks": "sinks"}
        | {"rotary_theta": 100, "rotary_width": 4, "rotary_share": 0.5},
        attended(X.reshape(6, 24), 3),
    ),
    "gated_delta_net": (
        [X.reshape(12, 12)[:, :10].copy(), X.reshape(12, 12)[:, 10:].copy(), np.array([0, 12])],
        {"name": "delta", "key_heads": 1, "value_heads": 1, "key_size": 2, "value_size": 3, "taps": 2, "epsilon": 1e-5},
        delta_rule(*np.split(X.reshape(12, 12), [10], 1)),
    ),
    "mixture_of_experts": ([X, -X], {"name": "moe", "chosen": 2, "width": 2}, mixed(X, -X)),
    "stop_gradient": ([X], {}, X),
    "dropout": ([X], {"name": "drop", "rate": 0.5}, X),
    "cross_entropy": ([X.reshape(3, 48), IDS], {}, cross_entropy(X.reshape(3, 48), IDS)),
    "linear_cross_entropy": (
        [X[0, 0, :3], IDS],
        {"name": "fc", "features": 5},
        cross_entropy(X[0, 0, :3] @ STORED["fc.weight"].T + STORED["fc.bias"], IDS),
    ),
    "squared_error": ([X[0], X[1], np.array(8.0)], {}, ((X[0] - X[1]) ** 2).sum() / 8),
    "binary_cross_entropy": ([X, np.full_like(X, 0.25)], {}, (np.logaddexp(0, X) - X / 4).mean()),
}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    header, data = {}, b""
    for name, array in STORED.items():
        header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": [len(data), len(data) + array.nbytes]}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


@pytest.mark.parametrize("device", DEVICES)
def test_every_operation_gives_what_numpy_does(device, weights):
    graph, arrays, expected = keel.Graph(device), {}, {}

    def operand(given):
        if not isinstance(given, np.ndarray):
            return given
        name = f"x{len(arrays)}"
        arrays[name] = given
        return graph.input(name, given.shape, "int32" if given.dtype.kind == "i" else np.float32)

    for operation, (inputs, options, exact) in CASES.items():
        results = graph.add(operation, *map(operand, inputs), **options)
        if operation == "dropout":  # Outside training it gives back its input, which cannot be an output too.
            results = results + 0
        for i, pair in enumerate(zip(results, exact, strict=True) if operation == "top_k" else [(results, exact)]):
            graph.output(f"{operation} {i}", pair[0])
            expected[f"{operation} {i}"] = pair[1]

    network = keel.Network(graph, weights)
    assert network.footprint == graph.footprint
    for name, found in network.run(**arrays).items():
        assert found.shape == expected[name].shape, name
        np.testing.assert_allclose(found, expected.pop(name).astype(float), rtol=1e-5, atol=1e-5, err_msg=name)
    assert not expected


def test_the_manual_lists_every_operation():
    page = (ROOT / "Docs" / "general-operations.md").read_text(encoding="utf-8")
    first_cells = re.findall(r"^\| (`.*?) \|", page.partition("## From C and Python")[2], re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(first_cells))) == CASES.keys()


@pytest.mark.parametrize("device", DEVICES)
def test_values_have_arithmetic_and_a_network_serves_threads(device, weights):
    def formula(x, matrix, row):
        return (1 - x) * np.float32(2) + (3 * x / 2 - row) ** 2 + 2**-x + 1 / (4 + x * x) + x @ matrix

    graph = keel.Graph(device, threads=2)
    x = graph.input("x", (4, 3))
    graph.output("y", formula(x, graph.constant("matrix", X[0, 0, :3]), graph.weight("norm.bias", (3,))))
    graph.output("rounded", graph.add("cast", x, dtype="bfloat16") + graph.constant("zero", 0, "bfloat16"))
    network = keel.Network(graph, weights)
    with ThreadPoolExecutor(3) as pool:
        for given, found in zip(X[1], pool.map(lambda given: network.run(x=given), X[1]), strict=True):
            np.testing.assert_allclose(found["y"], formula(given, X[0, 0, :3], STORED["norm.bias"]), 1e-5, 1e-5)
            np.testing.assert_allclose(found["rounded"], given, rtol=2**-8)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_network_feeds_another_on_their_device(device, dtype):
    def network(takes, shape=(2, 3)):
        graph = keel.Graph(device)
        graph.output("y", graph.add("cast", graph.input("x", shape, takes), dtype=dtype) * 2)
        return keel.Network(graph)

    x = np.arange(6).reshape(2, 3)
    first, second = network("float32"), network(dtype)
    y = first.run_on_device(x=x)["y"]
    first.run_on_device(x=-x)
    del first
    assert (y.device, y.dtype, y.shape) == (second.device, dtype, (2, 3))
    np.testing.assert_array_equal(y.numpy(), 2 * x)
    np.testing.assert_array_equal(second.run(x=y)["y"], 4 * x)
    np.testing.assert_array_equal(second.run_on_device(x=y)["y"], 4 * x)
    with pytest.raises(ValueError, match=r"\[3, 2\]|\(3, 2\)"):
        network(dtype, (3, 2)).run(x=y)
    with pytest.raises(ValueError, match="through DLPack"):
        network("bfloat16").run(x=x)


@pytest.mark.parametrize("shape", [(), (0, 2)])
def test_a_scalar_and_an_empty_tensor_pass_through(shape):
    graph = keel.Graph("cpu")
    graph.output("y", -graph.input("x", shape))
    network, x = keel.Network(graph), np.ones(shape)
    for found in (network.run(x=x)["y"], network.run_on_device(x=x)["y"].numpy()):
        np.testing.assert_array_equal(found, -x.astype(np.float32), strict=True)


def test_mistakes_are_named_and_change_nothing():
    graph = keel.Graph("cpu")
    x = graph.input("x", (2, 3))
    graph.output("y", graph.add("pick_rows", x, graph.input("ids", (1,), "int32")))
    before = graph.footprint
    for mistake, error, words in [
        (lambda: x @ x, ValueError, r"found fp32 \[2, 3\] and fp32 \[2, 3\]"),
        (lambda: x + np.ones(3), TypeError, "expected a Value or a number, found ndarray"),
        (lambda: x * (x == 1), TypeError, "to compare values"),
        (lambda: x + keel.Graph("cpu").input("x", (3,)), ValueError, "another graph"),
        (lambda: graph.add("linear", x, name="fc", features=2, stride=1), ValueError, "no option 'stride'"),
        (lambda: graph.add("max_pool", x, size=(1, 2, 3)), ValueError, "one number or two"),
        (lambda: graph.add("dropout", x, rate=0.5), ValueError, "needs a name, from which its mask is drawn"),
        (lambda: graph.add("softmax", x, 1), ValueError, "cannot take 2 inputs"),
        (lambda: graph.add("batched_matmul", x, 1), ValueError, "cannot be a number"),
        (lambda: graph.input("z", (-1,)), ValueError, "-1"),
        (lambda: keel.Network(graph, "absent.safetensors"), FileNotFoundError, "absent"),
        (lambda: keel.Network(keel.Graph("h100")), ValueError, "only gives a footprint"),
        (lambda: keel.Network(graph).run(x=X), TypeError, r"expected the inputs \['ids', 'x'\]"),
        (lambda: keel.Network(graph).run(x=X, ids=[0]), ValueError, r"shape \(2, 3\)"),
        (lambda: keel.Network(graph).run(x=X[0, 0, :2], ids=[2**32]), ValueError, "int32 cannot hold"),
    ]:
        with pytest.raises(error, match=words):
            mistake()
    assert graph.footprint == before
