"""Each format's own library, asked to pack one matrix and to say what it has become, in fp32."""

import importlib.util
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationScheme, dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

Tensors = dict[str, torch.Tensor]
Packer = Callable[[str, torch.Tensor], tuple[Tensors, torch.Tensor]]


def import_without_initializing(package: str, module: str) -> Any:
    """AutoAWQ and AutoGPTQ import every model that they know, which needs an older transformers."""
    parts = [package, *module.split(".")]
    for depth in range(1, len(parts)):
        name = ".".join(parts[:depth])
        if name not in sys.modules and (spec := importlib.util.find_spec(name)):
            sys.modules[name] = importlib.util.module_from_spec(spec)
    return importlib.import_module(".".join(parts))


def linear_of(weight: torch.Tensor) -> Any:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.data = weight.clone()
    return layer


def under_layer(name: str, tensors: Tensors) -> Tensors:
    return {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}


def fp8(config: FineGrainedFP8Config) -> Packer:
    def pack(name: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        quantizer = SimpleNamespace(quantization_config=config)
        tensors = Fp8Quantize(quantizer).convert({name: weight})
        codes, scales = tensors.values()
        if config.activation_scheme == "static":
            ending = "activation_scale" if name.endswith("weight") else "_activation_scale"
            tensors[name.removesuffix("weight") + ending] = torch.ones(weight.shape[:-2])
        if scales.numel() == 1:
            tensors[name + "_scale_inv"] = scales.squeeze()
        return tensors, Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)

    return pack


def mxfp4(name: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    """gpt-oss's packer needs a GPU, so the codes are drawn, and the library only reads them."""
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    expanded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {name + "_blocks": blocks, name + "_scales": scales}, expanded


def awq(group: int) -> Packer:
    def pack(name: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        groups = weight.unflatten(1, (-1, group))
        scales = ((groups.amax(2) - groups.amin(2)) / 14).half().float()
        zeros = (-groups.amin(2) / scales).round().clamp(0, 15)
        gemm = import_without_initializing("awq", "modules.linear.gemm")
        layer = gemm.WQLinear_GEMM.from_linear(linear_of(weight), 4, group, scales=scales.T, zeros=zeros.T)
        expanded = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group)
        return under_layer(name, layer.state_dict()), expanded.T

    return pack


def gptq(group: int, *, symmetric: bool, reorders: bool = False, version: int = 1, spare_bias: bool = False) -> Packer:
    def pack(name: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        outputs, inputs = weight.shape
        original = linear_of(weight)
        solver = import_without_initializing("auto_gptq", "quantization.gptq").GPTQ(original)
        solver.quantizer.configure(4, perchannel=True, sym=symmetric)
        # Layers of one width see the same inputs, as those that a model joins do.
        draws = torch.Generator().manual_seed(inputs)
        solver.add_batch(torch.randn(512, inputs, generator=draws) * (torch.rand(inputs, generator=draws) + 0.5), None)
        with mock.patch("torch.cuda.synchronize"):
            scales, zeros, groups = solver.fasterquant(group_size=group, actorder=reorders)

        kernels = import_without_initializing("auto_gptq", "nn_modules.qlinear.qlinear_cuda")
        layer = kernels.QuantLinear(4, group, inputs, outputs, bias=spare_bias)
        layer.pack(original, scales, zeros, groups)
        layer.half()
        tensors = {key: tensor.clone() for key, tensor in layer.state_dict().items()}
        if version == 2:
            tensors["qzeros"] += 0x11111111  # GPTQModel's conversion.
        return under_layer(name, tensors), layer.float()(torch.eye(inputs)).T

    return pack


def extremes(weight: torch.Tensor, settings: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The least and the greatest of the weights that share each scale."""
    rows, columns = weight.shape
    whole = rows if settings.strategy == "tensor" else 1
    height, width = settings.block_structure or (whole, settings.group_size or columns)
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    shape = (1,) if settings.strategy == "tensor" else blocks.shape[::2]
    return blocks.amin((1, 3)).reshape(shape), blocks.amax((1, 3)).reshape(shape)


def compressed(scheme: QuantizationScheme) -> Packer:
    def pack(name: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        settings = scheme.weights
        state = {"weight": weight}
        if settings.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min()[None], weight.max()[None])
        overall = state.get("weight_global_scale")
        scales, state["weight_zero_point"] = calculate_qparams(
            *extremes(weight.bfloat16(), settings), settings, overall
        )
        state["weight_scale"] = scales
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        tensors = compressor.compress(state, scheme)
        if scheme.input_activations and scheme.input_activations.dynamic is not True:
            tensors["input_scale" if overall is None else "input_global_scale"] = torch.ones(1)

        scales = tensors["weight_scale"]
        scales = (decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales).float()
        if settings.type == "float" and settings.num_bits == 4:  # The compressor would round these to bf16.
            codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, dtype=torch.float32)
            return under_layer(name, tensors), dequantize(codes, scales, args=settings, global_scale=overall)
        return under_layer(name, tensors), compressor.decompress(tensors | {"weight_scale": scales}, scheme)["weight"]

    return pack


def reordered(packer: Packer, group: int) -> Packer:
    """As compressed-tensors 0.12 stores activation order: a permuted matrix's codes, put back in their places."""

    def pack(name: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        columns = weight.shape[1]
        groups = (torch.randperm(columns, generator=torch.Generator().manual_seed(columns)) // group).int()
        order = groups.argsort()
        tensors, expanded = packer(name, weight[:, order])
        codes = unpack_from_int32(tensors[name + "_packed"], 4, weight.shape)
        tensors |= {name + "_packed": pack_to_int32(codes[:, order.argsort()], 4), name + "_g_idx": groups}
        return tensors, expanded[:, order.argsort()]

    return pack
