// The first rank announces each of its reads, and the others make it too.
module;

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

module Keel.Training;

import Keel.Graph;
import Keel.Ranks;

namespace keel {
namespace {

/// A text follows it: the name of a tensor, or the cause of a failure.
struct Announcement {
    enum class Kind : std::uint64_t { Read, Done, Failed };

    Kind kind = Kind::Done;
    std::uint64_t offset = 0;
    std::uint64_t bytes = 0;
};

void announce(Communicator& group, const Announcement& header, std::string_view text = {}) {
    std::string message(sizeof header, '\0');
    std::memcpy(message.data(), &header, sizeof header);
    group.announce(std::as_bytes(std::span{message.append(text)}));
}

class AnnouncedReads final : public WeightSource {
public:
    AnnouncedReads(Communicator& group, const WeightSource& weights) : group_(group), weights_(weights) {}

    std::string origin() const override { return weights_.origin(); }
    std::vector<std::string> names() const override { return weights_.names(); }
    bool contains(std::string_view name) const override { return weights_.contains(name); }
    StoredTensor describe(std::string_view name) const override { return weights_.describe(name); }
    bool allowsParallelReads() const noexcept override { return false; }

    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        announce(group_, {Announcement::Kind::Read, offset, bytes.size()}, name);
        weights_.read(name, offset, bytes);
    }

private:
    Communicator& group_;
    const WeightSource& weights_;
};

void followReads(Communicator& group, const WeightSource& weights) {
    std::vector<std::byte> unused;
    for (Announcement header;;) {
        const Communicator::Message message = group.awaitAnnouncement();
        if (message.size() < sizeof header) throw std::logic_error("the first rank is not saving, and this one is");
        std::memcpy(&header, message.data(), sizeof header);
        const std::string text{reinterpret_cast<const char*>(message.data()) + sizeof header,
                               message.size() - sizeof header};
        if (header.kind == Announcement::Kind::Done) return;
        if (header.kind == Announcement::Kind::Failed) throw std::runtime_error(text);
        unused.resize(header.bytes);
        weights.read(text, header.offset, unused);
    }
}

}  // namespace

void detail::readOnFirstRank(IExecutionContext& context, const WeightSource& weights,
                             const std::function<void(const WeightSource&)>& use) {
    if (context.getSpec().rank.isAlone()) return use(weights);
    Communicator& group = communicatorOf(context);
    if (!group.rank().isFirst()) return followReads(group, weights);
    try {
        use(AnnouncedReads{group, weights});
    } catch (const RankFailed&) {
        throw;
    } catch (const std::exception& error) {
        announce(group, {Announcement::Kind::Failed}, error.what());
        throw;
    }
    announce(group, {Announcement::Kind::Done});
}

}  // namespace keel
