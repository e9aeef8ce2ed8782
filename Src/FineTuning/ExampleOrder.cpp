#include "FineTuning/ExampleOrder.h"

#include <numeric>
#include <utility>

#include "Compute/SplitMix.h"

namespace keel::tuning {

ExampleOrder::ExampleOrder(std::vector<std::int64_t> rows, StepRoom room, std::uint64_t seed)
    : rows_(std::move(rows)), room_(room), seed_(seed) {}

std::vector<std::size_t> ExampleOrder::next() {
    if (left_.empty()) shuffle();
    std::vector<std::size_t> step;
    for (int pass = 0; pass < room_.passes; ++pass) fillPass(step);
    if (left_.empty()) ++epochs_;
    return step;
}

// std::shuffle gives other orders in other standard libraries.
void ExampleOrder::shuffle() {
    const std::uint64_t state = splitMix(seed_, epochs_);
    left_.resize(rows_.size());
    std::iota(left_.begin(), left_.end(), 0);
    for (std::size_t i = 1; i < left_.size(); ++i) std::swap(left_[i], left_[splitMix(state, i) % (i + 1)]);
}

void ExampleOrder::fillPass(std::vector<std::size_t>& step) {
    // Looking a little way past examples that do not fit leaves few rows empty.
    constexpr int mostPassedOver = 64;
    std::int64_t rows = room_.rows;
    std::int64_t examples = room_.examples;
    int passedOver = 0;
    for (auto place = left_.end(); place != left_.begin() && examples > 0 && passedOver < mostPassedOver;) {
        if (rows_[*--place] > rows) {
            ++passedOver;
            continue;
        }
        rows -= rows_[*place];
        --examples;
        step.push_back(*place);
        place = left_.erase(place);
    }
}

}  // namespace keel::tuning
