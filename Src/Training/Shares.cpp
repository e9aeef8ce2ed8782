module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Compute/Widen.h"
#include "Formats/Support/SharedReads.h"

module Keel.Training;

import Keel.Graph;
import Keel.Ranks;
import :Bucket;
import :Shares;
import :TrainingPlan;

namespace keel {
namespace {

/// The most numbers in one exchange.
constexpr std::int64_t pieceElements = 1 << 21;

/// What one stored tensor supplies of a bucket's member. All its sizes count elements.
struct Part {
    std::int64_t size() const { return rows * columns; }

    /// For numbers from `first` on, before any transposing, calls `use(place in the tensor, numbers)` on each run.
    template <class Use>
    void forEachRun(std::int64_t first, std::span<float> numbers, const Use& use) const {
        while (!numbers.empty()) {
            const std::int64_t taken = std::min<std::int64_t>(std::ssize(numbers), run - first % run);
            use(start + first / run * stride + first % run, numbers.first(taken));
            numbers = numbers.subspan(taken);
            first += taken;
        }
    }

    std::string name;
    std::int64_t inBucket = 0;
    std::int64_t rows = 0;  ///< As the graph has it, like the columns.
    std::int64_t columns = 0;
    bool isTransposed = false;

    // A slice is evenly spaced runs of its tensor.
    std::int64_t start = 0;
    std::int64_t run = rows * columns;
    std::int64_t stride = run;
};

std::vector<Part> partsOf(const Bucket& bucket, const std::string& prefix) {
    std::vector<Part> parts;
    for (const auto& [name, shape, stored, first] : bucket.members) {
        std::int64_t next = first;
        for (const WeightOptions::Part& given : stored.parts) {
            Part part{prefix + given.name, next, given.rows, shape.elements() / shape[0], stored.transposed};
            if (const std::optional<Slice>& slice = given.slice) {
                std::int64_t runs = 1;
                for (int axis = 0; axis < slice->axis; ++axis) runs *= slice->shape[axis];
                part.stride = slice->shape.elements() / runs;
                part.start = part.stride / slice->shape[slice->axis] * slice->first;
                part.run = part.size() / runs;
            }
            next += part.size();
            parts.push_back(std::move(part));
        }
    }
    return parts;
}

/// A rank's share of a bucket's masters, or of one of its moments.
struct Share {
    std::string name;
    std::int64_t start = 0;
    std::int64_t size = 0;
    std::vector<Part> parts;  ///< Of the whole bucket.
};

std::vector<Share> sharesOf(const TrainingPlan& plan) {
    std::vector<std::string> prefixes = plan.momentPrefixes;
    prefixes.emplace_back();
    std::vector<Share> shares;
    for (const std::string& prefix : prefixes) {
        for (std::size_t i = 0; i < plan.buckets.size(); ++i) {
            const Bucket& bucket = plan.buckets[i];
            shares.push_back(
                {nameOfShare(prefix, i), bucket.shareStart(), bucket.shareSize(), partsOf(bucket, prefix)});
        }
    }
    return shares;
}

/// Calls `fill(first, numbers)` for a range of an fp32 tensor's bytes.
template <class Fill>
void readNumbers(std::size_t offset, std::span<std::byte> bytes, const Fill& fill) {
    formats::readByRows(offset, bytes, sizeof(float), [&](std::int64_t first, std::span<std::byte> to) {
        std::vector<float> numbers;
        for (; !to.empty(); first += std::ssize(numbers), to = to.subspan(numbers.size() * sizeof(float))) {
            numbers.assign(std::min<std::size_t>(to.size() / sizeof(float), pieceElements), 0);
            fill(first, std::span{numbers});
            std::memcpy(to.data(), numbers.data(), numbers.size() * sizeof(float));
        }
    });
}

class SharesToLoad final : public WeightSource {
public:
    SharesToLoad(const WeightSource& stored, const TrainingPlan& plan) : stored_(stored) {
        for (const Share& share : sharesOf(plan)) shares_.emplace(share.name, share);
    }

    std::string origin() const override { return stored_.origin(); }
    std::vector<std::string> names() const override { return stored_.names(); }
    bool contains(std::string_view name) const override { return shares_.contains(name) || stored_.contains(name); }
    bool allowsParallelReads() const noexcept override { return stored_.allowsParallelReads(); }

    StoredTensor describe(std::string_view name) const override {
        const auto found = shares_.find(name);
        return found == shares_.end() ? stored_.describe(name) : StoredTensor{DType::F32, {found->second.size}};
    }

    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        const auto found = shares_.find(name);
        if (found == shares_.end()) return stored_.read(name, offset, bytes);
        readNumbers(offset, bytes, [&](std::int64_t first, std::span<float> numbers) {
            first += found->second.start;
            for (const Part& part : found->second.parts) {
                const std::int64_t begin = std::max(first, part.inBucket);
                const std::int64_t end = std::min(first + std::ssize(numbers), part.inBucket + part.size());
                if (begin < end) readPart(part, begin - part.inBucket, numbers.subspan(begin - first, end - begin));
            }
        });
    }

private:
    void readPart(const Part& part, std::int64_t first, std::span<float> numbers) const {
        const DType type = stored_.describe(part.name).type;
        const auto readRun = [&](std::int64_t place, std::span<float> run) {
            readWidened(type, run, [&](std::span<std::byte> to) { stored_.read(part.name, place * sizeOf(type), to); });
        };
        if (!part.isTransposed) return part.forEachRun(first, numbers, readRun);

        // Every so many numbers come from one stored row.
        std::vector<float> row;
        for (std::int64_t i = 0; i < std::min<std::int64_t>(part.columns, std::ssize(numbers)); ++i) {
            row.resize((numbers.size() - i - 1) / part.columns + 1);
            part.forEachRun((first + i) % part.columns * part.rows + (first + i) / part.columns, row, readRun);
            for (std::size_t j = 0; j < row.size(); ++j) numbers[i + j * part.columns] = row[j];
        }
    }

    const WeightSource& stored_;
    std::map<std::string, Share, std::less<>> shares_;
};

class GatheredShares final : public WeightSource {
public:
    GatheredShares(const Network& network, const TrainingPlan& plan)
        : communicator_(communicatorOf(network.context())), own_(network.storedWeights()), shares_(sharesOf(plan)) {
        for (const Share& share : shares_) {
            for (const Part& part : share.parts) {
                Tensor& tensor = tensors_[part.name];
                tensor.shape = plan.stored.at(part.name).shape;
                tensor.parts.emplace_back(&share, &part);
            }
        }
    }

    std::string origin() const override { return own_->origin(); }
    std::vector<std::string> names() const override { return own_->names(); }
    bool contains(std::string_view name) const override { return tensors_.contains(name) || own_->contains(name); }
    bool allowsParallelReads() const noexcept override { return false; }

    StoredTensor describe(std::string_view name) const override {
        const auto found = tensors_.find(name);
        return found == tensors_.end() ? own_->describe(name) : StoredTensor{DType::F32, found->second.shape};
    }

    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        const auto found = tensors_.find(name);
        if (found == tensors_.end()) return own_->read(name, offset, bytes);
        const Tensor& tensor = found->second;
        if (const std::size_t size = tensor.shape.elements() * sizeof(float);
            offset > size || bytes.size() > size - offset) {
            throw std::out_of_range(formatted("a read runs past the end of '{}'", name));
        }
        if (const auto [share, part] = tensor.parts.front();
            !part->isTransposed && part->size() == tensor.shape.elements()) {
            return readNumbers(offset, bytes, [&](std::int64_t first, std::span<float> numbers) {
                gather(*share, part->inBucket + first, numbers);
            });
        }
        if (restoredTensor_ != &tensor) restore(tensor);
        std::ranges::copy(std::as_bytes(std::span{restored_}).subspan(offset, bytes.size()), bytes.begin());
    }

private:
    struct Tensor {
        TensorShape shape;
        std::vector<std::pair<const Share*, const Part*>> parts;
    };

    /// A stretch of a bucket, to which each rank gives what it has.
    void gather(const Share& share, std::int64_t first, std::span<float> numbers) const {
        const std::int64_t begin = std::max(first, share.start);
        const std::int64_t end = std::min(first + std::ssize(numbers), share.start + share.size);
        std::span<std::byte> own;
        if (begin < end) {
            own = std::as_writable_bytes(numbers.subspan(begin - first, end - begin));
            own_->read(share.name, (begin - share.start) * sizeof(float), own);
        }
        const std::vector<Communicator::Message> pieces = communicator_.exchange(own);
        std::span<std::byte> rest = std::as_writable_bytes(numbers);
        for (const Communicator::Message& piece : pieces) {
            if (piece.size() > rest.size()) break;
            std::ranges::copy(piece, rest.begin());
            rest = rest.subspan(piece.size());
        }
        if (!rest.empty()) throw std::logic_error("the ranks did not all read the same weights");
    }

    /// Keeps the last tensor that was transposed or sliced, since it is usually read in several pieces.
    void restore(const Tensor& tensor) const {
        restoredTensor_ = nullptr;
        restored_.assign(tensor.shape.elements(), 0);
        for (const auto& [share, part] : tensor.parts) {
            std::vector<float> numbers(part->size());
            for (std::int64_t first = 0; first < part->size(); first += pieceElements) {
                const std::int64_t count = std::min(pieceElements, part->size() - first);
                gather(*share, part->inBucket + first, std::span{numbers}.subspan(first, count));
            }
            if (part->isTransposed) numbers = transposed(numbers, part->rows, part->columns);
            part->forEachRun(0, numbers, [&](std::int64_t place, std::span<float> run) {
                std::ranges::copy(run, restored_.begin() + place);
            });
        }
        restoredTensor_ = &tensor;
    }

    /// A few rows at a time keep both sides in the cache.
    static std::vector<float> transposed(std::span<const float> matrix, std::int64_t rows, std::int64_t columns) {
        constexpr std::int64_t band = 8;
        std::vector<float> turned(matrix.size());
        for (std::int64_t first = 0; first < rows; first += band) {
            for (std::int64_t column = 0; column < columns; ++column) {
                for (std::int64_t row = first; row < std::min(rows, first + band); ++row)
                    turned[column * rows + row] = matrix[row * columns + column];
            }
        }
        return turned;
    }

    Communicator& communicator_;
    std::unique_ptr<WeightSource> own_;
    std::vector<Share> shares_;
    std::map<std::string, Tensor, std::less<>> tensors_;
    mutable const Tensor* restoredTensor_ = nullptr;
    mutable std::vector<float> restored_;
};

}  // namespace

std::unique_ptr<WeightSource> withShares(const WeightSource& stored, const TrainingPlan& plan) {
    return std::make_unique<SharesToLoad>(stored, plan);
}

std::unique_ptr<WeightSource> gatherShares(const Network& network, const TrainingPlan& plan) {
    if (plan.buckets.empty()) return network.storedWeights();
    return std::make_unique<GatheredShares>(network, plan);
}

}  // namespace keel
