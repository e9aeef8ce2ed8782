"""Usage: installed.py MODEL PROMPT. Checks that the installed package stands alone, and continues the prompt."""

import subprocess
import sys
from pathlib import Path

import numpy  # noqa: F401 - Loading it first brings in the system's C++ runtime, which may be older than Keel's.

# isort: split
import keel

package = Path(keel.__file__).resolve().parent
(extension,) = package.glob("_keel.*.so")
system = ("libc.", "libdl.", "libm.", "libpthread.", "librt.", "/lib64/ld-linux", "linux-vdso")
for line in subprocess.check_output(["ldd", extension], text=True).splitlines():
    if not line.strip().startswith(system) and f"=> {package}/" not in line:
        sys.exit(f"the package lacks a library: {line}")

licences = [f"share/doc/Keel/Licences/{name}" for name in ("libjpeg-turbo", "libstdcxx", "nanobind", "xgrammar")]
for name in ("py.typed", "_keel.pyi", *licences):
    if not (package / name).exists():
        sys.exit(f"the package lacks {name}")

print(keel.LanguageModel(sys.argv[1]).generate(sys.argv[2], max_tokens=6))
