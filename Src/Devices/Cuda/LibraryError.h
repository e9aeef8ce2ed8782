#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>
#include <string_view>

#include "Devices/Cuda/Runtime.h"

namespace keel {

/// Reports a failure of one of CUDA's libraries. They have no status for a device that an earlier kernel has broken, so
/// the runtime is asked first, with a call that waits for nothing and is allowed during a capture.
[[noreturn]] inline void throwLibraryError(std::string_view library, std::string_view action, std::string_view cause) {
    std::size_t free = 0;
    std::size_t total = 0;
    checkCuda(cudaMemGetInfo(&free, &total), action);
    cudaGetLastError();
    throw std::runtime_error(std::string{library} + " failed while " + std::string{action} + ": " + std::string{cause});
}

}  // namespace keel
