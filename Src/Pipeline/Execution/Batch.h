#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Pipeline/Execution/Program.h"

// A value's samples, and how they are followed through the branches of conditionals.
namespace keel::pipeline {

/// Which of the whole batch's samples these are, in order.
using Places = std::shared_ptr<const std::vector<std::size_t>>;
/// By place, so that a branch shares those of the whole batch. Null if there are none.
using Origins = std::shared_ptr<const std::vector<std::string>>;

struct Batch {
    TensorListView view;
    Origins origins;
    Places places;

    std::string_view originOf(std::size_t place) const {
        return origins && place < origins->size() ? std::string_view{(*origins)[place]} : std::string_view{};
    }
};

Places everyPlace(std::size_t batchSize);

/// The samples that a node works on, and the origins of its first input that has any. The view is empty.
Batch samplesFor(const Program::Node& node, std::span<const Batch> batches, const Places& whole);

/// Gives the node's outputs their places and origins. Refuses inputs that have other samples than it works on.
void routeSamples(const Program::Node& node, const Batch& samples, std::span<Batch> batches);

/// From a list that has one for each of these places.
Origins originsAt(const Places& places, std::vector<std::string> origins);

}  // namespace keel::pipeline
