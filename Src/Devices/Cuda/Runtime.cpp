#include "Devices/Cuda/Runtime.h"

#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "Common/Format.h"
#include "Devices/Cuda/Driver.h"

import Keel.Compute;

namespace keel {
namespace {

std::atomic<bool> unloading{false};

/// The runtime reports device 0 on a thread that never chose one, and selecting that would create a context there.
bool threadHasChosenDevice() {
    CUcontext current = nullptr;
    return KEEL_DRIVER(cuCtxGetCurrent, 12000)(&current) == CUDA_SUCCESS && current != nullptr;
}

/// The driver gives these to every later call of the process, so Keel keeps no mark of its own.
bool isFatal(cudaError_t status) {
    switch (static_cast<int>(status)) {
        case 226:  // cudaErrorContained, which older toolkits lack.
        case 721:  // cudaErrorTensorMemoryLeak, likewise.
        case cudaErrorECCUncorrectable:
        case cudaErrorIllegalAddress:
        case cudaErrorLaunchTimeout:
        case cudaErrorAssert:
        case cudaErrorHardwareStackError:
        case cudaErrorIllegalInstruction:
        case cudaErrorMisalignedAddress:
        case cudaErrorInvalidAddressSpace:
        case cudaErrorInvalidPc:
        case cudaErrorLaunchFailure:
        case cudaErrorMpsClientTerminated:
        case cudaErrorExternalDevice: return true;
        default: return false;
    }
}

}  // namespace

void checkCuda(cudaError_t status, std::string_view action) {
    if (status == cudaSuccess) return;
    cudaGetLastError();
    const std::string message =
        formatted("CUDA failed while {}: {} ({})", action, cudaGetErrorString(status), cudaGetErrorName(status));
    if (isFatal(status)) throw FatalDeviceError(message + ". The GPU cannot be used again until the process restarts");
    if (status == cudaErrorMemoryAllocation) throwOutOfMemory(message);
    throw std::runtime_error(message);
}

void throwOutOfMemory(const std::string& message) {
    throw OutOfMemory{message};
}

void* findInDriver(const char* name, unsigned version) {
    void* function = nullptr;
    checkCuda(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault), "finding the driver");
    if (function == nullptr) throw std::runtime_error(formatted("the NVIDIA driver has no {}", name));
    return function;
}

DeviceScope::DeviceScope(int device) {
    if (unloading) throw std::runtime_error("the GPU cannot be used once the process has begun to exit");
    int current = 0;
    checkCuda(cudaGetDevice(&current), "reading the current device");
    const bool chosen = threadHasChosenDevice();
    if (!chosen || current != device) checkCuda(cudaSetDevice(device), "selecting the device");
    if (chosen && current != device) restored_ = current;
    [[maybe_unused]] static const bool isWatching = (watchForExit(), true);
}

DeviceScope::~DeviceScope() {
    if (restored_ >= 0 && cudaSetDevice(restored_) != cudaSuccess) cudaGetLastError();
}

OwnedStream makeStream(int device) {
    cudaStream_t stream = nullptr;
    checkCuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    return {stream, {device}};
}

void watchForExit() noexcept {
    std::atexit([] { unloading = true; });
}

bool cudaIsUnloading() noexcept {
    return unloading;
}

}  // namespace keel
