"""Writes the ResNets and DINOv2s of Tests/Data/Models, and what transformers makes of some image files with them.

Needs what make_encoders.py and make_classified.py need.
"""

import shutil
from pathlib import Path
from typing import Any

import torch
from make_classified import PLAIN, load_image
from make_encoders import DATA, with_errors, write_files
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoModelForImageClassification
from transformers.utils import logging

IMAGES = [*PLAIN, "Vision/exif6.jpg", "Pipeline/Decoder/grey8.png", "Pipeline/Decoder/rgba8.png"]
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def run(model_class: Any, source: str | Path, names: list[str], dtype: torch.dtype = torch.float32) -> Any:
    processor = AutoImageProcessor.from_pretrained(source, backend="pil")
    pixels = processor([load_image(name) for name in names], return_tensors="pt").pixel_values
    output = model_class.from_pretrained(source, dtype=dtype)(pixels.to(dtype))
    return output.pooler_output.flatten(1) if model_class is AutoModel else output.logits


def make(name: str, family: str, processor: dict[str, Any], **settings: Any) -> None:
    """Every tensor shapes the output, and is exact in bf16. With `num_labels` the model is a classifier."""
    torch.manual_seed(0)
    model_class: Any = AutoModelForImageClassification if "num_labels" in settings else AutoModel
    model = model_class.from_config(AutoConfig.for_model(family, **settings))
    for key, tensor in model.state_dict().items():
        if key.endswith(("bias", "running_mean")):
            tensor.normal_(0, 0.15)
        elif tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
        elif key.endswith(("token", "position_embeddings")):
            tensor.normal_(0, 0.5)
        elif tensor.ndim > 1:
            tensor.normal_(0, 1 / tensor[0].numel() ** 0.5)
    folder = DATA / name
    shutil.rmtree(folder, ignore_errors=True)
    model.to(torch.bfloat16).save_pretrained(folder)
    write_files(folder, {"preprocessor_config.json": processor})

    expected = {"images": IMAGES, "embeddings": with_errors(lambda dtype: run(AutoModel, folder, IMAGES, dtype))}
    if model_class is not AutoModel:
        expected["logits"] = with_errors(lambda dtype: run(model_class, folder, IMAGES, dtype))
    write_files(folder, {"expected.json": expected})


def make_learnt(name: str, model: str, classifies: bool) -> None:
    embeddings = run(AutoModel, model, PLAIN).double().round(decimals=4).tolist()
    expected = {"model": model, "images": PLAIN, "embeddings": embeddings}
    if classifies:
        expected["top"] = run(AutoModelForImageClassification, model, PLAIN).topk(5).indices.tolist()
    write_files(DATA / "Learnt", {name: expected})


def main() -> None:
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)

    cropped = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 40, "crop_pct": 0.7, **IMAGENET}
    make("resnet", "resnet", cropped, embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2], num_labels=6)
    strides = {"downsample_in_first_stage": True, "downsample_in_bottleneck": True, "hidden_act": "silu"}
    shape: dict[str, Any] = {"embedding_size": 5, "hidden_sizes": [14, 22], "depths": [1, 2]}
    make("resnet-options", "resnet", {"size": {"shortest_edge": 45}}, num_labels=3, **strides, **shape)
    stretched = {"image_processor_type": "ConvNextImageProcessor", "size": 384}
    shape = {"embedding_size": 8, "hidden_sizes": [8, 16, 16], "depths": [1, 1, 2]}
    make("resnet-basic", "resnet", stretched, layer_type="basic", downsample_in_first_stage=True, **shape)

    cropped = {"image_processor_type": "BitImageProcessor", "size": 38, "crop_size": [28, 36], **IMAGENET}
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_ratio": 1}
    make("dinov2", "dinov2", cropped, image_size=49, patch_size=7, **shape)
    shape = {"hidden_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4, "mlp_ratio": 2}
    options = {"use_swiglu_ffn": True, "qkv_bias": False, "layer_norm_eps": 0.02, "num_labels": 5}
    make("dinov2-options", "dinov2", {"size": 24, "crop_size": 20}, image_size=12, patch_size=4, **shape, **options)

    make_learnt("resnet-50.json", "microsoft/resnet-50", classifies=True)
    make_learnt("dinov2-small.json", "facebook/dinov2-small", classifies=False)


if __name__ == "__main__":
    main()
