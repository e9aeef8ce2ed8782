#include "Python/MaskRelay.h"
#include "Python/Interpreter.h"

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <utility>

namespace keel::python {

static_assert(std::endian::native == std::endian::little, "A mask's words are filled from bytes");

void MaskRelay::ask(std::span<const std::int32_t> generated, std::span<std::uint32_t> allowed) {
    std::unique_lock lock{mutex_};
    question_.emplace(generated.begin(), generated.end());
    awaited_ = std::as_writable_bytes(allowed);
    changed_.notify_all();
    changed_.wait(lock, [&] { return awaited_.empty() || isClosed_; });
    if (!std::exchange(awaited_, {}).empty()) throw std::runtime_error("the query's mask was stopped");
}

std::optional<std::vector<std::int32_t>> MaskRelay::take() {
    for (;; checkInterrupts()) {
        std::unique_lock lock{mutex_};
        if (!changed_.wait_for(lock, pollInterval, [&] { return question_ || isClosed_; })) continue;
        return isClosed_ ? std::nullopt : std::exchange(question_, std::nullopt);
    }
}

void MaskRelay::answer(std::span<const std::byte> allowed) {
    const std::lock_guard lock{mutex_};
    std::ranges::copy(allowed.first(std::min(allowed.size(), awaited_.size())), awaited_.begin());
    awaited_ = {};
    changed_.notify_all();
}

void MaskRelay::close() noexcept {
    const std::lock_guard lock{mutex_};
    isClosed_ = true;
    changed_.notify_all();
}

}  // namespace keel::python
