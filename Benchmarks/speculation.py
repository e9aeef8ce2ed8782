"""Measures n-gram speculation with an instruction-tuned model that takes ChatML, such as SmolLM2-135M-Instruct.

Each task runs with and without guesses, in turn, and the fastest run of each counts.
"""

import argparse
import json
import subprocess
from typing import Any

PASSAGE = (
    "The ferry left the harbor at six, an hour before sunrise. On board were twelve passengers, two cars and a crate "
    "of hens that belonged to nobody in particular. The captain, who had made the crossing every day for thirty "
    "years, kept to the north of the sandbank and watched the harbor lights sink behind him. By seven the wind had "
    "risen, and most of the passengers had gone below to drink tea. They reached the island twenty minutes late, "
    "which was earlier than anyone had expected."
)
FUNCTION = '''def summarize(rows):
    """Returns the count, the total and the largest of the amounts."""
    count = 0
    total = 0.0
    largest = None
    for row in rows:
        if row["amount"] is None:
            continue
        count += 1
        total += row["amount"]
        if largest is None or row["amount"] > largest:
            largest = row["amount"]
    return {"count": count, "total": total, "largest": largest}
'''
# The request, the start of the answer, and the temperature.
TASKS = {
    "edit prose": (f"Rewrite this text with 'boat' in place of 'ferry'.\n\n{PASSAGE}", "The boat", 0.0),
    "edit code": (f"Rename the function to describe.\n\n```python\n{FUNCTION}```", "```python\ndef describe", 0.0),
    "story": ("Write a story about a lighthouse keeper.", "", 0.8),
    "explain": ("Explain why the sea has tides.", "", 0.8),
}


def generate(command: list[str], request: str, start: str, temperature: float) -> dict[str, Any]:
    prompt = f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n{start}"
    settings = ["--prompt", prompt, "--temperature", str(temperature), "--seed", "1", "--max-tokens", "160", "--json"]
    result: dict[str, Any] = json.loads(subprocess.run(command + settings, stdout=subprocess.PIPE, check=True).stdout)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keel", default="keel", help="the program")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=5)
    arguments, others = parser.parse_known_args()
    command = [arguments.keel, "generate", arguments.model, *others]

    print(f"{'':<12}{'tokens':>7}{'a pass':>8}{'plain':>9}{'guessing':>10}{'ratio':>7}  same tokens")
    for name, task in TASKS.items():
        pairs = [
            (generate(command, *task), generate([*command, "--speculate", "7"], *task))
            for _ in range(arguments.repeats)
        ]
        plain, guessing = (max(runs, key=lambda run: run["tokensPerSecond"]) for runs in zip(*pairs, strict=True))
        tokens = len(guessing["ids"])
        before, after = plain["tokensPerSecond"], guessing["tokensPerSecond"]
        print(
            f"{name:<12}{tokens:>7}{tokens / (tokens - guessing['acceptedTokens']):>8.2f}{before:>9.1f}{after:>10.1f}"
            f"{after / before:>7.2f}  {plain['ids'] == guessing['ids']}"
        )


if __name__ == "__main__":
    main()
