"""Checks quantized folders against transformers, which expands them and computes in fp32.

One folder is written by compressed-tensors, and others by `keel quantize`. Keel runs each expanded, and as stored.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from emulate_fp8 import fp8, int8
from peer_models import default_device
from perplexity import cut_windows, perplexity, perplexity_in_pytorch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig, PreTrainedModel

GROUP = 64
TOLERANCE = 0.005


def write_with_library(name: str, folder: Path) -> None:
    """Four bits, rounded to nearest, with a zero point for each group."""
    model = AutoModelForCausalLM.from_pretrained(name)
    scheme = QuantizationScheme(targets=["Linear"], weights={"num_bits": 4, "group_size": GROUP, "symmetric": False})
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.unflatten(1, (-1, GROUP))
            scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
            layer.weight_scale.copy_(scales)
            layer.weight_zero_point.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def round_head(model: PreTrainedModel, device: str) -> None:
    """As Keel does when it loads a folder of its own. A tied embedding changes with it."""
    head = model.get_output_embeddings().weight
    if device == "cpu":
        head.copy_(int8(head))
    elif not model.config.tie_word_embeddings:
        head.copy_(fp8(head))


def compare(options: argparse.Namespace, folder: Path, windows: list[str]) -> bool:
    def score(window: str, *more: str) -> dict[str, list[int]]:
        command = [options.keel, "score", folder, "--file", "-", "--device", options.device, "--json", *more]
        return dict(
            json.loads(subprocess.run(command, input=window.encode(), stdout=subprocess.PIPE, check=True).stdout)
        )

    stored = [score(window) for window in windows]
    expanded = [score(window, "--weights", "fp32") for window in windows]
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=CompressedTensorsConfig(dequantize=True)
    )
    ids = [scored["ids"] for scored in stored]
    of_expanded = of_stored = perplexity_in_pytorch(model, ids)
    if folder.name.startswith("keel"):
        round_head(model, options.device)
        of_stored = perplexity_in_pytorch(model, ids)

    agreements = []
    for label, run, reference in (("in fp32", expanded, of_expanded), ("as stored", stored, of_stored)):
        found = perplexity([value for scored in run for value in scored["logProbs"]])
        print(f"{folder.name:20}{label:10}{reference:12.4f}{found:9.4f} ({found / reference - 1:+.3%})", flush=True)
        agreements.append(abs(found / reference - 1) <= TOLERANCE)
    return all(agreements)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keel", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--windows", type=int, default=2, help="of 1,000 tokens")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    windows = cut_windows(options.text.read_text(encoding="utf-8"), options.model, options.windows)
    with tempfile.TemporaryDirectory(prefix="keel-stored-") as scratch:
        folders = [Path(scratch) / "compressed-tensors"]
        write_with_library(options.model, folders[0])
        for weights in ("fp8", "int4"):
            folders.append(Path(scratch) / f"keel-{weights}")
            command = [options.keel, "quantize", options.model, "--weights", weights, "--output", folders[-1]]
            subprocess.run(command, check=True)
        print(f"{'written by':30}transformers     Keel")
        agreements = [compare(options, folder, windows) for folder in folders]
    if not all(agreements):
        raise SystemExit(f"a perplexity differs from that of transformers by more than {TOLERANCE:.1%}")


if __name__ == "__main__":
    main()
