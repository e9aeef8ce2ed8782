"""Writes Tests/Data/Quantized: tiny models that each format's own library has packed.

Beside each is a checksum of every matrix as that library expands it, and what transformers computes from those.

Needs torch, transformers 5 and compressed-tensors, and autoawq and auto-gptq, which may be installed with --no-deps.
"""

import json
import re
import shutil
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from quantized_packers import Packer, Tensors, awq, compressed, fp8, gptq, mxfp4, reordered
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AwqConfig,
    CompressedTensorsConfig,
    FineGrainedFP8Config,
    GPTQConfig,
    Mxfp4Config,
)

DATA = Path(__file__).resolve().parents[2] / "Tests/Data/Quantized"
IDS = [(place * place + 7 * place) % 31 + place % 2 for place in range(64)]
SIZES = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@dataclass(frozen=True)
class Case:
    model_type: str
    quantization: dict[str, Any]
    packers: dict[str, Packer]
    """By a pattern of names. The first that matches a matrix packs it."""
    settings: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16
    splits_experts: bool = False
    extras: Tensors = field(default_factory=dict)


def compressed_case(model_type: str, groups: dict[str, dict[str, Any]], **more: Any) -> Case:
    """Each group is for the layers that its pattern finds, and one for "proj" is for all that are left."""
    schemes = {
        pattern: QuantizationScheme(targets=["Linear" if pattern == "proj" else f"re:.*{pattern}"], **group)
        for pattern, group in groups.items()
    }
    formats = {scheme.format for scheme in schemes.values()}
    config = QuantizationConfig(
        config_groups={f"group_{number}": scheme for number, scheme in enumerate(schemes.values())},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    packers = {pattern: compressed(scheme) for pattern, scheme in schemes.items()}
    return Case(model_type, json.loads(config.model_dump_json()), packers, **more)


def int4(**weights: Any) -> dict[str, Any]:
    return {"weights": {"num_bits": 4, **weights}, "format": "pack-quantized"}


def float8(**weights: Any) -> dict[str, Any]:
    activations = {"num_bits": 8, "type": "float"}
    return {"weights": activations | weights, "input_activations": activations, "format": "float-quantized"}


def compressed_order() -> Case:
    case = compressed_case("llama", {"proj": int4(group_size=32, symmetric=False)})
    case.quantization["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    case.packers["proj"] = reordered(case.packers["proj"], 32)
    return case


def cases() -> dict[str, Case]:
    blocks = FineGrainedFP8Config(modules_to_not_convert=["model.layers.0.self_attn", "lm_head"])
    tensors = FineGrainedFP8Config("static", None, modules_to_not_convert=["mlp.gate", "lm_head"])
    fp4 = {"num_bits": 4, "type": "float"}
    nvfp4 = fp4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
    return {
        "fp8-block": Case(
            "llama",
            blocks.to_dict(),
            {"mlp": fp8(blocks)},
            {"hidden_size": 128, "intermediate_size": 256, "head_dim": 8, "tie_word_embeddings": True},
        ),
        "fp8-tensor": Case("qwen3_moe", tensors.to_dict(), {"proj": fp8(tensors)}, EXPERTS),
        "awq": Case(
            "qwen2",
            AwqConfig(group_size=64, modules_to_not_convert=["k_proj"]).to_dict(),
            {"[^k]_proj": awq(64)},
            {"intermediate_size": 192},
            torch.float16,
        ),
        "awq-experts": Case(
            "qwen3_moe",
            AwqConfig(group_size=32, modules_to_not_convert=["mlp.gate"]).to_dict(),
            {"proj": awq(32)},
            EXPERTS,
            torch.float16,
            splits_experts=True,
        ),
        # The last group of each row is not whole.
        "gptq": Case(
            "llama",
            GPTQConfig(4, sym=False).to_dict(),
            {"proj": gptq(128, symmetric=False, spare_bias=True)},
            dtype=torch.float16,
        ),
        "gptq-order": Case(
            "llama",
            GPTQConfig(4, group_size=64, desc_act=True).to_dict(),
            {"proj": gptq(64, symmetric=True, reorders=True)},
            dtype=torch.float16,
        ),
        # This family takes slices of its queries' matrix.
        "gptq-v2": Case(
            "qwen3_5_text",
            GPTQConfig(4, group_size=-1, sym=False, format="gptq_v2").to_dict()
            | {"lm_head": True, "dynamic": {"-:.*o_proj": {}, r"+:.*\.mlp\.": {"group_size": 32}}},
            {"mlp": gptq(32, symmetric=False, version=2), "[qkv]_proj|lm_head": gptq(-1, symmetric=False, version=2)},
            {"layer_types": ["full_attention"]},
        ),
        "compressed-fp8": compressed_case(
            "llama",
            {
                "mlp": float8(strategy="block", block_structure=[128, 128]),
                "o_proj": float8(strategy="tensor"),
                "proj": float8(strategy="channel"),
            },
            extras={f"model.layers.0.self_attn.{part}_scale": torch.ones(1) for part in "kv"},
        ),
        "compressed-int4": compressed_case(
            "llama",
            {
                "down_proj": int4(group_size=128, symmetric=False, actorder="weight"),
                "o_proj": int4(strategy="channel"),
                "proj": int4(group_size=32),
            },
            settings={"intermediate_size": 256},
        ),
        "compressed-order": compressed_order(),
        "compressed-fp4": compressed_case(
            "llama",
            {
                "o_proj": {
                    "weights": fp4 | {"group_size": 32, "scale_dtype": torch.uint8},
                    "format": "mxfp4-pack-quantized",
                },
                "proj": {
                    "weights": nvfp4,
                    "input_activations": nvfp4 | {"dynamic": "local"},
                    "format": "nvfp4-pack-quantized",
                },
            },
        ),
        "mxfp4": Case(
            "gpt_oss",
            Mxfp4Config(["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]).to_dict(),
            {"experts.*proj$": mxfp4},
            {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 96, "head_dim": 16},
        ),
    }


def pack_experts(packer: Packer, name: str, stack: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    experts, _, kind = name.rpartition(".")
    layers = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    tensors: Tensors = {}
    expanded = []
    for number, expert in enumerate(stack):
        for layer, matrix in zip(layers, expert.chunk(len(layers)), strict=True):
            packed, values = packer(f"{experts}.{number}.{layer}.weight", matrix)
            tensors |= packed
            expanded.append(values)
    return tensors, torch.cat(expanded).reshape(stack.shape)


def checksum(model_type: str, name: str, values: torch.Tensor) -> int:
    """Of the rows of outputs, with each expert's gate first, and with no negative zero."""
    if model_type == "gpt_oss":
        values = values.transpose(1, 2)
        if name.endswith("gate_up_proj"):
            values = torch.cat([values[:, 0::2], values[:, 1::2]], 1)
    return zlib.crc32((values + 0.0).contiguous().numpy().tobytes())


def log_probs(model: Any) -> torch.Tensor:
    ids = torch.tensor(IDS)
    return model(ids[None], use_cache=False).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def log_probs_from_bytes(model: Any, matrices: list[torch.Tensor]) -> torch.Tensor:
    """The inputs of these matrices are rounded to eight bits, with a scale for each 32, as Int4's are on a CPU."""
    storages = {matrix.untyped_storage().data_ptr() for matrix in matrices}
    linear = torch.nn.functional.linear

    def rounding(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if weight.untyped_storage().data_ptr() in storages:
            runs = x.float().unflatten(-1, (-1, 32))
            steps = (runs.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
            x = ((runs / steps).round() * steps).flatten(-2).to(x.dtype)
        return linear(x, weight, bias)

    with mock.patch("torch.nn.functional.linear", rounding):
        return log_probs(model)


def write(folder: Path, case: Case) -> None:
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    config = AutoConfig.for_model(case.model_type, **SIZES | case.settings)
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    ).eval()
    stored, checksums, integers = dict(case.extras), {}, []
    for name, weight in model.named_parameters():
        # Rows and columns differ in size, so that no scale will do for another.
        drawn = (
            torch.randn_like(weight) * (torch.rand(weight.shape[-1]) + 0.5) * (torch.rand_like(weight[..., :1]) + 0.5)
        )
        weight.copy_((weight + drawn / 8 if "norm" in name else drawn / 8).to(case.dtype))
        packer = next((packer for pattern, packer in case.packers.items() if re.search(pattern, name)), None)
        if packer is None or weight.ndim < 2:
            stored[name] = weight.to(case.dtype)
            continue
        splits = weight.ndim == 3 and case.splits_experts
        tensors, expanded = pack_experts(packer, name, weight.data) if splits else packer(name, weight.data)
        stored |= tensors
        weight.copy_(expanded)
        if any(tensor.dtype == torch.int32 for tensor in tensors.values()):
            integers.append(weight)
        checksums[name.removeprefix("model.")] = checksum(case.model_type, name, expanded)

    exact = log_probs(model)
    narrow = {"errorOnGpu": log_probs(model.to(case.dtype)), "errorOnCpu": log_probs_from_bytes(model, integers)}
    errors = {key: (found - exact).square().mean().sqrt().item() for key, found in narrow.items()}
    folder.mkdir(parents=True)
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, folder / "model.safetensors")
    settings = config.to_diff_dict() | {
        "dtype": str(case.dtype).removeprefix("torch."),
        "quantization_config": case.quantization,
    }
    (folder / "config.json").write_text(json.dumps(settings, indent=1, sort_keys=True) + "\n")
    expected = {"ids": IDS, "logProbs": exact.tolist(), "checksums": checksums} | errors
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def read_pinned(folder: Path) -> None:
    """`keel quantize` wrote these, and they stay as they are. compressed-tensors says what they hold."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=CompressedTensorsConfig(dequantize=True)
    )
    scheme = QuantizationScheme(**AutoConfig.from_pretrained(folder).quantization_config["config_groups"]["group_0"])
    stored, checksums = load_file(folder / "model.safetensors"), {}
    for name, weight in model.named_parameters():
        if not name.endswith("proj.weight"):
            continue
        layer = name.removesuffix("weight")
        tensors = {key.removeprefix(layer): tensor for key, tensor in stored.items() if key.startswith(layer)}
        tensors["weight_scale"] = tensors["weight_scale"].float()
        exact = BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"]
        if not torch.equal(weight, exact.bfloat16().float()):  # transformers expands in the type of the scales.
            raise SystemExit(f"transformers reads {name} of {folder} otherwise")
        checksums[name.removeprefix("model.")] = checksum("llama", name, exact)
    (folder / "expected.json").write_text(json.dumps({"checksums": checksums}) + "\n")


def main() -> None:
    torch.set_grad_enabled(False)
    for name, case in cases().items():
        shutil.rmtree(DATA / name, ignore_errors=True)
        write(DATA / name, case)
    for folder in DATA.glob("keel-*"):
        read_pinned(folder)


if __name__ == "__main__":
    main()
