#include "Pipeline/Execution/Batch.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "Pipeline/Operators/Conditional/Conditional.h"

namespace keel::pipeline {
namespace {

void requirePlaces(const Batch& batch, const Places& wanted) {
    if (batch.places == wanted || *batch.places == *wanted) return;
    throw std::invalid_argument("its inputs have different samples, since different conditions split them");
}

std::array<Places, 2> branchesOf(const Batch& condition) {
    auto sides = sidesOf(condition.view);
    std::array<Places, 2> branches;
    for (std::size_t side = 0; side < sides.size(); ++side) {
        for (std::size_t& sample : sides[side]) sample = (*condition.places)[sample];
        branches[side] = std::make_shared<const std::vector<std::size_t>>(std::move(sides[side]));
    }
    return branches;
}

Origins mergedOrigins(const Batch& a, const Batch& b, const Places& places) {
    if (a.origins == b.origins || places->empty()) return a.origins;
    std::vector<std::string> merged(places->back() + 1);
    for (const Batch* const part : {&a, &b}) {
        for (const std::size_t place : *part->places) merged[place] = part->originOf(place);
    }
    return std::make_shared<const std::vector<std::string>>(std::move(merged));
}

}  // namespace

Places everyPlace(std::size_t batchSize) {
    std::vector<std::size_t> places(batchSize);
    std::iota(places.begin(), places.end(), 0);
    return std::make_shared<const std::vector<std::size_t>>(std::move(places));
}

Batch samplesFor(const Program::Node& node, std::span<const Batch> batches, const Places& whole) {
    // Arguments come first, for a merge works on the samples of its condition.
    const std::vector<std::size_t>& read = node.argumentInputs.empty() ? node.inputs : node.argumentInputs;
    Batch samples{.places = read.empty() ? whole : batches[read.front()].places};
    for (const std::size_t value : node.inputs) {
        if (!samples.origins) samples.origins = batches[value].origins;
    }
    return samples;
}

void routeSamples(const Program::Node& node, const Batch& samples, std::span<Batch> batches) {
    for (const std::size_t value : node.argumentInputs) requirePlaces(batches[value], samples.places);
    for (const std::size_t value : node.outputs) batches[value] = samples;
    if (node.role != Program::Role::Merge) {
        for (const std::size_t value : node.inputs) requirePlaces(batches[value], samples.places);
    }
    if (node.role == Program::Role::Plain) return;

    const std::array<Places, 2> branches = branchesOf(batches[node.argumentInputs.front()]);
    if (node.role == Program::Role::Split) {
        for (std::size_t side = 0; side < branches.size(); ++side) batches[node.outputs[side]].places = branches[side];
        return;
    }
    for (std::size_t side = 0; side < branches.size(); ++side)
        requirePlaces(batches[node.inputs[side]], branches[side]);
    batches[node.outputs[0]].origins = mergedOrigins(batches[node.inputs[0]], batches[node.inputs[1]], samples.places);
}

Origins originsAt(const Places& places, std::vector<std::string> origins) {
    std::vector<std::string> placed(places->back() + 1);
    for (std::size_t i = 0; i < std::min(origins.size(), places->size()); ++i) {
        placed[(*places)[i]] = std::move(origins[i]);
    }
    return std::make_shared<const std::vector<std::string>>(std::move(placed));
}

}  // namespace keel::pipeline
