// Both of CUDA's prefill kernels against float64, whichever of them the card would choose.

#include <algorithm>
#include <catch2/generators/catch_generators_range.hpp>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "Devices/Cuda/CudaQueue.h"
#include "Kernels/Attention/Attention.h"
#include "Operations/Reference.h"
#include "Support/Checks.h"

import Keel.Test;

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;
using Size = std::int64_t;

struct Case {
    std::string name;
    int heads = 0;
    int kvHeads = 0;
    int pagesPerSequence = 0;
    std::vector<int> lengths;  ///< What lies past the page table is padding.
    double sharpness = 1;      ///< The deviation of the scores.
    std::size_t qkvShift = 0;  ///< In bytes, from an aligned address.
    std::int32_t window = INT32_MAX;
};

std::vector<Case> prefillCases() {
    std::vector<int> manyShort(90);
    for (int s = 0; s < std::ssize(manyShort); ++s) manyShort[s] = s % 15 == 0 ? 140 : s % 7;
    return {{"ragged", 4, 1, 7, {1, 400, 0, 64, 129, 128}},
            {"no shared heads", 3, 3, 5, {257, 17}},
            {"five heads to a key head", 5, 1, 3, {191, 66}},
            {"scores that outgrow the first tile's", 2, 1, 10, {600}, 12},
            {"past the page table", 2, 1, 2, {400, 130, 100}},
            {"several jobs to a block", 5, 5, 3, manyShort},
            {"unaligned queries", 2, 1, 3, {150}, 1, 2},
            {"a window of one", 3, 1, 5, {300, 2}, 1, 0, 1},
            {"a window that hides a row's whole first tile", 1, 1, 11, {700, 129}, 12, 0, 50},
            {"a window of whole pages", 4, 2, 12, {750, 256, 257}, 1, 0, 256},
            {"a window and several jobs to a block", 5, 5, 3, manyShort, 1, 0, 30}};
}

/// Feeds a case's sequences, in chunks, through a cache that starts as NaN and has its pages shuffled. Entries of the
/// page table that the window has left behind name a page that is never written.
class Prefill {
public:
    Prefill(IExecutionContext& context, const Case& shape, DType type, int headSize)
        : context_(context), shape_(shape), pages_(shape.lengths.size() * shape.pagesPerSequence) {
        problem_ = {.type = type,
                    .sequences = static_cast<int>(shape.lengths.size()),
                    .heads = shape.heads,
                    .kvHeads = shape.kvHeads,
                    .headSize = headSize,
                    .pagesPerSequence = shape.pagesPerSequence,
                    .pages = unwrittenPage() + 1,
                    .window = shape.window,
                    .scale = static_cast<float>(shape.sharpness / std::sqrt(headSize))};

        const Size queryWidth = Size{shape.heads} * headSize;
        const Size keyWidth = Size{shape.kvHeads} * headSize;
        std::normal_distribution normal;
        for (const int length : shape.lengths) {
            Matrix& qkv = qkv_.emplace_back(
                tabulate(length, queryWidth + 2 * keyWidth, [&](Size, Size) { return normal(random_); }));
            qkv.values = decode(type, encode(type, qkv.values));
            exact_.push_back(attended(columns(qkv, 0, queryWidth), columns(qkv, queryWidth, keyWidth),
                                      columns(qkv, queryWidth + keyWidth, keyWidth), headSize, problem_.scale,
                                      shape.window));
        }
    }

    void run(const CudaQueue& queue) {
        done_.assign(shape_.lengths.size(), 0);
        std::iota(pages_.begin(), pages_.end(), 0);
        std::ranges::shuffle(pages_, random_);
        problem_.cache = poisoned(problem_.cacheIndex(unwrittenPage() + 1, 0, 0, 0) * sizeOf(problem_.type));
        for (const double share : {0.3, 0.55, 1.0}) advance(queue, share);
    }

private:
    /// Runs each sequence on to this share of its length, between two rows that belong to no sequence.
    void advance(const CudaQueue& queue, double share) {
        Ids sequenceOf{-1};
        Ids positions{0};
        Ids offsets{1};
        for (int s = 0; s < problem_.sequences; ++s) {
            const int deadPages = std::max(done_[s] + 1 - shape_.window, 0) / kernels::pageTokens;
            std::fill_n(pages_.begin() + Size{s} * shape_.pagesPerSequence, deadPages, unwrittenPage());
            for (; done_[s] < share * shape_.lengths[s]; ++done_[s]) {
                sequenceOf.push_back(problem_.isLive(done_[s]) ? s : -1);
                positions.push_back(done_[s]);
            }
            offsets.push_back(static_cast<std::int32_t>(positions.size()));
        }
        sequenceOf.push_back(-1);
        positions.push_back(0);
        const auto rowsOf = [&](const std::vector<Matrix>& whole, double padding) {
            return tabulate(std::ssize(positions), whole[0].width, [&](Size r, Size c) {
                return sequenceOf[r] < 0 ? padding : whole[sequenceOf[r]](positions[r], c);
            });
        };

        const Matrix exact = rowsOf(exact_, 0);
        const auto qkv = encode(problem_.type, rowsOf(qkv_, std::numeric_limits<double>::quiet_NaN()).values);
        problem_.rows = exact.rows;
        problem_.qkv = uploaded(qkv, shape_.qkvShift);
        problem_.positions = uploaded(positions);
        problem_.offsets = uploaded(offsets);
        problem_.pageTable = uploaded(pages_);
        problem_.queries = poisoned(exact.values.size() * sizeOf(problem_.type));
        problem_.y = poisoned(exact.values.size() * sizeOf(problem_.type));
        context_.enqueue("prefill", [&] { kernels::launch(queue, problem_); });
        compare(download(context_, {problem_.y, problem_.type, {exact.rows, exact.width}}), exact);
    }

    int unwrittenPage() const { return static_cast<int>(pages_.size()); }

    /// Each head of each row is judged alone, so that no edge hides in a mean. Padding must be exactly zero.
    void compare(const std::vector<double>& found, const Matrix& exact) const {
        const double twoRoundings = problem_.type == DType::F16 ? 0x1p-10 : 0x1p-7;
        for (Size first = 0; first < std::ssize(found); first += problem_.headSize) {
            double errors = 0;
            double squares = 0;
            for (Size i = first; i < first + problem_.headSize; ++i) {
                errors += std::pow(found[i] - exact.values[i], 2);
                squares += std::pow(exact.values[i], 2);
            }
            if (!(std::sqrt(errors) <= twoRoundings * std::sqrt(squares))) {
                FAIL("row " << first / exact.width << ", from column " << first % exact.width << ": an error of "
                            << std::sqrt(errors) << " in " << std::sqrt(squares));
            }
        }
        SUCCEED();
    }

    std::byte* poisoned(std::size_t bytes) {
        std::byte* const data = memory_.emplace_back(context_.allocate(bytes)).data();
        context_.fillBytes(data, 0xff, bytes);
        return data;
    }

    template <class T>
    const T* uploaded(const std::vector<T>& values, std::size_t shift = 0) {
        const auto bytes = std::as_bytes(std::span{values});
        std::byte* const data = poisoned(shift + bytes.size()) + shift;
        context_.upload(data, bytes);
        return reinterpret_cast<const T*>(data);
    }

    IExecutionContext& context_;
    const Case& shape_;
    std::mt19937 random_{1};
    std::vector<Buffer> memory_;
    kernels::AttentionProblem problem_;
    std::vector<Matrix> qkv_;
    std::vector<Matrix> exact_;
    std::vector<int> done_;
    Ids pages_;
};

}  // namespace

TEST_CASE("Both prefill kernels agree with float64", "[operations][cuda]") {
    const auto context = contextOn(Cuda::id);
    const Case shape = GENERATE(from_range(prefillCases()));
    const DType type = GENERATE(DType::BF16, DType::F16);
    const int headSize = GENERATE(64, 96, 128, 256);
    CAPTURE(shape.name, toString(type), headSize);

    Prefill prefill{*context, shape, type, headSize};
    for (const bool portable : {false, true}) {
        CAPTURE(portable);
        CudaQueue queue = detail::queueOf(*context);
        if (portable) queue.overlapsKernels = false;  // As on a card before Hopper.
        prefill.run(queue);
    }
}
