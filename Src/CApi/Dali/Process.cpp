// What belongs to no pipeline: memory and plugins.

#include <dali/operators.h>
#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

// This imports, so it comes last.
#include "CApi/Dali/Session.h"

using namespace keel;
using namespace keel::capi;

namespace {

namespace fs = std::filesystem;

/// DALI's plugins are the whole process's.
struct Plugins {
    std::mutex mutex;
    std::map<std::string, OperatorType> types;
};

Plugins& plugins() {
    static Plugins all;
    return all;
}

void loadFile(const fs::path& library) {
    const std::vector<OperatorType> types = loadPlugin(library);
    const std::scoped_lock lock{plugins().mutex};
    for (const OperatorType& type : types) plugins().types.insert_or_assign(type.name, type);
}

/// As in DALI, a folder that is absent has no plugins.
void loadFolder(const fs::path& folder) {
    if (!fs::is_directory(folder)) return;
    const std::set<fs::path> sorted{fs::recursive_directory_iterator{folder}, {}};
    for (const fs::path& path : sorted) {
        const std::string name = path.filename();
        if (name.starts_with("libdali_") && name.ends_with(".so") && is_regular_file(path)) loadFile(path);
    }
}

fs::path folderOfThisLibrary() {
    Dl_info library{};
    if (dladdr(&plugins(), &library) == 0) throw std::runtime_error("the loader cannot say where this library is");
    return fs::path{library.dli_fname}.parent_path();
}

int tryToAllocate(std::size_t bytes, MemoryKind kind, int gpu) try {
    tryAllocation(bytes, kind, gpu);
    return 0;
} catch (const OutOfMemory&) {
    return -1;
}

}  // namespace

std::vector<OperatorType> keel::capi::pluginTypes() {
    const std::scoped_lock lock{plugins().mutex};
    std::vector<OperatorType> types;
    for (const auto& [name, type] : plugins().types) types.push_back(type);
    return types;
}

int keel::capi::currentGpu() {
    int gpu = 0;
#if KEEL_HAS_CUDA
    // With no usable GPU, making a context on the first gives the reason.
    if (cudaGetDevice(&gpu) != cudaSuccess) cudaGetLastError();
#endif
    return gpu;
}

void keel::capi::tryAllocation(std::size_t bytes, MemoryKind kind, int gpu) {
    makeContext(DeviceId::cuda(gpu >= 0 ? gpu : currentGpu()))->allocate(bytes, kind);
}

void daliInitialize() {}

void daliInitOperators() {}

void* daliAlloc(size_t bytes) {
    return std::malloc(bytes);
}

void daliFree(void* memory) {
    std::free(memory);
}

void daliReleaseUnusedMemory() {}

int daliPreallocateDeviceMemory(size_t bytes, int device) {
    return asDali(__func__, [&] { return tryToAllocate(bytes, MemoryKind::Device, device); });
}

int daliPreallocatePinnedMemory(size_t bytes) {
    return asDali(__func__, [&] { return tryToAllocate(bytes, MemoryKind::Pinned, -1); });
}

void daliLoadLibrary(const char* path) {
    asDali(__func__, [&] { loadFile(required(path, "path")); });
}

void daliLoadPluginDirectory(const char* folder) {
    asDali(__func__, [&] { loadFolder(required(folder, "folder")); });
}

void daliLoadDefaultPlugins() {
    asDali(__func__, [] {
        const char* const listed = std::getenv("DALI_PRELOAD_PLUGINS");
        if (listed == nullptr) return loadFolder(folderOfThisLibrary() / "plugin");
        std::istringstream paths{listed};
        for (std::string path; std::getline(paths, path, ':');) {
            if (!path.empty()) fs::is_directory(path) ? loadFolder(path) : loadFile(path);
        }
    });
}
