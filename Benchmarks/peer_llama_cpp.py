"""Times decoding on the CPU in Keel and then in llama.cpp, format by format, at Llama-3.2-1B's shape.

It needs the packages gguf and llama-cpp-python, which pip builds from source for the machine that it runs on. The
weights are random, and are kept in the folder for the next run.
"""

import argparse
import ctypes
import json
import logging
import os
import shutil
import statistics
import subprocess
import time
from pathlib import Path

import gguf
import llama_cpp
import torch
from peer import DECODE_PROMPT
from peer_models import random_llama

# Each of Keel's formats, and llama.cpp's of about the same size.
FORMATS = {"bf16": "BF16", "fp8": "Q8_0", "int4": "Q4_0", "int4-g32": "Q4_0"}
REPEATS = 3


def save_model(folder: Path) -> None:
    """As a Hugging Face folder, and as BF16.gguf. Only time is measured, so the rotary order is left as it is."""
    model = random_llama("1b", "cpu")
    model.save_pretrained(folder)
    config = model.config
    writer = gguf.GGUFWriter(folder / "BF16.gguf", "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for stored, weight in model.named_parameters():
        name = names.get_name(stored, try_suffixes=[".weight"])
        if weight.ndim == 1:
            writer.add_tensor(name, weight.float().numpy())
        else:
            writer.add_tensor(name, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(folder: Path, kind: str) -> bytes:
    """Quantized by llama.cpp with its defaults, which give Q4_0's tied head six bits."""
    path = folder / f"{kind}.gguf"
    if not path.exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(folder / "BF16.gguf"), bytes(path), ctypes.byref(settings)) != 0:
            raise SystemExit(f"llama.cpp cannot write {path}")
    return bytes(path)


def rate_in_llama_cpp(path: bytes, tokens: int, threads: int) -> float:
    """As llama-bench does, it feeds tokens without sampling, which is to the peer's benefit."""
    model = llama_cpp.llama_model_load_from_file(path, llama_cpp.llama_model_default_params())
    if model is None:
        raise SystemExit(f"llama.cpp cannot load {path.decode()}")
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = DECODE_PROMPT + tokens
    settings.n_threads = settings.n_threads_batch = threads
    context = llama_cpp.llama_init_from_model(model, settings)

    def feed(ids: range) -> None:
        array = (llama_cpp.llama_token * len(ids))(*ids)
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(array, len(ids))) != 0:
            raise SystemExit("llama.cpp failed to decode")
        llama_cpp.llama_synchronize(context)

    def seconds() -> float:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), 0, DECODE_PROMPT, -1)
        start = time.perf_counter()
        for token in range(tokens):
            feed(range(token, token + 1))
        return time.perf_counter() - start

    feed(range(DECODE_PROMPT))
    seconds()
    rate = tokens / statistics.median(seconds() for _ in range(REPEATS))
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return rate


def rate_in_keel(options: argparse.Namespace, weights: str) -> float:
    command = [options.keel_bench, "--device", "cpu", "--model", options.folder, "--weights", weights, "--json"]
    command += ["--only", "decode.model$", "--decode-tokens", str(options.tokens), "--threads", str(options.threads)]
    result = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        raise SystemExit(f"keel-bench ended with status {result.returncode}")
    return float(json.loads(result.stdout)["results"][0]["value"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keel-bench", required=True, metavar="PATH", help="the keel-bench program")
    parser.add_argument("--folder", required=True, type=Path, help="where to keep the weights, which take 7 GB")
    parser.add_argument("--weights", action="append", choices=FORMATS, help="(default: all)")
    parser.add_argument("--tokens", type=int, default=32, help="how many to decode (default: %(default)s)")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="(default: %(default)s)")
    options = parser.parse_args()
    if shutil.which(options.keel_bench) is None:
        parser.error(f"cannot run {options.keel_bench}")
    if min(options.tokens, options.threads) < 1:
        parser.error("--tokens and --threads must be at least 1")

    torch.set_grad_enabled(False)
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    if not (options.folder / "BF16.gguf").exists():
        save_model(options.folder)
    print(f"Tokens a second on {options.threads} threads, against llama-cpp-python {llama_cpp.__version__}")
    for weights in options.weights or FORMATS:
        path = gguf_file(options.folder, FORMATS[weights])
        keel, peer = rate_in_keel(options, weights), rate_in_llama_cpp(path, options.tokens, options.threads)
        print(f"  {weights:<10}{keel:8.1f}    {FORMATS[weights]:<6}{peer:8.1f}{keel / peer:8.2f}x", flush=True)


if __name__ == "__main__":
    main()
