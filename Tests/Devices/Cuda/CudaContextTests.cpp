#include <cuda_runtime_api.h>
#include <curand.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "Support/Checks.h"
#include "Support/Faults.h"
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
        if (status != cudaSuccess) return status;
        peak = std::max(peak, bytes += live[data] = size);
        countLive(1);
        return status;
    }

    void remove(void* data) {
        const std::scoped_lock lock{mutex};
        if (const auto entry = live.extract(data)) {
            bytes -= entry.mapped();
            countLive(-1);
        }
    }
};

Ledger device;
Ledger pinned;

/// Stands in for a second GPU. When it is not negative, it is the device that the runtime reports as current.
thread_local int pretendedDevice = -1;
thread_local int callsOnWrongDevice = 0;

void expectOwnDevice() {
    if (pretendedDevice > 0) ++callsOnWrongDevice;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker chooses these names.
extern "C" {
cudaError_t __real_cudaMalloc(void** data, std::size_t bytes);
decltype(cudaFree) __real_cudaFree;
cudaError_t __real_cudaHostAlloc(void** data, std::size_t bytes, unsigned flags);
decltype(cudaFreeHost) __real_cudaFreeHost;
decltype(cudaGetDevice) __real_cudaGetDevice;
decltype(cudaSetDevice) __real_cudaSetDevice;
decltype(cudaEventRecord) __real_cudaEventRecord;
decltype(cudaLaunchKernelExC) __real_cudaLaunchKernelExC;

cudaError_t __wrap_cudaGetDevice(int* index) {
    *index = pretendedDevice;
    return pretendedDevice >= 0 ? cudaSuccess : __real_cudaGetDevice(index);
}
cudaError_t __wrap_cudaSetDevice(int index) {
    if (pretendedDevice < 0) return __real_cudaSetDevice(index);
    pretendedDevice = index;
    return cudaSuccess;
}
cudaError_t __wrap_cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    expectOwnDevice();
    return __real_cudaEventRecord(event, stream);
}
cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
    expectOwnDevice();
    return __real_cudaLaunchKernelExC(config, kernel, arguments);
}
cudaError_t __wrap_cudaMalloc(void** data, std::size_t bytes) {
    expectOwnDevice();
    const cudaError_t status = strikes(Fault::Allocation) ? cudaErrorMemoryAllocation : __real_cudaMalloc(data, bytes);
    return device.add(status, *data, bytes);
}
cudaError_t __wrap_cudaFree(void* data) {
    expectOwnDevice();
    device.remove(data);
    return __real_cudaFree(data);
}
cudaError_t __wrap_cudaHostAlloc(void** data, std::size_t bytes, unsigned flags) {
    const cudaError_t status =
        strikes(Fault::Allocation) ? cudaErrorMemoryAllocation : __real_cudaHostAlloc(data, bytes, flags);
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
    CHECK_THROWS_AS(detail::internalsOf(*context).record([] { throw std::domain_error("mine"); }), std::domain_error);
    CHECK(detail::internalsOf(*context).record(
              [&] { cudaStreamQuery(dynamic_cast<CudaExecutionContext&>(*context).getStream()); }) == nullptr);

    context->fillUniform(tensor, 3, 3);
    const auto recording = detail::internalsOf(*context).record([&] { context->fillBytes(tensor.data, 0, 4); });
    CHECK(download(*context, tensor).front() == 3);
    recording->replay();
    CHECK(download(*context, tensor).front() == 0);
}

TEST_CASE("A context's first random fill is refused under a capture", "[cuda]") {
    const auto context = contextOn(Cuda::id);
    const TensorView tensor{context->getDeviceScratchBuffer(4), DType::F32, {1}};
    const auto fill = [&] { context->fillUniform(tensor, 5, 5); };
    CHECK_REFUSED(detail::internalsOf(*context).record(fill), std::logic_error, "call seed() beforehand");
    context->seed(1);
    detail::internalsOf(*context).record(fill)->replay();
    CHECK(download(*context, tensor).front() == 5);
}

TEST_CASE("The application's cuRAND generator is on the context's stream after a recording has drawn", "[cuda]") {
    const auto context = contextOn(Cuda::id);
    curandGenerator_t generator = dynamic_cast<CudaExecutionContext&>(*context).getCurandGenerator();
    const TensorView tensor{context->getDeviceScratchBuffer(4), DType::F32, {1}};
    context->fillUniform(tensor, 3, 3);
    detail::internalsOf(*context).record([&] { context->fillUniform(tensor, 5, 5); })->replay();
    CHECK(download(*context, tensor).front() == 5);
    REQUIRE(curandGenerateUniform(generator, tensor.as<float>(), 1) == CURAND_STATUS_SUCCESS);
    CHECK(download(*context, tensor).front() <= 1);
}

TEST_CASE("A context selects its own device, and restores the caller's", "[cuda]") {
    const auto context = contextOn(Cuda::id);
    pretendedDevice = 1;
    {
        CudaExecutionContext another{Cuda::id};
        Generator generator{another, sourcePath("Models/keel-tiny"), {.replay = GENERATE(true, false)}};
        generator.generate({.prompt = {1, 2}, .maxTokens = 4});
        for (int round = 0; round < 20; ++round) DynamicScratchpad{another}.toGpu(std::vector{1});
        CHECK(pretendedDevice == 1);
    }
    CHECK(std::exchange(pretendedDevice, -1) == 1);
    CHECK(callsOnWrongDevice == 0);
}
