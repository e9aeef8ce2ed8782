module;

#include <sys/mman.h>

#include <cstring>
#include <functional>
#include <memory>
#include <new>
#include <optional>
#include <span>
#include <stdexcept>
#include <utility>

#include "Common/Format.h"
#include "Compute/ThreadPool.h"
#include "Devices/Cpu/Convert.h"
#include "Devices/Cpu/Machine.h"
#include "Devices/Cpu/Quantize.h"
#include "Devices/Cpu/RandomFill.h"

module Keel.Cpu;

import Keel.Compute;

namespace keel {
namespace {

class HostAllocator final : public detail::Allocator {
    static constexpr std::size_t pageBytes = std::size_t{4} << 10;
    static constexpr std::size_t hugePageBytes = std::size_t{2} << 20;

    static std::align_val_t alignmentFor(std::size_t bytes) {
        return std::align_val_t{bytes < hugePageBytes ? bufferAlignment : hugePageBytes};
    }

    // Linux overcommits memory, and its OOM killer ends the process that touches too much. So a large block is checked
    // against what is free, and every block is touched at once, which makes it count in the next check.
    void* acquire(MemoryKind kind, std::size_t bytes) override {
        const bool large = bytes >= hugePageBytes;
        const bool fits = !large || bytes <= Machine{}.freeMemory();
        void* const data = fits ? ::operator new(bytes, alignmentFor(bytes), std::nothrow) : nullptr;
        if (data == nullptr) throw OutOfMemory{DeviceId::cpu(), kind, bytes, Machine{}.freeMemory()};
        if (large) madvise(data, bytes, MADV_HUGEPAGE);  // Only a hint, so failure is harmless.
        for (std::size_t offset = 0; offset < bytes; offset += pageBytes) static_cast<volatile char*>(data)[offset] = 0;
        return data;
    }

    void release(MemoryKind, void* data, std::size_t bytes) noexcept override {
        ::operator delete(data, alignmentFor(bytes));
    }
};

class PassedFence final : public Fence {
public:
    void place() override {}
    void wait() override {}
    bool isPassed() override { return true; }
};

DeviceId requireCpu(DeviceId device) {
    if (device.type != DeviceType::Cpu) {
        throw std::invalid_argument(formatted("a CPU context cannot run on {}", toString(device)));
    }
    return device;
}

}  // namespace

CpuExecutionContext::CpuExecutionContext(DeviceId device, int threads)
    : IExecutionContext(requireCpu(device), describe(threads), std::make_shared<HostAllocator>()),
      workspace_(allocate(getSpec().workspaceBytes)),
      threads_(std::span{workspace_.data(), workspace_.size()}) {}

CpuExecutionContext::~CpuExecutionContext() = default;

DeviceSpec CpuExecutionContext::describe(int threads) {
    if (threads < 0 || threads > 1024)
        throw std::invalid_argument(formatted("a CPU context cannot have {} threads: the most is 1024", threads));
    const Machine machine;
    if (threads == 0) threads = machine.usableCores();
    return {.name = machine.processorName(),
            .type = DeviceType::Cpu,
            .multiprocessors = threads,
            .memoryBytes = machine.totalMemory(),
            .workspaceBytes = threads * ThreadPool::workspaceBytesPerThread};
}

KernelContext CpuExecutionContext::getKernelContext(Scratchpad& scratchpad) {
    return {.cpu = {&threads_}, .scratchpad = &scratchpad};
}

std::unique_ptr<Fence> CpuExecutionContext::makeFence() {
    return std::make_unique<PassedFence>();
}

std::unique_ptr<detail::Recording> CpuExecutionContext::record(const std::function<void()>&) {
    return nullptr;
}

void CpuExecutionContext::copy(void* to, const void* from, std::size_t bytes) {
    if (bytes > 0) std::memmove(to, from, bytes);
}

void CpuExecutionContext::fillBytes(void* to, std::uint8_t value, std::size_t bytes) {
    if (bytes > 0) std::memset(to, value, bytes);
}

void CpuExecutionContext::convert(const Conversion& conversion) {
    if (!isFloating(conversion.fromType) || !isFloating(conversion.toType)) {
        throw std::invalid_argument(formatted("cannot convert {} to {}: both must be floating types",
                                              toString(conversion.fromType), toString(conversion.toType)));
    }
    cpu::convert(threads_, conversion);
}

void CpuExecutionContext::quantize(const RowsToQuantize& rows) {
    cpu::quantize(threads_, rows);
}

void CpuExecutionContext::fillUniform(const TensorView& tensor, float low, float high) {
    cpu::fillRandom(threads_, {tensor, cpu::Distribution::Uniform, low, high - low, claimRandomSequence(tensor)});
}

void CpuExecutionContext::fillNormal(const TensorView& tensor, float mean, float deviation) {
    cpu::fillRandom(threads_, {tensor, cpu::Distribution::Normal, mean, deviation, claimRandomSequence(tensor)});
}

void CpuExecutionContext::seed(std::uint64_t seed) {
    randomPosition_ = cpu::randomBitsAt(seed);  // Keeps the sequences of neighbouring seeds far apart.
}

std::uint64_t CpuExecutionContext::claimRandomSequence(const TensorView& tensor) {
    requireFloating(tensor);
    const std::uint64_t start = randomPosition_.value_or(cpu::randomBitsAt(RandomGenerator::getSeed()));
    randomPosition_ = start + tensor.shape.elements();
    return start;
}

}  // namespace keel
