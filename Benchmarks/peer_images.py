"""Runs keel-bench's pipeline rows, then times torchvision on the GPU and Pillow on one core on the same files."""

import argparse
import io
import itertools
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms.v2 import functional

SHORTER, CROP = 256, 224
MEAN = [123.675, 116.28, 103.53]
STD = [58.395, 57.12, 57.375]
REPEATS = 5


def rate(work: Callable[[Sequence[Any]], object], files: Sequence[Any], size: int, batches: int) -> float:
    """The median of several runs after one to warm up, going round the files as keel-bench does."""
    starts = itertools.cycle(range(0, len(files), size))

    def seconds() -> float:
        start = time.perf_counter()
        for first in itertools.islice(starts, batches):
            work(files[first : first + size])
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    seconds()
    return size * batches / statistics.median(seconds() for _ in range(REPEATS))


def torchvision_decode(files: Sequence[torch.Tensor]) -> Any:
    return decode_jpeg(list(files), ImageReadMode.RGB, device="cuda")


def torchvision_chain(files: Sequence[torch.Tensor]) -> Any:
    """Resizes the images one by one, as it must when their sizes may differ."""
    crops = [functional.center_crop(functional.resize(image, [SHORTER]), [CROP]) for image in torchvision_decode(files)]
    return functional.normalize(torch.stack(crops).float(), MEAN, STD, inplace=True)


def pillow_chain(files: Sequence[bytes]) -> Any:
    batch = np.empty((len(files), 3, CROP, CROP), np.float32)
    mean, scale = np.array(MEAN, np.float32).reshape(3, 1, 1), 1 / np.array(STD, np.float32).reshape(3, 1, 1)
    for file, output in zip(files, batch, strict=True):
        image = Image.open(io.BytesIO(file))
        width, height = (round(side * SHORTER / min(image.size)) for side in image.size)
        left, top = (width - CROP) // 2, (height - CROP) // 2
        crop = image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + CROP, top + CROP))
        output[...] = np.asarray(crop).transpose(2, 0, 1)
        output -= mean
        output *= scale
    return batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", type=Path, help="the path of keel-bench")
    bench = parser.parse_args().bench.absolute()

    with tempfile.TemporaryDirectory() as folder:
        command = [str(bench), "--json", "--only", "pipeline.", "--save-images", folder]
        report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        files = [path.read_bytes() for path in sorted(Path(folder).iterdir())]
    tensors = [torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in files]
    peers: dict[str, tuple[str, Callable[[], float]]] = {
        "pipeline.decode": ("torchvision", lambda: rate(torchvision_decode, tensors, 256, 8)),
        "pipeline.imagenet": ("torchvision", lambda: rate(torchvision_chain, tensors, 256, 8)),
        "pipeline.imagenet.t4": ("torchvision", lambda: rate(torchvision_chain, tensors, 256, 8)),
        "pipeline.imagenet.cpu": ("Pillow", lambda: rate(pillow_chain, files, 32, 4)),
    }

    print(f"images/s on {report['device']}")
    for row in report["results"]:
        if row["name"] not in peers:
            continue
        peer, measure = peers[row["name"]]
        print(f"{row['name']:<24}Keel {row['value']:>8,.0f}  {peer:>12} {measure():>8,.0f}  {row['beside']}")


if __name__ == "__main__":
    main()
