/// The CPU as a whole device.
module;

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "Compute/Conversion.h"
#include "Compute/QuantizedMatrix.h"
#include "Compute/ThreadPool.h"

export module Keel.Cpu;

import Keel.Compute;

export namespace keel {

/// A context whose work has run by the time each call returns. Results do not depend on the number of threads.
class CpuExecutionContext final : public IExecutionContext {
public:
    /// Zero threads means one for each core that the process may use. Throws std::invalid_argument unless the
    /// device is a CPU and `threads` is from 0 to 1,024.
    explicit CpuExecutionContext(DeviceId device = DeviceId::cpu(), int threads = 0);
    ~CpuExecutionContext() override;

    /// The spec of a context with this many threads, without making one.
    static DeviceSpec describe(int threads = 0);

    ThreadPool& getThreads() noexcept { return threads_; }

    KernelContext getKernelContext(Scratchpad& scratchpad) override;
    std::unique_ptr<Fence> makeFence() override;

    void copy(void* to, const void* from, std::size_t bytes) override;
    void fillBytes(void* to, std::uint8_t value, std::size_t bytes) override;

    void fillUniform(const TensorView& tensor, float low, float high) override;
    void fillNormal(const TensorView& tensor, float mean, float deviation) override;
    void seed(std::uint64_t seed) override;

private:
    /// Returns null without calling `work`: the CPU has no launch cost for a replay to save.
    std::unique_ptr<detail::Recording> record(const std::function<void()>& work) override;
    void convert(const Conversion& conversion) override;
    void quantize(const RowsToQuantize& rows) override;

    void waitForQueue() override {}
    /// Takes the stretch of the random sequence that fills this tensor, and returns where it starts.
    std::uint64_t claimRandomSequence(const TensorView& tensor);

    Buffer workspace_;
    ThreadPool threads_;
    std::optional<std::uint64_t> randomPosition_;
};

}  // namespace keel
