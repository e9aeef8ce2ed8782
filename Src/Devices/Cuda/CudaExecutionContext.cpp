module;

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <exception>
#include <format>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>

#include "Devices/Cuda/Convert.h"
#include "Devices/Cuda/CublasLt.h"
#include "Devices/Cuda/Curand.h"
#include "Devices/Cuda/Runtime.h"

module Keel.Cuda;

namespace keel {
namespace {

constexpr int oldestArchitecture = 80;

class CudaAllocator final : public Allocator {
public:
    explicit CudaAllocator(DeviceId device) : device_(device) {}

private:
    void* acquire(MemoryKind kind, std::size_t bytes) override {
        const DeviceScope scope{device_.index};
        void* data = nullptr;
        const cudaError_t status =
            kind == MemoryKind::Device ? cudaMalloc(&data, bytes) : cudaHostAlloc(&data, bytes, cudaHostAllocDefault);
        if (status == cudaErrorMemoryAllocation) {
            cudaGetLastError();
            throw OutOfMemory(device_, kind, bytes, freeBytes(kind));
        }
        checkCuda(status, "allocating");
        return data;
    }

    void release(MemoryKind kind, void* data, std::size_t /*bytes*/) noexcept override {
        releaseOn(device_.index, [&] { return kind == MemoryKind::Device ? cudaFree(data) : cudaFreeHost(data); });
    }

    static std::size_t freeBytes(MemoryKind kind) {
        if (kind != MemoryKind::Device) return sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
        std::size_t free = 0;
        std::size_t total = 0;
        checkCuda(cudaMemGetInfo(&free, &total), "reading the free memory");
        return free;
    }

    DeviceId device_;
};

class CudaFence final : public Fence {
public:
    CudaFence(int device, cudaStream_t stream) : device_(device), stream_(stream) {
        const DeviceScope scope{device};
        cudaEvent_t event = nullptr;
        checkCuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
        event_ = {event, {device}};
    }

    void place() override {
        const DeviceScope scope{device_};
        checkCuda(cudaEventRecord(event_.get(), stream_), "recording an event");
    }

    void wait() override {
        const DeviceScope scope{device_};
        checkCuda(cudaEventSynchronize(event_.get()), "waiting for an event");
    }

private:
    int device_;
    cudaStream_t stream_;
    Owned<cudaEvent_t, cudaEventDestroy> event_;
};

class CudaRecording final : public Recording {
public:
    CudaRecording(int device, cudaStream_t stream, cudaGraph_t graph) : device_(device), stream_(stream) {
        cudaGraphExec_t executable = nullptr;
        checkCuda(cudaGraphInstantiate(&executable, graph), "instantiating a graph");
        executable_ = {executable, {device}};
        checkCuda(cudaGraphUpload(executable, stream), "uploading a graph");
    }

    void replay() override {
        const DeviceScope scope{device_};
        checkCuda(cudaGraphLaunch(executable_.get(), stream_), "replaying a graph");
    }

private:
    int device_;
    cudaStream_t stream_;
    Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;

Stream makeStream(int device) {
    cudaStream_t stream = nullptr;
    checkCuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    return {stream, {device}};
}

}  // namespace

/// Members are destroyed from the last up, so the stream outlives all that uses it.
struct CudaExecutionContext::Resources {
    explicit Resources(CudaExecutionContext& context)
        : device(context.getDeviceId().index),
          stream(makeStream(device)),
          workspace(context.allocate(context.getSpec().workspaceBytes)),
          cublasLt(device, stream.get(), {workspace.data(), workspace.size()}),
          queue{stream.get(), context.getSpec().multiprocessors, loadedKernelArchitecture() >= 90, &cublasLt} {}

    Curand& curand() {
        if (!lazyCurand) {
            lazyCurand.emplace(device, queue, std::span{workspace.data(), workspace.size()},
                               RandomGenerator::getSeed());
        }
        return *lazyCurand;
    }

    int device;
    Stream stream;
    Buffer workspace;
    CublasLt cublasLt;
    CudaQueue queue;
    std::optional<Curand> lazyCurand;
};

CudaExecutionContext::CudaExecutionContext(DeviceId device)
    : IExecutionContext(device, describe(device), std::make_shared<CudaAllocator>(device)) {
    if (const int architecture = getSpec().architecture; architecture < oldestArchitecture) {
        throw std::runtime_error(std::format("{} has compute capability {}.{}, and Keel needs 8.0 or later",
                                             getSpec().name, architecture / 10, architecture % 10));
    }
    const DeviceScope scope{device.index};
    resources_ = std::make_unique<Resources>(*this);
}

CudaExecutionContext::~CudaExecutionContext() {
    releaseBuffers();
}

int CudaExecutionContext::countDevices() {
    int driver = 0;
    if (cudaDriverGetVersion(&driver) == cudaSuccess && driver == 0) {
        throw std::runtime_error("no NVIDIA driver is installed");
    }
    int count = 0;
    checkCuda(cudaGetDeviceCount(&count), "looking for a GPU");
    return count;
}

DeviceSpec CudaExecutionContext::describe(DeviceId device) {
    if (device.type != DeviceType::Cuda) {
        throw std::invalid_argument(std::format("a CUDA context needs a CUDA device, not {}", toString(device)));
    }
    if (const int count = countDevices(); device.index < 0 || device.index >= count) {
        throw std::runtime_error(std::format("there is no {}: the last GPU is cuda:{}", toString(device), count - 1));
    }
    cudaDeviceProp card{};
    checkCuda(cudaGetDeviceProperties(&card, device.index), "describing the GPU");
    return DeviceSpec::cuda(card.name, card.major * 10 + card.minor, card.multiProcessorCount, card.totalGlobalMem);
}

CUstream_st* CudaExecutionContext::getStream() const noexcept {
    return resources_->queue.stream;
}

cublasLtContext* CudaExecutionContext::getCublasLtHandle() {
    return resources_->cublasLt.handle();
}

void* CudaExecutionContext::getCublasLtWorkspace() const noexcept {
    return resources_->workspace.data();
}

std::size_t CudaExecutionContext::getCublasLtWorkspaceSize() const noexcept {
    return resources_->workspace.size();
}

curandGenerator_st* CudaExecutionContext::getCurandGenerator() {
    const DeviceScope scope{resources_->device};
    return resources_->curand().generator();
}

const CudaQueue& CudaExecutionContext::getQueue() const noexcept {
    return resources_->queue;
}

void CudaExecutionContext::synchronize() {
    if (cudaIsUnloading()) return;
    const DeviceScope scope{resources_->device};
    checkCuda(cudaStreamSynchronize(getStream()), "waiting for the stream");
}

std::unique_ptr<Fence> CudaExecutionContext::makeFence() {
    return std::make_unique<CudaFence>(resources_->device, getStream());
}

void CudaExecutionContext::enqueue(const std::function<void()>& work) {
    const DeviceScope scope{resources_->device};
    work();
}

std::unique_ptr<Recording> CudaExecutionContext::record(const std::function<void()>& work) {
    const DeviceScope scope{resources_->device};
    getCublasLtHandle();  // Making it allocates, which a capture forbids.

    // The thread-local mode leaves other threads free to allocate meanwhile.
    checkCuda(cudaStreamBeginCapture(getStream(), cudaStreamCaptureModeThreadLocal), "starting a capture");
    std::exception_ptr failure;
    try {
        work();
    } catch (...) {
        failure = std::current_exception();
    }
    cudaGraph_t captured = nullptr;
    const cudaError_t status = cudaStreamEndCapture(getStream(), &captured);
    const Owned<cudaGraph_t, cudaGraphDestroy> graph{captured, {resources_->device}};
    if (status == cudaErrorStreamCaptureInvalidated) {
        cudaGetLastError();
        return nullptr;
    }
    checkCuda(status, "ending a capture");
    if (failure) std::rethrow_exception(failure);
    return std::make_unique<CudaRecording>(resources_->device, getStream(), captured);
}

void CudaExecutionContext::copy(void* to, const void* from, std::size_t bytes) {
    if (bytes == 0) return;
    const DeviceScope scope{resources_->device};
    checkCuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, getStream()), "copying");
}

void CudaExecutionContext::fillBytes(void* to, std::uint8_t value, std::size_t bytes) {
    if (bytes == 0) return;
    const DeviceScope scope{resources_->device};
    checkCuda(cudaMemsetAsync(to, value, bytes, getStream()), "filling");
}

void CudaExecutionContext::convert(const Conversion& conversion) {
    const DeviceScope scope{resources_->device};
    enqueueConversion(getQueue(), conversion);
}

void CudaExecutionContext::fillUniform(const TensorView& tensor, float low, float high) {
    requireFloating(tensor);
    const DeviceScope scope{resources_->device};
    // A draw can be one but not zero, so counting down from the top includes the bottom.
    resources_->curand().fill(tensor, Curand::Distribution::Uniform, low - high, high);
}

void CudaExecutionContext::fillNormal(const TensorView& tensor, float mean, float deviation) {
    requireFloating(tensor);
    const DeviceScope scope{resources_->device};
    resources_->curand().fill(tensor, Curand::Distribution::Normal, deviation, mean);
}

void CudaExecutionContext::seed(std::uint64_t seed) {
    const DeviceScope scope{resources_->device};
    resources_->curand().restart(seed);
}

}  // namespace keel
