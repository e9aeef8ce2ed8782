"""Checks the links of the README and the manual, and that their C, C++ and CUDA comes from programs that are built.

Such a block opens with a comment that names a file, such as `// Samples/Generate.cpp`. Its other lines must be in that
file, in the same order. Indentation, blank lines and lines of `// ...` do not count.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

LANGUAGES = {"c", "c++", "cpp", "cu", "cuda"}
BLOCK = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)
ORIGIN = re.compile(r"// ((?:Samples|Tests/Package)/\S+)")
LINK = re.compile(r"\]\((?!\w+:)([^)#]*)(?:#([^)]*))?\)")
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)


def without_blocks(text: str) -> str:
    """Keeps the line numbers."""
    return BLOCK.sub(lambda block: "\n" * block[0].count("\n"), text)


def anchors(page: Path) -> set[str]:
    headings = HEADING.findall(without_blocks(page.read_text(encoding="utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def fault_of_block(lines: list[str], root: Path) -> str | None:
    origin = ORIGIN.fullmatch(lines[0]) if lines else None
    if origin is None or not (root / origin[1]).is_file():
        return "the block must open with a comment that names its file in Samples/ or Tests/Package/"
    remaining = (line.strip() for line in (root / origin[1]).read_text(encoding="utf-8").splitlines())
    for line in map(str.strip, lines[1:]):
        if line not in ("", "// ...") and line not in remaining:
            return f"{origin[1]} lacks this line, or has it earlier: {line}"
    return None


def faults(page: Path, root: Path) -> Iterator[tuple[int, str]]:
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        if block[1].strip() in LANGUAGES and (fault := fault_of_block(block[2].splitlines(), root)):
            yield text.count("\n", 0, block.start()) + 1, fault

    for number, line in enumerate(without_blocks(text).splitlines(), 1):
        for path, anchor in LINK.findall(re.sub(r"`[^`]*`", "", line)):
            target = page.parent / path if path else page
            if not target.exists():
                yield number, f"there is no {path}"
            elif anchor and target.suffix == ".md" and anchor not in anchors(target):
                yield number, f"{target.name} has no heading #{anchor}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", nargs="?", type=Path, default=Path(__file__).parent.parent)
    root = parser.parse_args().checkout
    pages = [root / "README.md", root / "CHANGELOG.md", *sorted(root.glob("Docs/*.md"))]
    found = [f"{page.relative_to(root)}:{number}: {fault}" for page in pages for number, fault in faults(page, root)]
    for message in found:
        print(message, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
