module;

#include <cuda_runtime_api.h>
#include <nvtx3/nvToolsExt.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <vector>

#include "Common/Format.h"
#include "Devices/Cuda/Capture.h"
#include "Devices/Cuda/Convert.h"
#include "Devices/Cuda/CublasLt.h"
#include "Devices/Cuda/Curand.h"
#include "Devices/Cuda/Quantize.h"
#include "Devices/Cuda/Runtime.h"
#include "Devices/Cuda/UploadByValue.h"

module Keel.Cuda;

import :Allocator;

namespace keel {
namespace {

constexpr int oldestArchitecture = 80;

using Event = Owned<cudaEvent_t, cudaEventDestroy>;

Event makeEvent(int device, unsigned flags) {
    const DeviceScope scope{device};
    cudaEvent_t event = nullptr;
    checkCuda(cudaEventCreateWithFlags(&event, flags), "creating an event");
    return {event, {device}};
}

class CudaFence final : public Fence {
public:
    CudaFence(IExecutionContext& context, cudaStream_t stream)
        : context_(detail::internalsOf(context)),
          device_(context.getDeviceId().index),
          stream_(stream),
          event_(makeEvent(device_, cudaEventDisableTiming)) {}

    void place() override {
        const DeviceScope scope{device_};
        checkCuda(cudaEventRecord(event_.get(), stream_), "recording an event");
    }

    void wait() override {
        const DeviceScope scope{device_};
        checkCuda(cudaEventSynchronize(event_.get()), "waiting for an event");
        requireWholeGroup();
    }

    bool isPassed() override {
        const DeviceScope scope{device_};
        const cudaError_t status = cudaEventQuery(event_.get());
        if (status == cudaErrorNotReady) return false;
        checkCuda(status, "asking after an event");
        requireWholeGroup();
        return true;
    }

private:
    void requireWholeGroup() const {
        if (const detail::Membership* const membership = context_.membership()) membership->requireWholeGroup();
    }

    const detail::ContextInternals& context_;
    int device_;
    cudaStream_t stream_;
    Event event_;
};

class CudaRecording final : public detail::Recording {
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

std::size_t sharedBytesLimit(int device) {
    int bytes = 0;
    checkCuda(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "describing the GPU");
    return bytes;
}

}  // namespace

/// Members are destroyed from the last up, so the stream outlives all that uses it.
struct CudaExecutionContext::Resources {
    Resources(CudaExecutionContext& context, std::optional<cudaStream_t> borrowed)
        : device(context.getDeviceId().index),
          green(device),
          ownStream(borrowed ? nullptr : makeStream(device)),
          stream(borrowed.value_or(ownStream.get())),
          workspace(context.allocate(context.getSpec().workspaceBytes)),
          cublasLt(device, context.getSpec().architecture, {workspace.data(), workspace.size()}),
          queue{stream, context.getSpec().multiprocessors, loadedKernelArchitecture() >= 90, &cublasLt,
                sharedBytesLimit(device)} {}

    Curand& curand(IExecutionContext& context) {
        if (!lazyCurand) {
            detail::internalsOf(context).requireNotCapturing("starting the random generator", "call seed() beforehand");
            lazyCurand.emplace(device, queue, std::span{workspace.data(), workspace.size()},
                               RandomGenerator::getSeed());
        }
        return *lazyCurand;
    }

    int device;
    GreenLease green;
    OwnedStream ownStream;
    cudaStream_t stream;
    Buffer workspace;
    CublasLt cublasLt;
    CudaQueue queue;
    std::optional<Curand> lazyCurand;
};

CudaExecutionContext::CudaExecutionContext(DeviceId device)
    : IExecutionContext(device, describe(device), makeCudaAllocator(device)) {
    start(std::nullopt);
}

CudaExecutionContext::CudaExecutionContext(DeviceId device, CUstream_st* stream)
    : IExecutionContext(device, describe(device), makeCudaAllocator(device)) {
    start(stream);
}

void CudaExecutionContext::start(std::optional<CUstream_st*> borrowed) {
    if (const int architecture = getSpec().architecture; architecture < oldestArchitecture) {
        throw std::runtime_error(formatted("{} has compute capability {}.{}, and Keel needs 8.0 or later",
                                           getSpec().name, architecture / 10, architecture % 10));
    }
    const DeviceScope scope{getDeviceId().index};
    resources_ = std::make_unique<Resources>(*this, borrowed);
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
        throw std::invalid_argument(formatted("a CUDA context needs a CUDA device, not {}", toString(device)));
    }
    if (const int count = countDevices(); device.index < 0 || device.index >= count) {
        throw std::runtime_error(formatted("there is no {}: the last GPU is cuda:{}", toString(device), count - 1));
    }
    cudaDeviceProp card{};
    checkCuda(cudaGetDeviceProperties(&card, device.index), "describing the GPU");
    return DeviceSpec::cuda(card.name, card.major * 10 + card.minor, card.multiProcessorCount, card.totalGlobalMem);
}

CUstream_st* CudaExecutionContext::getStream() const noexcept {
    expectForeignWork();  // Keel's kernels go through the queue, so this caller has other work for the stream.
    return resources_->queue.stream;
}

void CudaExecutionContext::expectForeignWork() const noexcept {
    resources_->queue.allowsEarlyReads = false;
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
    return resources_->curand(*this).generator();
}

CudaQueue& detail::queueOf(IExecutionContext& context) {
    return dynamic_cast<CudaExecutionContext&>(context).resources_->queue;
}

void CudaExecutionContext::waitForQueue() {
    if (cudaIsUnloading()) return;
    const DeviceScope scope{resources_->device};
    checkCuda(cudaStreamSynchronize(getStream()), "waiting for the stream");
}

std::unique_ptr<Fence> CudaExecutionContext::makeFence() {
    return std::make_unique<CudaFence>(*this, resources_->stream);
}

void CudaExecutionContext::enqueue(const char* range, const std::function<void()>& work) {
    const DeviceScope scope{resources_->device};
    nvtxRangePushA(range);
    const std::unique_ptr<const char, decltype([](const char*) { nvtxRangePop(); })> open{""};
    work();
}

KernelContext CudaExecutionContext::getKernelContext(Scratchpad& scratchpad) {
    return {.gpu = {getStream(), getSpec().multiprocessors}, .scratchpad = &scratchpad};
}

std::unique_ptr<detail::Recording> CudaExecutionContext::record(const std::function<void()>& work) {
    const DeviceScope scope{resources_->device};
    requireNotCapturing("a recording", "enqueue the work directly");
    prepareForCapture();
    const auto divert = [&](cudaStream_t capturing) {
        const auto restore = [](Resources* resources) {
            resources->queue.stream = resources->stream;
            if (resources->lazyCurand) resources->lazyCurand->returnToQueue();
        };
        const std::unique_ptr<Resources, decltype(restore)> diverted{resources_.get()};
        resources_->queue.stream = capturing;
        work();
    };
    const auto recordIn = [&](GreenLease* green) -> std::unique_ptr<detail::Recording> {
        const OwnedGraph graph = capture(resources_->device, getStream(), green, divert);
        return graph ? std::make_unique<CudaRecording>(resources_->device, getStream(), graph.get()) : nullptr;
    };
    // NCCL brings streams of the primary context into a capture.
    if (membership() != nullptr) return membership()->record([&] { return recordIn(nullptr); });
    return recordIn(&resources_->green);
}

void CudaExecutionContext::prepareForCapture() {
    getCublasLtHandle();
}

bool CudaExecutionContext::isCapturing() const {
    if (cudaIsUnloading() || getStream() == nullptr) return false;
    const DeviceScope scope{resources_->device};
    cudaStreamCaptureStatus status{};
    checkCuda(cudaStreamIsCapturing(getStream(), &status), "asking after a capture");
    return status != cudaStreamCaptureStatusNone;
}

// The steps and the events between them are recorded first, so that the host's launch cost stays out of the times.
std::vector<double> CudaExecutionContext::timeSteps(std::size_t steps,
                                                    const std::function<void(std::size_t)>& enqueueStep) {
    const DeviceScope scope{resources_->device};
    std::vector<Event> marks(steps + 1);
    for (Event& mark : marks) mark = makeEvent(resources_->device, cudaEventDefault);
    const auto recording = record([&] {
        for (std::size_t step = 0; step <= steps; ++step) {
            checkCuda(cudaEventRecordWithFlags(marks[step].get(), getStream(), cudaEventRecordExternal), "timing");
            if (step < steps) enqueueStep(step);
        }
    });
    if (!recording) return IExecutionContext::timeSteps(steps, enqueueStep);
    recording->replay();
    synchronize();

    std::vector<double> seconds(steps);
    for (std::size_t step = 0; step < steps; ++step) {
        float milliseconds = 0;
        checkCuda(cudaEventElapsedTime(&milliseconds, marks[step].get(), marks[step + 1].get()), "timing");
        seconds[step] = milliseconds / 1e3;
    }
    return seconds;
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
    enqueueConversion(resources_->queue, conversion);
}

void CudaExecutionContext::quantize(const RowsToQuantize& rows) {
    const DeviceScope scope{resources_->device};
    enqueueQuantization(resources_->queue, rows);
}

void CudaExecutionContext::uploadByValue(void* to, std::span<const std::byte> from) {
    const DeviceScope scope{resources_->device};
    enqueueUploadByValue(resources_->queue, to, from);
}

void CudaExecutionContext::fillUniform(const TensorView& tensor, float low, float high) {
    requireFloating(tensor);
    const DeviceScope scope{resources_->device};
    // A draw can be one but not zero, so counting down from the top includes the bottom.
    resources_->curand(*this).fill(tensor, Curand::Distribution::Uniform, low - high, high);
}

void CudaExecutionContext::fillNormal(const TensorView& tensor, float mean, float deviation) {
    requireFloating(tensor);
    const DeviceScope scope{resources_->device};
    resources_->curand(*this).fill(tensor, Curand::Distribution::Normal, deviation, mean);
}

void CudaExecutionContext::seed(std::uint64_t seed) {
    const DeviceScope scope{resources_->device};
    resources_->curand(*this).restart(seed);
}

}  // namespace keel
