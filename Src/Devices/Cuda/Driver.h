#pragma once

#include <cuda.h>

namespace keel {

/// Throws std::runtime_error if the driver lacks the function, as that version of CUDA declared it.
void* findInDriver(const char* name, unsigned version);

}  // namespace keel

/// A function of the driver. It is looked up rather than linked, so that the program starts on a machine with none.
#define KEEL_DRIVER(function, version)                                       \
    [] {                                                                     \
        static void* const found = ::keel::findInDriver(#function, version); \
        return reinterpret_cast<decltype(&(function))>(found);               \
    }()
