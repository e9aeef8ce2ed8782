module;

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <new>
#include <stdexcept>
#include <utility>

#include "Compute/Conversion.h"
#include "Compute/QuantizedMatrix.h"

export module Keel.Test.HeldContext;

export import Keel;

export namespace keel::test {

/// Ordinary memory, of which the Nth allocation can be made to fail.
class FailingAllocator final : public detail::Allocator {
public:
    int untilFailure = -1;

private:
    void* acquire(MemoryKind kind, std::size_t bytes) override {
        if (untilFailure-- == 0) throw OutOfMemory{DeviceId::cuda(0), kind, bytes, 0};
        return ::operator new(bytes, std::align_val_t{bufferAlignment});
    }
    void release(MemoryKind, void* data, std::size_t) noexcept override {
        ::operator delete(data, std::align_val_t{bufferAlignment});
    }
};

/// Stands in for a GPU whose queue runs only when it is told to, or when the host waits for it.
class HeldContext final : public IExecutionContext {
public:
    explicit HeldContext(std::shared_ptr<detail::Allocator> allocator = std::make_shared<FailingAllocator>())
        : IExecutionContext(DeviceId::cuda(0), DeviceSpec::named("h100"), std::move(allocator)) {}
    ~HeldContext() override { releaseBuffers(); }

    void hold(std::function<void()> work) { queue_.push_back(std::move(work)); }
    void runUpTo(std::size_t position) {
        for (; finished_ < position && !queue_.empty(); ++finished_) {
            queue_.front()();
            queue_.pop_front();
        }
    }
    std::size_t finished() const { return finished_; }
    std::size_t enqueued() const { return finished_ + queue_.size(); }

    int waits = 0;
    bool capturing = false;

    std::unique_ptr<Fence> makeFence() override { return std::make_unique<HeldFence>(*this); }
    KernelContext getKernelContext(Scratchpad& scratchpad) override { return {.scratchpad = &scratchpad}; }
    std::unique_ptr<detail::Recording> record(const std::function<void()>&) override { return nullptr; }
    bool isCapturing() const override { return capturing; }
    void copy(void* to, const void* from, std::size_t bytes) override {
        hold([to, from, bytes] { std::memcpy(to, from, bytes); });
    }
    void fillBytes(void* to, std::uint8_t value, std::size_t bytes) override {
        hold([to, value, bytes] { std::memset(to, value, bytes); });
    }
    void convert(const Conversion&) override { hasNoKernels(); }
    void quantize(const RowsToQuantize&) override { hasNoKernels(); }
    void fillUniform(const TensorView&, float, float) override { hasNoKernels(); }
    void fillNormal(const TensorView&, float, float) override { hasNoKernels(); }
    void seed(std::uint64_t) override { hasNoKernels(); }

private:
    class HeldFence final : public Fence {
    public:
        explicit HeldFence(HeldContext& context) : context_(context) {}
        void place() override { position_ = context_.enqueued(); }
        bool isPassed() override { return context_.finished() >= position_; }
        void wait() override {
            ++context_.waits;
            context_.runUpTo(position_);
        }

    private:
        HeldContext& context_;
        std::size_t position_ = 0;
    };

    void waitForQueue() override {
        ++waits;
        runUpTo(enqueued());
    }
    static void hasNoKernels() { throw std::logic_error("the held context has no kernels"); }

    std::deque<std::function<void()>> queue_;
    std::size_t finished_ = 0;
};

}  // namespace keel::test
