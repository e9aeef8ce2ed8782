module;

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

module Keel.Models;

import :Cache;
import :Relay;
import :Span;
import :StateCache;
import :StatePool;
import :StateTable;

namespace keel {

void StateTable::write(Relay& relay, std::size_t graph, std::span<const Span> spans) {
    constexpr std::int32_t noSlot = -1;
    std::vector<std::int32_t> loads;
    std::vector<std::int32_t> stores;
    for (const Span& span : spans) {
        const States& states = span.pages->states;
        loads.push_back(states.load ? states.load->slot : noSlot);
        const std::int64_t firstRow = std::ssize(stores);
        stores.resize(firstRow + span.rows(), noSlot);
        for (const auto& [position, state] : states.stores) stores[firstRow + position - 1 - span.first] = state.slot;
    }
    const auto send = [&](std::string_view input, std::vector<std::int32_t>& slots, std::vector<std::int32_t>& sent) {
        slots.resize(relay.network().view(input, graph).shape.elements(), noSlot);
        if (slots != sent) relay.write(input, slots);
        sent = std::move(slots);
    };
    send("pass.loads", loads, loads_);
    send("pass.stores", stores, stores_);
}

void StateTable::forget() noexcept {
    loads_.clear();
    stores_.clear();
}

}  // namespace keel
