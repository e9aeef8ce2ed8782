/// How the other ranks of a group repeat what the first does to its network.
module;

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

module Keel.Models:Relay;

import Keel.Graph;
import Keel.Ranks;

namespace keel {

/// A byte of a named tensor, which is at another address on each rank.
struct Place {
    std::string_view name;
    std::size_t graph = 0;  ///< Any that has the tensor.
    std::size_t offset = 0;
};

/// Does each thing to a network, and announces it if that is the first rank's share of a model. So the other ranks
/// know nothing of spans or pages, and a step that feeds itself costs them one small message.
class Relay {
public:
    explicit Relay(Network& network);
    Relay(const Relay&) = delete;
    Relay& operator=(const Relay&) = delete;
    ~Relay();  // GCC 15 takes an implicit one to be deleted.

    const Network& network() const noexcept { return network_; }

    void write(std::string_view input, std::span<const std::int32_t> values);
    void upload(const Place& to, std::span<const std::int32_t> values);
    void copy(const Place& to, const Place& from, std::size_t bytes);

    // These send what has gathered. The others then wait in a collective, so if one throws the group ends.

    void run(std::size_t graph);
    std::vector<NodeProfile> profile(std::size_t graph);
    void warmUp();

    /// For after a fence, which is passed early once a rank has failed.
    void requireWholeGroup() const;

private:
    Network& network_;
    Communicator* others_;  ///< Null for a model that is whole.
    Communicator::Message unsent_;
};

/// Repeats on this rank's network what the first relays, until it is dismissed.
void repeatRelayed(Network& network);
void dismissRanks(Communicator& first);

/// Ends the group, with the exception that is being handled as the reason.
void abortOnException(Communicator& communicator) noexcept;

template <class Work>
auto abortIfThrows(Communicator& communicator, const Work& work) try {
    return work();
} catch (...) {
    abortOnException(communicator);
    throw;
}

}  // namespace keel
