#pragma once

#include <stdexcept>

namespace keel {

/// The GPU is lost to this process, after an illegal address in any of its kernels, say. Every later call that needs
/// the GPU, on any context, throws the same. Objects can still be destroyed, and the CPU device still works.
class FatalDeviceError : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

}  // namespace keel
