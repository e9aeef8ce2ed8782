// Every version has this frame, with little-endian numbers, so that damage is never taken for a later version:
//
//     "KEELCKPT" | version: 4 bytes | size of the body: 4 | body | CRC-32 of version, size and body: 4
#include "Pipeline/Serialization/Checkpoint.h"

#include <zlib.h>

#include <span>
#include <stdexcept>

#include "Common/Format.h"
#include "Pipeline/Limits.h"
#include "Pipeline/Serialization/Messages.h"

namespace keel::pipeline {
namespace {

constexpr std::string_view magic = "KEELCKPT";
constexpr std::uint32_t formatVersion = 1;
constexpr std::size_t wordBytes = 4;
constexpr std::size_t versionOffset = magic.size();
constexpr std::size_t sizeOffset = versionOffset + wordBytes;
constexpr std::size_t bodyOffset = sizeOffset + wordBytes;
constexpr std::size_t frameBytes = bodyOffset + wordBytes;

void appendWord(std::string& bytes, std::uint32_t word) {
    for (std::size_t i = 0; i < wordBytes; ++i) bytes.push_back(static_cast<char>(word >> 8 * i));
}

std::uint32_t wordAt(std::string_view bytes, std::size_t offset) {
    std::uint32_t word = 0;
    for (std::size_t i = wordBytes; i-- > 0;) word = word << 8 | static_cast<unsigned char>(bytes[offset + i]);
    return word;
}

std::uint32_t checksumOf(std::string_view beforeChecksum) {
    beforeChecksum.remove_prefix(magic.size());
    return crc32_z(0, reinterpret_cast<const Bytef*>(beforeChecksum.data()), beforeChecksum.size());
}

[[noreturn]] void refuseDamaged(const std::string& problem) {
    throw std::invalid_argument("the checkpoint is damaged or cut off: " + problem);
}

std::string_view bodyOf(std::string_view bytes) {
    const bool hasFrame = bytes.size() >= frameBytes;
    const std::size_t expected = hasFrame ? frameBytes + wordAt(bytes, sizeOffset) : 0;
    const std::size_t end = bytes.size() - wordBytes;
    const bool isIntact =
        hasFrame && bytes.size() == expected && checksumOf(bytes.substr(0, end)) == wordAt(bytes, end);

    if (!magic.starts_with(bytes.substr(0, magic.size()))) {
        if (isIntact) refuseDamaged(formatted("it does not start with {}", magic));
        throw std::invalid_argument("the bytes are not a checkpoint that Keel wrote; DALI's own cannot be restored");
    }
    if (!hasFrame) refuseDamaged(formatted("it has only {} bytes", bytes.size()));
    if (bytes.size() != expected) refuseDamaged(formatted("it has {} bytes; expected {}", bytes.size(), expected));
    if (!isIntact) refuseDamaged("its checksum does not match");
    if (const std::uint32_t version = wordAt(bytes, versionOffset); version != formatVersion) {
        throw std::invalid_argument(
            formatted("the checkpoint has format version {}, and this Keel reads {}: use a later release", version,
                      formatVersion));
    }
    return bytes.substr(bodyOffset, end - bodyOffset);
}

}  // namespace

std::string encodeCheckpoint(const Checkpoint& checkpoint) {
    wire::Arena arena;
    auto& message = *arena.make<wire::Checkpoint>(keel_wire__checkpoint__descriptor);
    message.fingerprint = checkpoint.fingerprint;
    message.seed = checkpoint.seed;
    message.samples = checkpoint.samples;
    message.user_data = arena.copy(checkpoint.userData);
    arena.repeat(message.n_states, message.states, checkpoint.states, [&](const auto& entry) {
        auto* const state = arena.make<wire::State>(keel_wire__state__descriptor);
        state->name = arena.copy(entry.first);
        state->state = arena.copy(entry.second);
        return state;
    });
    const std::string body = wire::pack(message.base, limits::checkpointBytes);
    limits::checkpointBytes.check(frameBytes + body.size());

    std::string bytes{magic};
    appendWord(bytes, formatVersion);
    appendWord(bytes, body.size());
    bytes += body;
    appendWord(bytes, checksumOf(bytes));
    return bytes;
}

Checkpoint decodeCheckpoint(std::string_view bytes) {
    limits::checkpointBytes.check(bytes.size());
    wire::Arena arena;
    const auto* const message = arena.unpack<wire::Checkpoint>(keel_wire__checkpoint__descriptor, bodyOf(bytes));
    if (message == nullptr) refuseDamaged("its body cannot be read");
    Checkpoint checkpoint{.fingerprint = message->fingerprint,
                          .seed = message->seed,
                          .samples = message->samples,
                          .userData = std::string{wire::textOf(message->user_data)}};
    for (const wire::State* const state : std::span{message->states, message->n_states}) {
        checkpoint.states.emplace(wire::textOf(state->name), wire::textOf(state->state));
    }
    return checkpoint;
}

}  // namespace keel::pipeline
