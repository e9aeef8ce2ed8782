module;

#include <algorithm>
#include <cstring>
#include <format>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

module Keel.Graph;

import :Internals;

namespace keel {
namespace {

/// The inverse of loading: joined weights are read as their parts, and transposed ones are turned back.
class StoredWeights final : public WeightSource {
public:
    StoredWeights(IExecutionContext& context, const PlanData& plan, std::span<std::byte* const> addresses)
        : context_(context) {
        for (std::size_t i = 0; i < plan.named.size(); ++i) {
            const TensorInfo& weight = plan.named[i].info;
            const std::byte* data = addresses[i];
            for (const WeightOptions::Part& part : weight.stored.parts) {
                const std::size_t bytes = weight.bytes() / weight.shape[0] * part.rows;
                parts_[part.name] = {{weight.type, storedShape(weight, part)}, weight.stored.transposed, data, bytes};
                data += bytes;
            }
        }
    }

    std::string origin() const override { return "the network"; }

    std::vector<std::string> names() const override {
        std::vector<std::string> names;
        names.reserve(parts_.size());
        for (const auto& [name, part] : parts_) names.push_back(name);
        return names;
    }

    bool contains(std::string_view name) const override { return parts_.contains(name); }
    StoredTensor describe(std::string_view name) const override { return find(name).stored; }

    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        const Part& part = find(name);
        if (offset > part.bytes || bytes.size() > part.bytes - offset) {
            throw std::out_of_range(std::format("a read runs past the end of '{}'", name));
        }
        const std::scoped_lock lock{mutex_};
        if (!part.transposed) return context_.download(bytes, part.data + offset);
        if (turnedPart_ != &part) turn(part);
        std::ranges::copy(std::span{turned_}.subspan(offset, bytes.size()), bytes.begin());
    }

private:
    struct Part {
        StoredTensor stored;
        bool transposed = false;
        const std::byte* data = nullptr;
        std::size_t bytes = 0;
    };

    const Part& find(std::string_view name) const {
        const auto found = parts_.find(name);
        if (found == parts_.end()) throw std::runtime_error(std::format("the network has no weight '{}'", name));
        return found->second;
    }

    /// Keeps the last turned part, since it is usually read in several pieces.
    void turn(const Part& part) const {
        std::vector<std::byte> loaded(part.bytes);
        context_.download(loaded, part.data);
        turned_.resize(part.bytes);
        const std::size_t size = sizeOf(part.stored.type);
        const std::int64_t rows = part.stored.shape[0];
        const std::int64_t columns = part.stored.shape[1];
        for (std::int64_t i = 0; i < rows * columns; ++i) {
            std::memcpy(&turned_[i * size], &loaded[(i % columns * rows + i / columns) * size], size);
        }
        turnedPart_ = &part;
    }

    IExecutionContext& context_;
    std::map<std::string, Part, std::less<>> parts_;
    mutable std::mutex mutex_;
    mutable const Part* turnedPart_ = nullptr;
    mutable std::vector<std::byte> turned_;
};

}  // namespace

std::unique_ptr<WeightSource> readBackWeights(IExecutionContext& context, const PlanData& plan,
                                              std::span<std::byte* const> addresses) {
    return std::make_unique<StoredWeights>(context, plan, addresses);
}

}  // namespace keel
