module;

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "Compute/Conversion.h"
#include "Compute/KernelContext.h"
#include "Compute/QuantizedMatrix.h"
#include "Compute/Tensor.h"

export module Keel.Compute:IExecutionContext;

import :Device;
import :ExclusiveUse;
import :Memory;

export namespace keel {

class DynamicScratchpad;
class ReservedScratchpad;

/// A point in a context's queue that the host can wait for. On a GPU it is a CUDA event.
class Fence {
public:
    virtual ~Fence() = default;

    /// Moves the fence to the present end of the queue.
    virtual void place() = 0;
    /// Returns once the work ahead of the fence has finished; at once if it was never placed.
    virtual void wait() = 0;
    /// Whether wait() would return at once.
    virtual bool isPassed() = 0;
};

namespace detail {

/// Work captured once and enqueued many times: a CUDA graph. It keeps the addresses that it used, not their contents.
class Recording {
public:
    virtual ~Recording() = default;

    virtual void replay() = 0;
};

/// A context's part in a group of ranks.
class Membership {
public:
    virtual ~Membership() = default;

    /// Throws if any rank has failed. A collective then ends early, so every wait for the queue must end with this.
    virtual void requireWholeGroup() const = 0;
    /// Every recording is made through this, so that the group can watch over the collectives that it replays.
    virtual std::unique_ptr<Recording> record(const std::function<std::unique_ptr<Recording>()>& capture) {
        return capture();
    }
};

/// The members of a context that only Keel calls.
class ContextInternals {
public:
    /// Captures what `work` enqueues, without running it. Returns null if the device cannot replay, or if something
    /// else in the process broke the capture; the caller then enqueues the work directly.
    virtual std::unique_ptr<Recording> record(const std::function<void()>& work) = 0;
    /// Makes the handles that are otherwise made at first use, which a capture forbids.
    virtual void prepareForCapture() {}
    /// Says that the application may have enqueued work of its own, which Keel's next kernel must not overlap.
    virtual void expectForeignWork() const noexcept {}
    /// Throws std::logic_error during a capture, saying that `what` cannot be part of one, and what to do instead.
    virtual void requireNotCapturing(std::string_view what, std::string_view instead) const = 0;
    /// Runs the steps that `enqueueStep` enqueues, one after another, and returns the device's seconds for each.
    virtual std::vector<double> timeSteps(std::size_t steps, const std::function<void(std::size_t)>& enqueueStep) = 0;
    /// Waits, for destructors, which must not free what the queue still uses and cannot report its failure.
    virtual void synchronizeQuietly() noexcept = 0;

    /// Counts all that the context holds, now and later, against these caps. Call it once, before another thread uses
    /// the context's memory. Throws OutOfMemory if it already holds too much.
    virtual void capMemory(const MemoryCaps& caps) = 0;
    /// Scratch that stays put while the result is held, reserved at this size if nothing has been reserved yet.
    virtual std::shared_ptr<const Buffer> holdScratch(std::size_t bytes) = 0;

    virtual void convert(const Conversion& conversion) = 0;
    /// For loading. Every device gives the same bits.
    virtual void quantize(const RowsToQuantize& rows) = 0;
    /// An upload that a capture can hold, because the bytes become part of the work itself. It is for small data.
    virtual void uploadByValue(void* to, std::span<const std::byte> from) = 0;

    /// Makes the context one rank of a group, for the rest of its life. Call it before anything is planned for it.
    virtual void join(Rank rank, std::unique_ptr<Membership> membership) = 0;
    /// Null for a context that has joined none.
    virtual Membership* membership() const noexcept = 0;

    /// Whether the host gains by enqueuing work before it has the results of earlier work. A CPU's runs as it is
    /// enqueued.
    bool runsAhead = false;
    /// Networks and models claim it for each call, since those on one context share its scratch and its staging.
    ExclusiveUse use{"this model's context", ExclusiveUse::Nesting::Allowed};

protected:
    ~ContextInternals() = default;
};

ContextInternals& internalsOf(IExecutionContext& context) noexcept;

/// The pinned staging with which uploads of up to this size run at full speed.
std::size_t pinnedStagingFor(const DeviceSpec& target, std::size_t uploadBytes) noexcept;

}  // namespace detail

/// Receives a node's output once it is complete. The view is device memory, valid only during the call.
using ActivationObserver = std::function<void(std::string_view name, const TensorView& activation)>;

/// One ordered queue of work on a device, and the memory that the work shares.
///
/// Many contexts may share a device, each used by one thread at a time. Unless a member says that it waits, it only
/// enqueues. A context must outlive the networks, fences and recordings made on it.
class IExecutionContext : protected detail::ContextInternals {
public:
    IExecutionContext(const IExecutionContext&) = delete;
    IExecutionContext& operator=(const IExecutionContext&) = delete;
    virtual ~IExecutionContext();

    DeviceId getDeviceId() const noexcept { return device_; }
    const DeviceSpec& getSpec() const noexcept { return spec_; }

    /// Waits for this context's work only. Throws std::runtime_error, or its FatalDeviceError, if that work failed,
    /// and std::logic_error during a capture.
    void synchronize();
    virtual std::unique_ptr<Fence> makeFence() = 0;
    /// Calls `work`, which enqueues on this context, with the context's device current and inside a profiler range.
    virtual void enqueue(const char* range, const std::function<void()>& work);
    /// What a kernel needs in order to run on this context.
    virtual KernelContext getKernelContext(Scratchpad& scratchpad) = 0;
    /// Whether enqueued work is being captured instead of run, by Keel or by the stream's owner.
    virtual bool isCapturing() const { return false; }

    // Memory. A failed allocation throws OutOfMemory and leaves the context usable.

    Buffer allocate(std::size_t bytes, MemoryKind kind = MemoryKind::Device);
    MemoryUse getMemoryUse() const;

    /// Allocates the forward scratch at exactly this size; zero is a reservation too. Throws std::logic_error rather
    /// than move scratch that a live network uses.
    void reserveScratch(std::size_t bytes);
    /// Scratch shared by operations that run in turn. It grows on demand, which invalidates the last pointer, until
    /// it is reserved. After that a larger request is a std::logic_error, because the footprint was wrong.
    void* getDeviceScratchBuffer(std::size_t bytes);

    /// Where dynamic scratchpads get their memory. It is no part of any footprint, and holds nothing until it is used.
    const std::shared_ptr<ScratchPool>& getScratchPool();
    /// Shares another context's pool. Waits, and throws if the pool is for another device or a scratchpad is live.
    void setScratchPool(std::shared_ptr<ScratchPool> pool);

    /// Page-locked memory that grows and never shrinks. Uploads pass through it, so it is the caller's only until
    /// the next upload, which first waits for the work enqueued meanwhile.
    void* getPinnedStagingBuffer(std::size_t bytes);

    /// Device memory apart from scratch, alive only during a load. A larger request invalidates the last pointer.
    /// Throws std::invalid_argument past the limit: a larger tensor is loaded in row blocks.
    void* getLoadStagingBuffer(std::size_t bytes);
    void releaseLoadStaging() noexcept;
    static constexpr std::size_t getLoadStagingLimitBytes() noexcept { return std::size_t{256} << 20; }

    // Moving and making data.

    /// Copies between device and pinned memory, in any direction. Both must stay valid until the copy has run.
    virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
    virtual void fillBytes(void* to, std::uint8_t value, std::size_t bytes) = 0;

    /// Writes the piece of an upload that starts `offset` bytes in.
    using UploadSource = std::function<void(std::size_t offset, std::span<std::byte> piece)>;
    /// Sends host data to the device. The data has been taken by the time this returns, and may be reused.
    void upload(void* to, std::span<const std::byte> from);
    void upload(void* to, std::size_t bytes, const UploadSource& source);
    /// Waits for the queue, and brings device data to the host.
    void download(std::span<std::byte> to, const void* from);

    /// Random fills for tensors of a floating type. They allocate nothing.
    virtual void fillUniform(const TensorView& tensor, float low, float high) = 0;
    virtual void fillNormal(const TensorView& tensor, float mean, float deviation) = 0;
    /// Restarts the fills' sequence from this seed.
    virtual void seed(std::uint64_t seed) = 0;

    // With an observer, networks run node by node and publish each output. Without one it costs nothing.

    void setActivationObserver(ActivationObserver observer);
    const ActivationObserver& getActivationObserver() const noexcept { return observer_; }
    bool hasActivationObserver() const noexcept { return static_cast<bool>(observer_); }

protected:
    IExecutionContext(DeviceId device, DeviceSpec spec, std::shared_ptr<detail::Allocator> allocator);

    void requireNotCapturing(std::string_view what, std::string_view instead) const final;
    std::vector<double> timeSteps(std::size_t steps, const std::function<void(std::size_t)>& enqueueStep) override;
    void synchronizeQuietly() noexcept final;
    void capMemory(const detail::MemoryCaps& caps) final;
    std::shared_ptr<const Buffer> holdScratch(std::size_t bytes) final;
    void uploadByValue(void* to, std::span<const std::byte> from) override { upload(to, from); }
    void join(Rank rank, std::unique_ptr<detail::Membership> membership) final;
    detail::Membership* membership() const noexcept final { return membership_.get(); }

    /// Waits for the queue, leaves its group and frees its buffers. A device calls it before it tears the queue down.
    void releaseBuffers() noexcept;
    static void requireFloating(const TensorView& tensor);

private:
    friend detail::ContextInternals& detail::internalsOf(IExecutionContext& context) noexcept;
    friend class DynamicScratchpad;
    friend class ReservedScratchpad;
    friend class ScratchPool;

    virtual void waitForQueue() = 0;

    /// Frees before it allocates, so that the two sizes never add up.
    void replace(Buffer& buffer, std::size_t bytes, MemoryKind kind);
    std::span<std::byte> claimPinned(std::size_t bytes);

    DeviceId device_;
    DeviceSpec spec_;
    std::shared_ptr<detail::Allocator> allocator_;
    ActivationObserver observer_;
    std::unique_ptr<detail::Membership> membership_;

    std::shared_ptr<Buffer> scratch_;
    bool scratchReserved_ = false;
    Buffer loadStaging_;
    std::shared_ptr<ScratchPool> scratchPool_;
    int liveScratchpads_ = 0;

    // Double buffering: uploads fill one half of the pinned buffer while the device drains the other.
    Buffer pinned_;
    std::array<std::unique_ptr<Fence>, 2> halfDrained_;
    std::size_t half_ = 0;
    std::size_t halfUsed_ = 0;
    bool pinnedLent_ = false;
};

}  // namespace keel
