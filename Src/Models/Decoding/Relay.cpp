module;

#include <cstddef>
#include <cstdint>
#include <exception>
#include <new>
#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "Models/Decoding/Packing.h"

module Keel.Models;

import Keel.Graph;
import Keel.Ranks;
import :Relay;

namespace keel {
namespace {

enum class Action : std::uint8_t { Write, Upload, Copy, Run, Profile, WarmUp, Dismiss };

void* addressOf(const Network& network, const Place& place, std::size_t bytes) {
    const TensorView tensor = network.view(place.name, place.graph);
    if (place.offset > tensor.bytes() || bytes > tensor.bytes() - place.offset)
        throw std::logic_error("a pass reaches past the end of one of its tensors");
    return static_cast<std::byte*>(tensor.data) + place.offset;
}

void uploadTo(const Network& network, const Place& to, std::span<const std::byte> bytes) {
    network.context().upload(addressOf(network, to, bytes.size()), bytes);
}

void copyWithin(const Network& network, const Place& to, const Place& from, std::size_t bytes) {
    network.context().copy(addressOf(network, to, bytes), addressOf(network, from, bytes), bytes);
}

Place takePlace(Unpacker& message) {
    return {message.takeText(), message.take<std::size_t>(), message.take<std::size_t>()};
}

/// Returns whether more will come.
bool repeatNext(Network& network, Unpacker& message) {
    switch (message.take<Action>()) {
        case Action::Write: {
            const std::string_view input = message.takeText();
            network.write(input, message.takeBytes());
            break;
        }
        case Action::Upload: {
            const Place to = takePlace(message);
            uploadTo(network, to, message.takeBytes());
            break;
        }
        case Action::Copy: {
            const Place to = takePlace(message);
            const Place from = takePlace(message);
            copyWithin(network, to, from, message.take<std::size_t>());
            break;
        }
        case Action::Run: network.run(message.take<std::size_t>()); break;
        case Action::Profile: network.profile(message.take<std::size_t>()); break;
        case Action::WarmUp: network.warmUp(); break;
        case Action::Dismiss: return false;
    }
    return true;
}

/// The message goes first, since on a CPU the work waits for the others.
template <class Work, class... Fields>
auto doTogether(Communicator* others, Communicator::Message& unsent, const Work& work, const Fields&... fields) {
    if (others == nullptr) return work();
    return abortIfThrows(*others, [&] {
        pack(unsent, fields...);
        others->announce(unsent);
        unsent.clear();
        return work();
    });
}

}  // namespace

Relay::Relay(Network& network)
    : network_(network),
      others_(network.plan().target().rank.isAlone() ? nullptr : &communicatorOf(network.context())) {}

Relay::~Relay() = default;

void Relay::write(std::string_view input, std::span<const std::int32_t> values) {
    network_.write(input, values);
    if (others_ != nullptr) pack(unsent_, Action::Write, input, std::as_bytes(values));
}

void Relay::upload(const Place& to, std::span<const std::int32_t> values) {
    uploadTo(network_, to, std::as_bytes(values));
    if (others_ != nullptr) pack(unsent_, Action::Upload, to.name, to.graph, to.offset, std::as_bytes(values));
}

void Relay::copy(const Place& to, const Place& from, std::size_t bytes) {
    copyWithin(network_, to, from, bytes);
    if (others_ != nullptr)
        pack(unsent_, Action::Copy, to.name, to.graph, to.offset, from.name, from.graph, from.offset, bytes);
}

void Relay::run(std::size_t graph) {
    doTogether(others_, unsent_, [&] { network_.run(graph); }, Action::Run, graph);
}

std::vector<NodeProfile> Relay::profile(std::size_t graph) {
    return doTogether(others_, unsent_, [&] { return network_.profile(graph); }, Action::Profile, graph);
}

void Relay::warmUp() {
    doTogether(others_, unsent_, [&] { network_.warmUp(); }, Action::WarmUp);
}

void Relay::requireWholeGroup() const {
    if (others_ != nullptr) others_->requireWholeGroup();
}

void repeatRelayed(Network& network) {
    Communicator& first = communicatorOf(network.context());
    for (;;) {
        const Communicator::Message bytes = first.awaitAnnouncement();
        for (Unpacker message{bytes}; !message.isEmpty();) {
            if (!repeatNext(network, message)) return;
        }
    }
}

void dismissRanks(Communicator& first) {
    Communicator::Message message;
    pack(message, Action::Dismiss);
    first.announce(message);
}

void abortOnException(Communicator& communicator) noexcept {
    try {
        throw;
    } catch (const std::bad_alloc&) {
        communicator.abort("the host is out of memory");
    } catch (const std::exception& error) {
        communicator.abort(error.what());
    } catch (...) {
        communicator.abort("a callback threw an exception of an unknown type");
    }
}

}  // namespace keel
