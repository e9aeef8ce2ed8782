#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <catch2/catch_test_macros.hpp>

namespace keel::test {

/// Holds a stream while it lasts.
class Gate {
public:
    explicit Gate(cudaStream_t stream) : stream_(stream) {
        const auto wait = [](void* open) { static_cast<std::atomic<bool>*>(open)->wait(false); };
        REQUIRE(cudaLaunchHostFunc(stream, wait, &open_) == cudaSuccess);
    }
    Gate(const Gate&) = delete;
    Gate& operator=(const Gate&) = delete;
    ~Gate() {
        open_ = true;
        open_.notify_all();
        cudaStreamSynchronize(stream_);
    }

private:
    cudaStream_t stream_;
    std::atomic<bool> open_ = false;
};

}  // namespace keel::test
