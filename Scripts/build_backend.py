"""Builds the Python package for pip: scikit-build-core, inside the pinned toolchain.

Few systems' own compilers can build C++ modules. So unless CXX names one, this installs environment.yml as
Scripts/build does, into $KEEL_TOOLCHAIN, the checkout's .toolchain/ if it has one, or else ~/.cache/keel/toolchain.
"""

import os
import subprocess
from pathlib import Path

from scikit_build_core import build as backend
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, list[str] | str] | None

ROOT = Path(__file__).resolve().parent.parent
SET_UP = """
source Scripts/common.sh
use_toolchain
if [[ ${KEEL_CUDA:-AUTO} != OFF ]]; then use_cuda; fi
# Beside a GPU, a toolkit that does not work is an error rather than a reason to build for the CPU alone.
if has_gpu; then export KEEL_CUDA=${KEEL_CUDA:-ON}; fi
export CMAKE_EXECUTABLE=$toolchain/bin/cmake
env -0
"""


def has_own_compiler() -> bool:
    return bool(os.environ.get("CXX") or os.environ.get("CMAKE_TOOLCHAIN_FILE"))


def enter_toolchain() -> None:
    if has_own_compiler():
        return
    # pip's PYTHONPATH isolates the build, and would confuse the toolchain's own Python while that is installed.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if not environment.get("KEEL_TOOLCHAIN") and not (ROOT / ".toolchain").is_dir():
        # pip builds from git in a folder that it then removes.
        cache = Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        environment["KEEL_TOOLCHAIN"] = str(cache / "keel" / "toolchain")
    result = subprocess.run(["bash", "-c", SET_UP], cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        raise SystemExit("keel: could not set up the toolchain. To build with your own, set CXX")
    for entry in os.fsdecode(result.stdout).split("\0")[:-1]:
        name, _, value = entry.partition("=")
        os.environ[name] = value


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    """The toolchain has CMake and Ninja."""
    return backend.get_requires_for_build_wheel(config_settings) if has_own_compiler() else []


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Settings = None) -> str:
    enter_toolchain()
    return backend.prepare_metadata_for_build_wheel(metadata_directory, config_settings)


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    enter_toolchain()
    return backend.build_wheel(wheel_directory, config_settings, metadata_directory)
