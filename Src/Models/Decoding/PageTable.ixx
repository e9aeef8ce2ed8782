module;

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

module Keel.Models:PageTable;

import Keel.Compute;
import :Span;

namespace keel {

/// A cache group's page table on the device. It is as wide as the context, so the host keeps a copy and sends only what
/// changes.
class PageTable {
public:
    PageTable(const TensorView& table, std::size_t group);

    /// Gives each span its row.
    void write(IExecutionContext& context, std::span<const Span> spans);
    /// After a failure, nobody knows what the device has.
    void forget() noexcept;

private:
    std::int32_t* onDevice_;
    std::size_t width_;
    std::size_t group_;
    std::vector<std::int32_t> copy_;
    std::vector<std::size_t> lengths_;  ///< Past which a row names no page. The device's later rows are unknown.
};

}  // namespace keel
