"""Compares the serving rows of `keel-bench --json` with those of peer_vllm.py, and draws throughput against latency."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import pyplot

Rows = dict[str, dict[str, Any]]

AT_ONCE = (16, 64, 256)
COLOURS = {"Keel": "#0b62a4", "vLLM": "#c2571a"}
FORMATS = {"bf16": "-", "fp8": "--"}
LABEL_OFFSETS = {"bf16": (2, -13), "fp8": (-17, 5)}


def read_rows(reports: list[Path]) -> Rows:
    return {row["name"]: row for report in reports for row in json.loads(report.read_text())["results"]}


def draw(engines: dict[str, Rows], file: Path) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10})
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for engine, rows in engines.items():
        for weights, line in FORMATS.items():
            names = {count: f"serve.8b.{weights}.chat.x{count}" for count in AT_ONCE}
            points = {
                count: (rows[name]["latency"], rows[name]["value"]) for count, name in names.items() if name in rows
            }
            if not points:
                continue
            latencies, rates = zip(*points.values(), strict=True)
            axes.plot(latencies, rates, line, marker="o", color=COLOURS[engine], label=f"{engine}, {weights}")
            for count, point in points.items():
                axes.annotate(
                    str(count), point, xytext=LABEL_OFFSETS[weights], textcoords="offset points", color=COLOURS[engine]
                )
    axes.set_xlabel("Milliseconds a token for the median request, its prefill included")
    axes.set_ylabel("Generated tokens a second")
    axes.set_title("Chats at the 8B shape, by how many run at once", loc="left")
    axes.margins(0.08)
    axes.set(xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keel", type=Path, nargs="+", required=True, help="keel-bench's reports")
    parser.add_argument("--vllm", type=Path, nargs="+", required=True, help="peer_vllm.py's reports")
    parser.add_argument("--chart", type=Path, required=True, help="the SVG file to write")
    arguments = parser.parse_args()
    keel, vllm = read_rows(arguments.keel), read_rows(arguments.vllm)
    for name, peer in vllm.items():
        if name in keel:
            ours, theirs = keel[name]["value"], peer["value"]
            print(f"{name:<30}Keel {ours:>8.0f}  vLLM {theirs:>8.0f} {peer['unit']:<6}{ours / theirs:>6.2f}x")
    draw({"Keel": keel, "vLLM": vllm}, arguments.chart)


if __name__ == "__main__":
    main()
