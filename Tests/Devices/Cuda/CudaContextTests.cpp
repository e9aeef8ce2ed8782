#include <cuda_runtime_api.h>

#include <atomic>
#include <map>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

/// What the CUDA runtime has been asked for, seen through the linker and apart from Keel's own count.
struct Ledger {
    std::mutex mutex;
    std::map<void*, std::size_t> live;
    std::size_t bytes = 0;
    std::size_t peak = 0;
    std::size_t calls = 0;

    cudaError_t add(cudaError_t status, void* data, std::size_t size) {
        const std::scoped_lock lock{mutex};
        ++calls;
        if (status == cudaSuccess) peak = std::max(peak, bytes += live[data] = size);
        return status;
    }

    void remove(void* data) {
        const std::scoped_lock lock{mutex};
        if (const auto entry = live.extract(data)) bytes -= entry.mapped();
    }
};

Ledger device;
Ledger pinned;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker chooses these names.
extern "C" {
decltype(cudaMalloc) __real_cudaMalloc;
decltype(cudaFree) __real_cudaFree;
decltype(cudaHostAlloc) __real_cudaHostAlloc;
decltype(cudaFreeHost) __real_cudaFreeHost;

cudaError_t __wrap_cudaMalloc(void** data, std::size_t bytes) {
    const cudaError_t status = __real_cudaMalloc(data, bytes);
    return device.add(status, *data, bytes);
}
cudaError_t __wrap_cudaFree(void* data) {
    device.remove(data);
    return __real_cudaFree(data);
}
cudaError_t __wrap_cudaHostAlloc(void** data, std::size_t bytes, unsigned flags) {
    const cudaError_t status = __real_cudaHostAlloc(data, bytes, flags);
    return pinned.add(status, *data, bytes);
}
cudaError_t __wrap_cudaFreeHost(void* data) {
    pinned.remove(data);
    return __real_cudaFreeHost(data);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

TEST_CASE("A CUDA context refuses other devices", "[cuda]") {
    CHECK_REFUSED(CudaExecutionContext{DeviceId::cpu()}, std::invalid_argument, "not cpu");
    CHECK_THROWS_AS(CudaExecutionContext{DeviceId::cuda(9999)}, std::runtime_error);
    CHECK(device.bytes == 0);
}

TEST_CASE("A CUDA context owns its stream, handles and workspace", "[cuda]") {
    const auto owner = contextOn(Cuda::id);
    auto& context = dynamic_cast<CudaExecutionContext&>(*owner);
    unsigned flags = 0;
    REQUIRE(cudaStreamGetFlags(context.getStream(), &flags) == cudaSuccess);
    CHECK(flags == cudaStreamNonBlocking);
    CHECK(context.getCublasLtWorkspaceSize() == (context.getSpec().architecture >= 90 ? 32U : 4U) << 20);
    CHECK(device.live.at(context.getCublasLtWorkspace()) == context.getCublasLtWorkspaceSize());

    const void* handle = nullptr;
    const void* generator = nullptr;
    std::jthread{[&] {
        handle = context.getCublasLtHandle();
        generator = context.getCurandGenerator();
    }}.join();
    CHECK(handle != nullptr);
    CHECK(generator != nullptr);
    CHECK(context.getCublasLtHandle() == handle);
    CHECK(context.getCurandGenerator() == generator);
}

TEST_CASE("The CUDA runtime is asked for exactly the planned bytes", "[cuda]") {
    const auto folder = sourcePath(GENERATE("Models/keel-tiny", "Tests/Data/Models/gpt2"));
    const GeneratorOptions options{
        .type = GENERATE(DType::BF16, DType::F32), .sequences = 3, .replay = GENERATE(true, false)};
    device.peak = 0;
    {
        const auto context = contextOn(Cuda::id);
        const Footprint planned = Generator::footprint(context->getSpec(), ModelConfig::read(folder), options);
        Generator generator{*context, folder, options};
        CHECK(device.bytes == planned.total());
        CHECK(device.peak == planned.peak());
        CHECK(pinned.bytes == planned.pinned);

        const std::size_t calls = device.calls + pinned.calls;
        const std::vector<std::int32_t> ids(200, 7);
        generator.generate({.prompt = ids, .maxTokens = 20, .sampling = {.temperature = 1, .topK = 5}});
        generator.score(ids);
        CHECK(device.calls + pinned.calls == calls);
    }
    CHECK(device.bytes == 0);
    CHECK(pinned.bytes == 0);
}

TEST_CASE("A capture that throws or is broken leaves the context usable", "[cuda]") {
    const auto context = contextOn(Cuda::id);
    const TensorView tensor{context->getDeviceScratchBuffer(4), DType::F32, {1}};
    CHECK_THROWS_AS(context->record([] { throw std::domain_error("mine"); }), std::domain_error);
    CHECK(context->record([&] { context->synchronize(); }) == nullptr);

    context->fillUniform(tensor, 3, 3);
    const auto recording = context->record([&] { context->fillBytes(tensor.data, 0, 4); });
    CHECK(download(*context, tensor).front() == 3);
    recording->replay();
    CHECK(download(*context, tensor).front() == 0);
}

TEST_CASE("Contexts on two threads load and generate side by side", "[cuda]") {
    contextOn(Cuda::id);
    const auto generate = [] {
        CudaExecutionContext context{Cuda::id};
        Generator generator{context, sourcePath("Models/keel-tiny"), {.chunk = 16}};
        return generator.generate({.prompt = {5, 60, 700}, .maxTokens = 40}).ids;
    };
    const std::vector<std::int32_t> alone = generate();
    std::atomic<int> agreed = 0;
    const auto work = [&] {
        for (int round = 0; round < 4; ++round) agreed += generate() == alone ? 1 : 0;
    };
    {
        const std::jthread first{work};
        const std::jthread second{work};
    }
    CHECK(agreed == 8);
}
