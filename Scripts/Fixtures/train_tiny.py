"""Trains Models/keel-tiny, a Llama of a million weights, and its tokenizer. The model's README.md gives the command."""

import argparse
import re
import time
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

END_OF_TEXT = "<|endoftext|>"
VOCABULARY = 2048
CONTEXT = 512
BATCH = 6
HELD_OUT = 32 * CONTEXT


def read_chapters(path: Path) -> list[str]:
    """Each chapter with one line a paragraph, and without the underscores that mark italics."""
    text = path.read_text(encoding="utf-8").replace("_", "")
    chapters = re.split(r"(?im)^chapter [0-9ivxlc]+\s*$", text)[1:]
    return ["\n\n".join(" ".join(lines.split()) for lines in re.split(r"\n\s*\n", each.strip())) for each in chapters]


def train_tokenizer(chapters: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(chapters, trainer)
    return tokenizer


def make_model(end_id: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=CONTEXT,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        bos_token_id=end_id,
        eos_token_id=end_id,
    )
    return LlamaForCausalLM(config)


def train(model: LlamaForCausalLM, ids: torch.Tensor, steps: int) -> None:
    # Muon learns much more than AdamW from the few tokens that minutes on one core allow. It takes only matrices.
    in_blocks = {name: weight for name, weight in model.named_parameters() if name.endswith("proj.weight")}
    others = [weight for name, weight in model.named_parameters() if name not in in_blocks]
    optimizers = [
        torch.optim.Muon(in_blocks.values(), lr=4e-3, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=6e-3, betas=(0.9, 0.95), weight_decay=0.0),
    ]

    def trapezoid(step: int) -> float:
        return min((step + 1) / 30, 1.0, 2 * (1 - step / steps))

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, trapezoid) for optimizer in optimizers]
    windows = ids.unfold(0, CONTEXT, 1)
    for step in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        model.zero_grad()
        if step % 100 == 0 or step == steps - 1:
            print(f"step {step}: loss {loss.item():.3f}, {time.process_time():.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="novels as wrapped plain text, with chapter headings")
    parser.add_argument("folder", type=Path, help="where to save the model")
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    chapters = read_chapters(options.text)
    tokenizer = train_tokenizer(chapters)
    end_id = tokenizer.token_to_id(END_OF_TEXT)
    ids = torch.tensor([token for chapter in chapters for token in [*tokenizer.encode(chapter).ids, end_id]])
    print(f"{len(chapters)} chapters, {len(ids)} tokens")

    model = make_model(end_id)
    train(model, ids[:-HELD_OUT], options.steps)

    model.generation_config = GenerationConfig(bos_token_id=end_id, eos_token_id=end_id)
    model.to(torch.bfloat16).save_pretrained(options.folder)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END_OF_TEXT).save_pretrained(options.folder)

    saved = LlamaForCausalLM.from_pretrained(options.folder, dtype=torch.float32)
    held_out = ids[-HELD_OUT:].view(-1, CONTEXT)
    with torch.inference_mode():
        print(f"held-out perplexity {saved(held_out, labels=held_out).loss.exp().item():.1f}")


if __name__ == "__main__":
    main()
