"""Adds the models of family_models.py to Tests/Data/Models, laid out as their families' published checkpoints are.

Each folder's variants.json has what transformers computes once a setting is changed. Needs torch and transformers 5.
"""

import argparse
import copy
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from family_models import MODELS, VARIANTS, Settings, TinyModel
from make_models import DATA, GREEDY_LENGTH, log_probs, scores, write_json
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel
from transformers.utils import logging

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
CANDIDATE_PROMPTS = 96
VARIANT_SCORES = 12
# As a share of the spread of a router's scores: several times what bf16 can move them by.
ROUTING_MARGIN = 0.1


def load(folder: str | Path, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    architecture = json.loads((Path(folder) / "config.json").read_bytes())["architectures"][0]
    return getattr(transformers, architecture).from_pretrained(folder, dtype=dtype, **EAGER)


def patched(settings: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    result = dict(settings) if isinstance(settings, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = patched(result.get(key), value)
    return result


def patch_config(folder: Path, patch: Settings) -> None:
    path = folder / "config.json"
    path.write_text(json.dumps(patched(json.loads(path.read_bytes()), patch), indent=2, sort_keys=True) + "\n")


def randomize(model: PreTrainedModel) -> None:
    """Scales the weights so that attention is sharp and every tensor shapes the output, unlike a fresh model's."""
    family, width = model.config.model_type, model.config.get_text_config().hidden_size
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):
            weight.uniform_(-4, 0.5)
        elif name.endswith(("dt_bias", "sinks")):
            weight.normal_(1 if name.endswith("sinks") else 0, 1)
        elif name.endswith("bias"):
            weight.normal_(0, 0.15)
        elif name.endswith(("layer_scalar", "per_expert_scale")):
            weight.uniform_(0.6, 1.4)
        elif weight.ndim <= 1:
            weight.uniform_(0.5, 1.5).mul_(torch.randn_like(weight).sign())
        elif "embed_tokens" in name or "lm_head" in name:
            weight.normal_(0, 0.125 if family.startswith("gemma") else 0.5)
        else:
            inputs = weight.shape[1 if family == "gpt_oss" else -1]
            is_weak = any(part in name for part in ("v_proj", "o_proj", "out_proj"))
            weight.normal_(0, (0.7 if is_weak else 1.4) / inputs**0.5)
        if name.endswith("model.norm.weight"):
            weight *= (16 if family.startswith("gemma") else 4) / width**0.5  # The logits' deviation is then about 2.
        if family.startswith("gemma4"):
            # It does not scale its attention's scores, and does scale its routers'.
            weight *= 2 / len(weight) ** 0.5 if "q_norm" in name else width**0.5 if "router.scale" in name else 1
        if family.startswith(("gemma2", "qwen3_5")) and "norm" in name and "linear_attn" not in name:
            weight -= 1
        weight.copy_(weight.bfloat16())


def routing_margins(model: PreTrainedModel, ids: torch.Tensor) -> torch.Tensor:
    """For each token, how far its closest choice of experts is from going the other way."""
    config = model.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", getattr(config, "top_k_experts", 0))
    margins = [torch.ones(ids.shape)]

    def note(_module: Any, _inputs: Any, output: Any) -> None:
        logits = output[0] if isinstance(output, tuple) else output
        best = logits.topk(chosen + 1).values
        margins.append(((best[:, -2] - best[:, -1]) / logits.std()).view(ids.shape))

    routers = [part for name, part in model.named_modules() if name.endswith(("mlp.gate", "mlp.router", "router.proj"))]
    hooks = [router.register_forward_hook(note) for router in routers]
    model(ids, use_cache=False, logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    return torch.stack(margins).amin(0)


def extend(model: PreTrainedModel, ids: torch.Tensor, length: int) -> torch.Tensor:
    """With random tokens whose experts rounding cannot change. One such change would swamp every other error."""
    vocabulary = model.config.get_text_config().vocab_size
    while len(ids) < length:
        candidates = torch.cat([ids.expand(12, -1), torch.randint(1, vocabulary, (12, length - len(ids)))], 1)
        steady = (routing_margins(model, candidates)[:, len(ids) :] >= ROUTING_MARGIN).cumprod(1).sum(1)
        ids = candidates[steady.argmax(), : len(ids) + int(steady.max())]
    return ids


def continue_greedily(model: PreTrainedModel, prompts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The new ids of each prompt, and the narrowest lead that one of them had."""
    output = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=False,
        max_new_tokens=GREEDY_LENGTH,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.stack(output.logits, 1).topk(2).values
    return output.sequences[:, prompts.shape[1] :], (best[..., 0] - best[..., 1]).amin(1)


def draw(case: TinyModel, model: PreTrainedModel) -> tuple[torch.Tensor, torch.Tensor]:
    """Draws weights and ids until a greedy continuation is varied and safe from rounding; most fall into a loop."""
    vocabulary = model.config.get_text_config().vocab_size
    for _ in range(100):
        randomize(model)
        start = extend(model, torch.zeros(0, dtype=torch.long), case.prompt_length - 2)
        prompts = torch.cat([start.expand(CANDIDATE_PROMPTS, -1), torch.randint(vocabulary, (CANDIDATE_PROMPTS, 2))], 1)
        greedy, leads = continue_greedily(model, prompts)
        leads *= torch.tensor([len(set(ids)) >= GREEDY_LENGTH // 2 for ids in greedy.tolist()])
        leads *= (greedy != vocabulary - 1).all(1)
        margins = routing_margins(model, torch.cat([prompts, greedy], 1))
        # The continuation is checked in fp16, which errs an eighth as much.
        leads *= (margins[:, : case.prompt_length].amin(1) >= ROUTING_MARGIN) & (margins.amin(1) >= ROUTING_MARGIN / 8)
        best = int(leads.argmax())
        if leads[best] >= 0.06:
            print(f"  narrowest greedy lead {leads[best]:.3f}")
            return extend(model, prompts[best], case.length), greedy[best]
    raise SystemExit("no prompt has a clear greedy continuation")


def make_model(name: str, case: TinyModel) -> None:
    torch.manual_seed(0)
    kind = getattr(transformers, case.architecture)
    model = kind._from_config(kind.config_class(**copy.deepcopy(case.config)), **EAGER).eval()
    ids, greedy = draw(case, model)
    exact = log_probs(model, ids)

    folder = DATA / name
    shutil.rmtree(folder, ignore_errors=True)
    model.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    patch_config(folder, case.published)
    weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    weights |= {key: torch.randn(shape).bfloat16() for key, shape in case.unused.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(log_probs(load(folder), ids), exact)
    continuation = {"promptLength": case.prompt_length, "greedy": greedy.tolist()}
    write_json(folder / "expected.json", scores(folder, ids, load) | continuation)


def make_variants(name: str, patches: list[Settings]) -> None:
    expected = json.loads((DATA / name / "expected.json").read_bytes())
    variants = []
    for patch in patches:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(shutil.copytree(DATA / name, Path(scratch) / name))
            patch_config(folder, patch)
            last = log_probs(load(folder), torch.tensor(expected["ids"]))[-VARIANT_SCORES:]
        change = float((last - torch.tensor(expected["logProbs"][-VARIANT_SCORES:])).abs().max())
        print(f"  {json.dumps(patch)[:90]} moves a log-probability by {change:.4f}")
        if change < 0.01:
            raise SystemExit("that is too little to be tested")
        variants.append(json.dumps({"patch": patch, "lastLogProbs": [round(value, 6) for value in last.tolist()]}))
    (DATA / name / "variants.json").write_text("[\n  " + ",\n  ".join(variants) + "\n]\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(VARIANTS), help="by default, all")
    parser.add_argument("--only-variants", action="store_true")
    options = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for name in options.names:
        print(name, flush=True)
        if name in MODELS and not options.only_variants:
            make_model(name, MODELS[name])
        make_variants(name, VARIANTS[name])


if __name__ == "__main__":
    main()
