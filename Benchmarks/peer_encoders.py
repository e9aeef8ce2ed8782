"""Runs keel-bench's encoder rows, then times the same work in transformers, in bf16 with SDPA, on the same GPU."""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import BertConfig, BertModel, ViTConfig, ViTForImageClassification


def milliseconds(work: Callable[[], object]) -> float:
    """The median time of a forward pass whose inputs and outputs stay on the GPU."""

    def once() -> float:
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    times = [once() for _ in range(26)]
    return statistics.median(times[5:])


def time_bert(model: torch.nn.Module, lengths: list[int]) -> float:
    """Pads the texts to the longest. With nothing to mask there is no mask, which lets SDPA use its fastest kernel."""
    ids = torch.randint(30522, (len(lengths), max(lengths)), device="cuda")
    mask = torch.arange(max(lengths), device="cuda") < torch.tensor(lengths, device="cuda")[:, None]
    padding = {} if mask.all() else {"attention_mask": mask}
    return milliseconds(lambda: model(ids, **padding))


def time_vit(model: torch.nn.Module, images: int) -> float:
    pixels = torch.randn(images, 3, 224, 224, device="cuda", dtype=torch.bfloat16)
    return milliseconds(lambda: model(pixels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", type=Path, help="the path of keel-bench")
    command = [str(parser.parse_args().bench.absolute()), "--json", "--only", "bert.,vit."]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    torch.set_grad_enabled(False)
    with torch.device("cuda"):
        bert = BertModel(BertConfig(), add_pooling_layer=False).to(torch.bfloat16).eval()
        vit = ViTForImageClassification(ViTConfig(num_labels=1000)).to(torch.bfloat16).eval()
    peers: dict[str, Callable[[], float]] = {
        "bert.b1": lambda: time_bert(bert, [128]),
        "bert.b256": lambda: time_bert(bert, [128] * 256),
        "bert.ragged": lambda: time_bert(bert, [8 + text * 97 % 249 for text in range(256)]),
        "vit.b1": lambda: time_vit(vit, 1),
        "vit.b256": lambda: time_vit(vit, 256),
    }

    print(f"ms on {report['device']}")
    for row in report["results"]:
        peer = peers[row["name"]]()
        times = f"Keel {row['value']:>7.3f}  transformers {peer:>7.3f}  {peer / row['value']:>5.2f}x"
        print(f"{row['name']:<13}{times}  {row['beside']}")


if __name__ == "__main__":
    main()
