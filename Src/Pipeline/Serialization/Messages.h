#pragma once

#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <span>
#include <string>
#include <string_view>

#include "Messages.pb-c.h"
#include "Pipeline/Limits.h"

// The messages of Messages.proto, and the memory that they live in.
namespace keel::pipeline::wire {

using Argument = KeelWire__Argument;
using Checkpoint = KeelWire__Checkpoint;
using Edge = KeelWire__Edge;
using Element = KeelWire__Element;
using Operator = KeelWire__Operator;
using Pipeline = KeelWire__Pipeline;
using State = KeelWire__State;

inline constexpr std::int32_t noGpu = -99999;
inline constexpr std::int64_t noSeed = -1;

/// The bits of Pipeline::executor.
enum ExecutorBit : std::uint8_t { Pipelined = 1, Async = 2, Separated = 4, Dynamic = 8 };

/// An Argument's `type` for each alternative of keel::Argument::Scalar.
inline constexpr std::string_view scalarTypes[]{"bool", "int64", "float", "string"};

inline std::string_view textOf(const ProtobufCBinaryData& bytes) {
    return {reinterpret_cast<const char*>(bytes.data), bytes.len};
}

/// Owns the messages that it makes or unpacks, and all that they point to.
class Arena {
public:
    template <class T>
    T* array(std::size_t count) {
        return std::pmr::polymorphic_allocator<T>{&memory_}.allocate(count);
    }

    template <class Message>
    Message* make(const ProtobufCMessageDescriptor& type) {
        auto* const message = array<Message>(1);
        protobuf_c_message_init(&type, message);
        return message;
    }

    /// Sets a repeated field to convert(item) for each item.
    template <class T, class Items, class Convert>
    void repeat(std::size_t& count, T*& field, const Items& items, const Convert& convert) {
        field = array<T>(std::size(items));
        for (count = 0; const auto& item : items) field[count++] = convert(item);
    }

    ProtobufCBinaryData copy(std::string_view text);

    /// Null if the bytes are no such message, or would take far more memory than a real one of their size.
    template <class Message>
    const Message* unpack(const ProtobufCMessageDescriptor& type, std::string_view bytes) {
        return reinterpret_cast<const Message*>(unpackAny(type, bytes));
    }

private:
    const ProtobufCMessage* unpackAny(const ProtobufCMessageDescriptor& type, std::string_view bytes);

    std::pmr::monotonic_buffer_resource memory_{std::pmr::new_delete_resource()};
};

std::string pack(const ProtobufCMessage& message, const Limit& limit);

}  // namespace keel::pipeline::wire
