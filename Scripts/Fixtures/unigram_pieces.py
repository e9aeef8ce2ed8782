"""A small SentencePiece Unigram model with a table of replacements, for the tokenizers' fixtures."""

import io
import tempfile
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceTrainer, sentencepiece_model_pb2

# Rules that drop, grow, shrink and merge. Two start with a letter that also stands alone, and one of those is too long
# for the tokenizers library to apply.
REPLACEMENTS = {
    **dict.fromkeys("\t\n\r\u00a0\u3000\u2028\ufeff", " "),
    **dict.fromkeys("\x01\x07\x1c\x7f", ""),
    "\ufb01": "fi",
    "½": "1\u20442",
    "²": "2",
    "𝕂": "K",
    "e\u0301": "é",
    "\u1112\u1161": "하",
    "\u0958": "\u0915\u093c",
}


def train_unigram(corpus: list[str], **options: Any) -> Any:
    """Rare characters have no piece."""

    def codes(text: str) -> str:
        return " ".join(f"{ord(character):X}" for character in text)

    file = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        rules = Path(folder, "rules.tsv")
        rules.write_text("".join(f"{codes(old)}\t{codes(new)}\n" for old, new in REPLACEMENTS.items()))
        SentencePieceTrainer.train(
            sentence_iterator=iter(corpus * 3),
            model_writer=file,
            model_type="unigram",
            normalization_rule_tsv=str(rules),
            character_coverage=0.98,
            hard_vocab_limit=False,
            num_threads=1,
            minloglevel=2,
            **options,
        )
    model = sentencepiece_model_pb2.ModelProto.FromString(file.getvalue())
    model.normalizer_spec.ClearField("normalization_rule_tsv")
    return model
