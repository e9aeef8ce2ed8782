#include "Pipeline/Serialization/Messages.h"

#include <algorithm>
#include <new>

// The generated C is also C++. Compiled here, it asks no C compiler of Keel or of a project that contains Keel.
#include "Messages.pb-c.c"

namespace keel::pipeline::wire {
namespace {

/// A long list of flags, the densest of real messages, grows about tenfold.
constexpr std::size_t greatestGrowth = 24;
constexpr std::size_t leastBudget = std::size_t{1} << 20;
constexpr std::size_t greatestBudget = std::size_t{4} << 30;

struct Budget {
    std::pmr::memory_resource& memory;
    std::size_t left;
    bool isOutOfMemory = false;
};

void* allocate(void* data, std::size_t bytes) noexcept {
    Budget& budget = *static_cast<Budget*>(data);
    if (bytes > budget.left) return nullptr;
    budget.left -= bytes;
    try {
        return budget.memory.allocate(bytes, alignof(std::uint64_t));
    } catch (const std::bad_alloc&) {
        budget.isOutOfMemory = true;
        return nullptr;
    }
}

}  // namespace

ProtobufCBinaryData Arena::copy(std::string_view text) {
    auto* const data = array<std::uint8_t>(text.size());
    std::ranges::copy(text, data);
    return {text.size(), data};
}

const ProtobufCMessage* Arena::unpackAny(const ProtobufCMessageDescriptor& type, std::string_view bytes) {
    Budget budget{memory_, std::clamp(bytes.size() * greatestGrowth, leastBudget, greatestBudget)};
    ProtobufCAllocator allocator{.alloc = allocate, .free = [](void*, void*) {}, .allocator_data = &budget};
    const ProtobufCMessage* const message =
        protobuf_c_message_unpack(&type, &allocator, bytes.size(), reinterpret_cast<const std::uint8_t*>(bytes.data()));
    if (budget.isOutOfMemory) throw std::bad_alloc{};
    return message;
}

std::string pack(const ProtobufCMessage& message, const Limit& limit) {
    const std::size_t size = protobuf_c_message_get_packed_size(&message);
    limit.check(size);
    std::string bytes(size, '\0');
    protobuf_c_message_pack(&message, reinterpret_cast<std::uint8_t*>(bytes.data()));
    return bytes;
}

}  // namespace keel::pipeline::wire
