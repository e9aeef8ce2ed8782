module;

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

module Keel.Models:PageTable;

import :Relay;
import :Span;

namespace keel {

/// A cache group's page table on the device. It is as wide as the context, so the host keeps a copy and sends only what
/// changes.
class PageTable {
public:
    PageTable(std::string_view name, std::size_t width, std::size_t group);

    /// Gives each span its row.
    void write(Relay& relay, std::size_t graph, std::span<const Span> spans);
    /// After a failure, nobody knows what the device has.
    void forget() noexcept;

private:
    std::string_view name_;
    std::size_t width_;
    std::size_t group_;
    std::vector<std::int32_t> copy_;
    std::vector<std::size_t> lengths_;  ///< Past which a row names no page. The device's later rows are unknown.
};

}  // namespace keel
