"""Runs clang-tidy on units of a build, using a newer Clang than the one that built them.

From version 22 clang-tidy passes over system headers, which take most of an older one's time. It reads only its own
version's module files and precompiled headers, so those are compiled again for it.
"""

import argparse
import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Unit:
    source: str
    language: str = "c++"
    flags: list[str] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)
    product: str | None = None  # A module file or a precompiled header.


def name_of_header(path: str) -> str:
    """Every target's precompiled header has the same name, in a folder that is named for the target."""
    return Path(path).parent.name + ".pch"


def read_unit(entry: dict[str, str]) -> Unit:
    """Takes a compile command apart. CMake's module map, an @file, names what the unit imports and provides."""
    unit = Unit(entry["file"])
    words = shlex.split(entry["command"])
    if "-emit-pch" in words:
        unit.language, unit.product = "c++-header", name_of_header(entry["output"])
    for word in words[1 : words.index("-o")]:
        if word.endswith(".pch"):
            unit.needs.append(name_of_header(word))
            unit.flags.append(name_of_header(word))
        elif not word.startswith("@"):
            unit.flags.append(word)
        else:
            for option in shlex.split((Path(entry["directory"]) / word[1:]).read_text(encoding="utf-8")):
                if option.startswith("-fmodule-file="):
                    unit.needs.append(Path(option).name)
                elif option.startswith("-fmodule-output="):
                    unit.language, unit.product = "c++-module", Path(option).name
    return unit


def ninja_lines(units: list[Unit], tools: Path, toolchain: Path) -> Iterator[str]:
    """A check makes no file, so it always runs."""
    # The same headers as the build sees. Warnings are the build's business.
    common = ["-isystem", f"{toolchain}/include", f"--gcc-toolchain={toolchain}", "-w", "-fprebuilt-module-path=."]
    common.append(f"--sysroot={toolchain}/x86_64-conda-linux-gnu/sysroot")

    def command(*words: str) -> str:
        return "  line = " + shlex.join(words).replace("$", "$$")

    yield "rule compile\n  command = $line -o $out -MD -MT $out -MF $out.d\n  depfile = $out.d"
    yield "rule check\n  command = $line"
    for number, unit in enumerate(units):
        flags = [*common, *unit.flags, "-x", unit.language]
        if unit.product:
            yield f"build {unit.product}: compile {' '.join(unit.needs)}"
            yield command(f"{tools}/bin/clang-22", *flags, "--precompile", unit.source)
        yield f"build check-{number}: check {' '.join(unit.needs)}"
        yield command(f"{tools}/bin/clang-tidy", "--quiet", unit.source, "--", *flags)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", type=Path, required=True, help="the prefix that has Clang 22")
    parser.add_argument("--toolchain", type=Path, required=True, help="the prefix that the build used")
    parser.add_argument("--build", type=Path, required=True, help="a finished build")
    parser.add_argument("--into", type=Path, required=True, help="a folder for the module files")
    parser.add_argument("sources", type=Path, nargs="+", help="any that the build does not compile are passed over")
    arguments = parser.parse_args()

    entries = json.loads((arguments.build / "compile_commands.json").read_text(encoding="utf-8"))
    by_source = {entry["file"]: entry for entry in entries if entry["file"].endswith((".cpp", ".ixx", ".cxx"))}
    units = [read_unit(entry) for entry in by_source.values()]
    wanted = {source.resolve() for source in arguments.sources}
    targets = [f"check-{number}" for number, unit in enumerate(units) if Path(unit.source).resolve() in wanted]
    if not targets:
        return 0

    arguments.into.mkdir(parents=True, exist_ok=True)
    lines = ninja_lines(units, arguments.tools.resolve(), arguments.toolchain.resolve())
    (arguments.into / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return subprocess.call(["ninja", "--quiet", "-k", "0", *targets], cwd=arguments.into)


if __name__ == "__main__":
    sys.exit(main())
