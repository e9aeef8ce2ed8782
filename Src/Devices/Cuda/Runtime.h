#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string>
#include <string_view>
#include <type_traits>

namespace keel {

/// Throws FatalDeviceError, OutOfMemory or std::runtime_error on failure, having cleared the thread's last error so
/// that nobody else trips on it.
void checkCuda(cudaError_t status, std::string_view action);

/// For a library that allocates for itself.
[[noreturn]] void throwOutOfMemory(const std::string& message);

/// Makes a device current on this thread, and afterwards restores the caller's.
class DeviceScope {
public:
    explicit DeviceScope(int device);
    DeviceScope(const DeviceScope&) = delete;
    DeviceScope& operator=(const DeviceScope&) = delete;
    ~DeviceScope();

private:
    int restored_ = -1;
};

/// Call it once CUDA, or one of its libraries, has started, so that Keel notices an exit ahead of their own handlers.
void watchForExit() noexcept;
/// Whether the process has begun to exit. From then on a call into the driver can crash, so owners leak instead.
bool cudaIsUnloading() noexcept;

/// Runs a clean-up call on a device, and swallows its failure.
template <class Release>
void releaseOn(int device, Release release) noexcept {
    if (cudaIsUnloading()) return;
    try {
        const DeviceScope scope{device};
        if (static_cast<int>(release()) != 0) cudaGetLastError();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a lost device has nothing left to release.
    }
}

template <auto Destroy>
struct DestroyOn {
    int device = 0;

    template <class Handle>
    void operator()(Handle handle) const noexcept {
        releaseOn(device, [handle] { return Destroy(handle); });
    }
};

/// Owns a handle of the CUDA runtime or one of its libraries.
template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, DestroyOn<Destroy>>;

using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;

/// A non-blocking stream on the current device, which is this one.
OwnedStream makeStream(int device);

}  // namespace keel
