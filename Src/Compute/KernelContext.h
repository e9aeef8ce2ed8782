#pragma once

#include "Scratchpad.h"
#include "ThreadPool.h"

struct CUstream_st;

namespace keel {

struct CpuContext {
    ThreadPool* threads = nullptr;
};

struct GpuContext {
    CUstream_st* stream = nullptr;  ///< A cudaStream_t. Null is stream 0, so it does not mean that there is no GPU.
    int multiprocessors = 0;
};

/// All that a kernel's set-up and run are given besides their data. Only the half for its device is filled in.
struct KernelContext {
    CpuContext cpu;
    GpuContext gpu;
    Scratchpad* scratchpad = nullptr;

    bool onGpu() const noexcept { return gpu.multiprocessors > 0; }
};

}  // namespace keel
