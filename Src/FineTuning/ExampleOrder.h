#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace keel::tuning {

/// What one step can hold.
struct StepRoom {
    std::int64_t rows = 0;      ///< In each pass.
    std::int64_t examples = 0;  ///< Likewise.
    int passes = 1;
};

/// Deals examples out to steps. Each epoch is shuffled by the seed and its own number, and no step spans two, so none
/// holds an example twice. A position is only a count of steps.
class ExampleOrder {
public:
    /// From the rows of each example. There must be some, and each must fit a pass.
    ExampleOrder(std::vector<std::int64_t> rows, StepRoom room, std::uint64_t seed);

    /// The examples of the next step, pass after pass.
    std::vector<std::size_t> next();
    /// How many have been dealt out in full.
    std::int64_t epochs() const noexcept { return epochs_; }

private:
    void shuffle();
    void fillPass(std::vector<std::size_t>& step);

    std::vector<std::int64_t> rows_;
    StepRoom room_;
    std::uint64_t seed_;
    std::int64_t epochs_ = 0;
    std::vector<std::size_t> left_;  ///< Of this epoch, with the next at the back.
};

}  // namespace keel::tuning
