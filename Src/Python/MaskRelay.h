#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

namespace keel::python {

/// Takes a service's questions about the next token to a Python thread, which runs the caller's mask. The service's own
/// thread thus stays out of Python, and can be freed from a mask that never returns.
class MaskRelay {
public:
    /// A TokenMask. It waits for the answer, and throws if the relay is closed.
    void ask(std::span<const std::int32_t> generated, std::span<std::uint32_t> allowed);

    /// Waits for a question, without the GIL. Nothing means that the relay is closed.
    std::optional<std::vector<std::int32_t>> take();
    /// Token t is bit t % 8 of byte t / 8.
    void answer(std::span<const std::byte> allowed);

    void close() noexcept;

private:
    std::mutex mutex_;
    std::condition_variable changed_;
    std::optional<std::vector<std::int32_t>> question_;
    std::span<std::byte> awaited_;  ///< Where the answer goes, until it has come.
    bool isClosed_ = false;
};

}  // namespace keel::python
