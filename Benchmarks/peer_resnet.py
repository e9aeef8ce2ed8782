"""Runs keel-bench's ResNet-50 rows, then times transformers' model on the same device: fp16 on a GPU, fp32 on a CPU.

PyTorch gets its best settings: channels last, batch norm folded, and on a GPU cuDNN's timed choice of kernels, its
convolution fused with the sum and the ReLU, and a CUDA graph.
"""

import argparse
import functools
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.fusion import fuse_conv_bn_eval
from transformers import ResNetConfig, ResNetForImageClassification

BATCHES = {"resnet50.b1": 1, "resnet50.b256": 256, "resnet50.cpu": 1}


def milliseconds(work: Callable[[], object]) -> float:
    """The median time of a forward pass whose inputs and outputs stay on the device."""

    def once() -> float:
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    times = [once() for _ in range(14)]
    return statistics.median(times[3:])


def fold_batch_norms(model: torch.nn.Module) -> None:
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "normalization")]
    for layer in layers:
        layer.convolution = fuse_conv_bn_eval(layer.convolution, layer.normalization)
        layer.normalization = torch.nn.Identity()


def fused_layer(layer: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
    conv = layer.convolution
    settings = (conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)
    if residual is None:
        return torch.cudnn_convolution_relu(x, conv.weight, *settings)
    return torch.cudnn_convolution_add_relu(x, conv.weight, residual, 1, *settings)


def fused_forward(model: Any, pixels: torch.Tensor) -> Any:
    stem = model.resnet.embedder
    x = stem.pooler(fused_layer(stem.embedder, pixels))
    for stage in model.resnet.encoder.stages:
        for block in stage.layers:
            first, second, third = block.layer
            x = fused_layer(third, fused_layer(second, fused_layer(first, x)), block.shortcut(x))
    return model.classifier(model.resnet.pooler(x))


def replayed(work: Callable[[], object]) -> Callable[[], object]:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    replay: Callable[[], object] = graph.replay
    return replay


def time_peers(model: Any, images: int) -> dict[str, float]:
    pixels = torch.randn(images, 3, 224, 224).to(model.device, model.dtype, memory_format=torch.channels_last)
    peers: dict[str, Callable[[], object]] = {"PyTorch": functools.partial(model, pixels)}
    if pixels.is_cuda:
        peers["fused and replayed"] = replayed(functools.partial(fused_forward, model, pixels))
    return {name: milliseconds(work) for name, work in peers.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", type=Path, help="the path of keel-bench")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="(default: %(default)s)")
    options = parser.parse_args()
    command = [str(options.bench.absolute()), "--json", "--only", "resnet50."]
    command += ["--device", options.device, "--threads", str(options.threads)]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    torch.set_grad_enabled(False)
    torch.set_num_threads(options.threads)
    torch.backends.cudnn.benchmark = True
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval()
    fold_batch_norms(model)
    dtype = torch.float16 if options.device == "cuda" else torch.float32
    model.to(options.device, dtype, memory_format=torch.channels_last)

    print(report["device"])
    for row in report["results"]:
        peers = time_peers(model, BATCHES[row["name"]]) if row["name"] in BATCHES else {}
        times = "".join(f"  {name} {value:.3f}" for name, value in peers.items())
        print(f"{row['name']:<15}Keel {row['value']:.3f} {row['unit']}{times}  {row['beside']}", flush=True)


if __name__ == "__main__":
    main()
