module;

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

module Keel.Models:StateTable;

import :Relay;
import :Span;

namespace keel {

/// The slots that a pass's recurrent layers read and write. Most steps use those of the step before, so the host keeps
/// a copy and sends them only if they change.
class StateTable {
public:
    void write(Relay& relay, std::size_t graph, std::span<const Span> spans);
    /// After a failure, nobody knows what the device has.
    void forget() noexcept;

private:
    std::vector<std::int32_t> loads_;
    std::vector<std::int32_t> stores_;
};

}  // namespace keel
