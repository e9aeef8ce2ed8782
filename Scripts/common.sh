# shellcheck shell=bash
# What the scripts share: the pinned toolchain, the CUDA toolkit and model downloads. Source it; do not run it.

set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
toolchain=$root/.toolchain
# conda's GCC, which nvcc needs, cannot link from a folder whose path has a space.
if [[ $root == *[[:space:]]* ]]; then toolchain=${XDG_CACHE_HOME:-$HOME/.cache}/keel/toolchain; fi
toolchain=$(realpath -m "${KEEL_TOOLCHAIN:-$toolchain}")
export KEEL_TOOLCHAIN=$toolchain
gcc_name=x86_64-conda-linux-gnu-g++

# The real models that Scripts/run shows and the tests check, in order of preference.
# shellcheck disable=SC2034
hub_models=(HuggingFaceTB/SmolLM2-135M-Instruct openai-community/gpt2)

say() { printf 'keel: %s\n' "$*" >&2; }
fail() { say "$@"; exit 1; }

# timed STAGE COMMAND...
timed() {
    local start=$SECONDS
    "${@:2}" || return
    say "$1: $((SECONDS - start)) s"
}

is_preset() { grep --quiet --fixed-strings "\"name\": \"$1\"" "$root"/CMake*Presets.json; }

# Prints the comment that opens the calling script, and ends it, if the argument asks for that.
offer_help() {
    case ${1:-} in -h | --help) sed -n '2,/^[^#]/s/^# \?//p' "$0"; exit ;; esac
}

# Runs a sanitized program. On kernels that spread addresses widely, a sanitizer finds its own ranges taken.
without_address_randomization() {
    if setarch --addr-no-randomize true 2>/dev/null; then setarch --addr-no-randomize "$@"; else "$@"; fi
}

has_gpu() { [[ $(nvidia-smi --list-gpus 2>/dev/null) == GPU* ]]; }

# Prints the path of a conda client, which it downloads if the machine has none.
find_installer() {
    command -v micromamba || command -v mamba || command -v conda && return
    local installer=$root/build/micromamba/bin/micromamba
    local url=https://github.com/mamba-org/micromamba-releases/releases/download/2.9.0-0/micromamba-linux-64
    local checksum=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3
    local advice='Install micromamba (https://mamba.readthedocs.io), mamba or conda, and run this again.'
    if [[ ! -x $installer ]]; then
        say "found no micromamba, mamba or conda; downloading $url"
        mkdir -p "${installer%/*}"
        curl --fail --silent --show-error --location --output "$installer" "$url" ||
            wget --quiet --output-document "$installer" "$url" || fail "could not download it. $advice"
        [[ $(sha256sum <"$installer") == "$checksum "* ]] || fail "the download has the wrong checksum. $advice"
        chmod +x "$installer"
    fi
    echo "$installer"
}

# install_packages PREFIX NAME[=VERSION]...
# Looks at conda's own records first, so that an environment that is up to date needs no client and no network.
install_packages() {
    local prefix=$1 spec name version missing=() verb=create installer
    shift
    for spec; do
        IFS='=' read -r name version <<<"$spec"
        compgen -G "$prefix/conda-meta/$name-${version:-[0-9]*}[-.]*" >/dev/null || missing+=("$spec")
    done
    ((${#missing[@]} > 0)) || return 0

    [[ $(uname -sm) == 'Linux x86_64' ]] ||
        fail "the pinned toolchain is for Linux on x86-64. Elsewhere, use your own with: cmake --preset release"
    installer=$(find_installer) || exit
    say "installing into $prefix: ${missing[*]}"
    [[ -d $prefix/conda-meta ]] && verb=install
    "$installer" "$verb" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2 ||
        fail "could not install from conda-forge"
}

# Installs what environment.yml pins and points the shell and CMake at it.
use_toolchain() {
    local specs
    [[ $toolchain != *[[:space:]]* ]] ||
        fail "the toolchain cannot go in '$toolchain'. Set KEEL_TOOLCHAIN to a folder whose path has no space"
    mapfile -t specs < <(sed -n '/^dependencies:/,$s/^ *- *\([^ #]*\).*/\1/p' "$root/environment.yml")
    install_packages "$toolchain" "${specs[@]}"
    export PATH=$toolchain/bin:$PATH CXX=$toolchain/bin/clang++ CMAKE_PREFIX_PATH=$toolchain
    export CMAKE_CUDA_COMPILER_LAUNCHER=ccache
}

# Points CMake at the installed CUDA toolkit. A machine with a GPU and no toolkit gets one that its driver can run.
use_cuda() {
    local extras=$toolchain/cuda nvcc driver version=13.0
    nvcc=$(command -v "${CUDACXX:-nvcc}" || command -v "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" || true)
    if [[ -z $nvcc ]]; then
        has_gpu || return 0
        driver=$(nvidia-smi --id=0 --query-gpu=driver_version --format=csv,noheader)
        # Any driver for CUDA 12 runs 12.9's machine code, and FP8 prefill is slower with an older cuBLASLt.
        ((${driver%%.*} >= 580)) || version=12.9
        install_packages "$extras" "cuda-version=$version" cuda-nvcc-impl cuda-cudart-dev cuda-nvtx-dev \
            libcublas-dev libcurand-dev
        nvcc=$extras/bin/nvcc
        CMAKE_PREFIX_PATH+=:$extras/targets/x86_64-linux
        # CMake assumes that the loader knows where a compiler's own libraries are.
        export LDFLAGS="${LDFLAGS:-} -Wl,-rpath,$extras/targets/x86_64-linux/lib"
    fi
    export CUDACXX=$nvcc CUDAHOSTCXX=$toolchain/bin/$gcc_name

    # CUDA 12 refuses GCC 15 as its host compiler.
    if [[ $("$nvcc" --version) == *'release 12.'* ]]; then
        install_packages "$extras" gxx_impl_linux-64=13 sysroot_linux-64=2.28
        CUDAHOSTCXX=$extras/bin/$gcc_name
        # That compiler brings a second copy of the C library, which must stay out of the link.
        local sysroot=$extras/x86_64-conda-linux-gnu/sysroot
        export CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES_EXCLUDE="$sysroot/lib;$sysroot/usr/lib"
    fi
}

described_by=(--include '*.json' --include vocab.txt --include merges.txt --include tokenizer.model
    --include '*.jinja' --include adapter_model.safetensors)
revision_of() { if [[ $1 == *@* ]]; then echo "${1#*@}"; else echo main; fi; }

# Prints the folder in the Hugging Face cache that holds the named model, after downloading the files that Keel reads.
fetch_model() {
    local files=("${described_by[@]}" --include 'model*.safetensors' --revision "$(revision_of "$1")") folder
    has_weights() { compgen -G "$folder/*model.safetensors*" >/dev/null; }
    # The cache is asked first because asking the hub takes a round trip for each file, or a timeout.
    if folder=$(HF_HUB_OFFLINE=1 hf download --quiet "${1%@*}" "${files[@]}" 2>/dev/null) && has_weights; then
        echo "$folder"
        return
    fi
    say "downloading $1"
    folder=$(hf download --quiet "${1%@*}" "${files[@]}") && has_weights && echo "$folder"
}

# Fetches all but a model's weights. An index of them would make fetch_model think that it had them.
fetch_description() {
    hf download --quiet "${1%@*}" "${described_by[@]}" --exclude '*.index.json' --revision "$(revision_of "$1")"
}
