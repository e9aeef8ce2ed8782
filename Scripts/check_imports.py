"""Checks that each folder imports and includes only the layers beneath it."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

UMBRELLA = "Keel.ixx"
HEADERS = "Keel"
COMMON = "Common"
FOUNDATIONS = {"Compute", "Devices", "Graph", "Formats", "Kernels", "Operations", "Ranks"}
PUBLIC = (FOUNDATIONS - {"Kernels"}) | {"Models", "Chat", "Pipeline", "Vision", "Check", "Training", "FineTuning"}

# The library's layers, each with those that it may use besides itself.
LIBRARY = {
    COMMON: set(),
    "Compute": set(),
    "Devices": {"Compute"},
    "Graph": {"Compute"},
    "Formats": {"Compute"},
    "Kernels": {"Compute", "Devices"},
    "Ranks": {"Compute", "Devices", "Graph", "Kernels"},
    "Operations": {"Compute", "Graph", "Kernels", "Ranks"},
    "Models": FOUNDATIONS,
    "ByName": (FOUNDATIONS - {"Kernels"}) | {"Pipeline", "Training"},
    "Chat": {"Compute", "Formats", "Graph", "Models", "Ranks"},
    "Pipeline": FOUNDATIONS,
    "Vision": FOUNDATIONS | {"Models", "Pipeline"},
    "Training": FOUNDATIONS,
    "FineTuning": (FOUNDATIONS - {"Kernels"}) | {"Models", "Chat", "Training"},
    "Check": FOUNDATIONS | {"Models", "Vision"},
    UMBRELLA: PUBLIC,
    HEADERS: PUBLIC,
}
# These see the library as a user does: its public modules, and only the headers meant for users.
CLIENTS = {"CApi", "Cli", "Python", "Samples", "Server"}

SUFFIXES = {".cpp", ".cu", ".cuh", ".h", ".ixx"}
DECLARATION = re.compile(r"^export\s+module\s+([\w.]+)\s*;", re.MULTILINE)
IMPORT = re.compile(r"\s*(?:export\s+)?import\s+(Keel[\w.]*)\s*;")
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


class Checkout:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.sources = sorted(
            path for top in ("Src", "Samples") for path in (self.root / top).rglob("*") if path.suffix in SUFFIXES
        )
        self.layer_of_module = {
            module: self.layer_of(path)
            for path in self.sources
            for module in DECLARATION.findall(path.read_text(encoding="utf-8"))
        }

    def layer_of(self, path: Path) -> str:
        parts = path.relative_to(self.root).parts
        return parts[1] if parts[0] == "Src" else parts[0]

    def layer_of_header(self, header: str, includer: Path) -> str | None:
        """None for a header from outside the checkout."""
        for folder in (includer.parent, self.root / "Src"):
            path = (folder / header).resolve()
            if path.is_file() and path.is_relative_to(self.root):
                return self.layer_of(path)
        return None

    def violations(self, path: Path) -> Iterator[str]:
        layer = self.layer_of(path)
        name = path.relative_to(self.root)
        if layer not in LIBRARY and layer not in CLIENTS:
            yield f"{name}: {layer} is not in the table in Scripts/check_imports.py"
            return
        headers = {layer, *LIBRARY.get(layer, [HEADERS])}
        modules = {layer, UMBRELLA, *PUBLIC} if layer in CLIENTS else headers
        if layer in ("CApi", "Python"):
            modules = modules | {"ByName"}
        if layer == "Cli":
            headers = headers | {"Server"}
        # These small helpers know nothing of Keel. They are not installed, so users cannot have them.
        if layer not in ("Samples", HEADERS):
            headers = headers | {COMMON}

        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            if match := IMPORT.match(line):
                used = self.layer_of_module.get(match[1])
                if used is None:
                    yield f"{name}:{number}: no file declares the module {match[1]}"
                elif used not in modules:
                    yield f"{name}:{number}: {layer} may not import {match[1]}, which belongs to {used}"
            elif match := INCLUDE.match(line):
                used = self.layer_of_header(match[1], path)
                if used is not None and used not in headers:
                    yield f"{name}:{number}: {layer} may not include {match[1]}, which belongs to {used}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", nargs="?", type=Path, default=Path(__file__).parent.parent)
    checkout = Checkout(parser.parse_args().checkout)
    if not checkout.sources:
        parser.error(f"there are no sources in {checkout.root / 'Src'}")
    violations = [violation for path in checkout.sources for violation in checkout.violations(path)]
    for violation in violations:
        print(violation, file=sys.stderr)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
