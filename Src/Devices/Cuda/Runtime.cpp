#include "Devices/Cuda/Runtime.h"

#include <cuda.h>

#include <atomic>
#include <cstdlib>
#include <format>
#include <stdexcept>

namespace keel {
namespace {

std::atomic<bool> unloading{false};

/// Registered once CUDA has started, so that it runs ahead of CUDA's own exit handlers.
void watchForExit() {
    [[maybe_unused]] static const int registered = std::atexit([] { unloading = true; });
}

/// The runtime reports device 0 on a thread that never chose one, and selecting that would create a context there.
bool threadHasChosenDevice() {
    // Looked up rather than linked, so that the program starts on a machine with no driver.
    static const auto getCurrent = [] {
        void* function = nullptr;
        checkCuda(cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &function, 12000, cudaEnableDefault, nullptr),
                  "finding the driver");
        return reinterpret_cast<decltype(&cuCtxGetCurrent)>(function);
    }();
    CUcontext current = nullptr;
    return getCurrent != nullptr && getCurrent(&current) == CUDA_SUCCESS && current != nullptr;
}

}  // namespace

void checkCuda(cudaError_t status, std::string_view action) {
    if (status == cudaSuccess) return;
    cudaGetLastError();
    throw std::runtime_error(
        std::format("CUDA failed while {}: {} ({})", action, cudaGetErrorString(status), cudaGetErrorName(status)));
}

DeviceScope::DeviceScope(int device) {
    int current = 0;
    checkCuda(cudaGetDevice(&current), "reading the current device");
    const bool chosen = threadHasChosenDevice();
    if (!chosen || current != device) checkCuda(cudaSetDevice(device), "selecting the device");
    if (chosen && current != device) restored_ = current;
    watchForExit();
}

DeviceScope::~DeviceScope() {
    if (restored_ >= 0 && cudaSetDevice(restored_) != cudaSuccess) cudaGetLastError();
}

bool cudaIsUnloading() noexcept {
    return unloading;
}

}  // namespace keel
