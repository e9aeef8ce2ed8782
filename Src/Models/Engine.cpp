module;

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

module Keel.Models;

import :Engine;

namespace keel {
namespace {

using Ids = std::vector<std::int32_t>;

/// The smallest rung that holds these rows, or else the largest.
const DecoderPlan::Rung& rungFor(const DecoderPlan::Ladder& ladder, std::int64_t rows) {
    return *std::min(std::ranges::lower_bound(ladder, rows, {}, &DecoderPlan::Rung::rows), ladder.end() - 1);
}

Ids countFrom(std::int64_t first, std::int64_t count) {
    Ids numbers(count);
    std::iota(numbers.begin(), numbers.end(), static_cast<std::int32_t>(first));
    return numbers;
}

/// An id or a position of -1 marks a padding row.
Ids padded(std::span<const std::int32_t> values, std::int64_t rows) {
    Ids result(rows, -1);
    std::ranges::copy(values, result.begin());
    return result;
}

/// The last page fills the rest of the row, so that no position leads into another sequence's cache.
void fillTableRow(std::span<std::int32_t> row, Pages pages) {
    std::fill(std::ranges::copy(pages, row.begin()).out, row.end(), pages.back());
}

}  // namespace

Engine::Engine(IExecutionContext& context, const ModelConfig& model, DecoderPlan plan, const Weights& weights,
               const NetworkOptions& options)
    : plan_(std::move(plan)),
      mailbox_(context.allocate(plan_.footprint.pinned - plan_.footprint.pinnedStaging, MemoryKind::Pinned)),
      delivered_{context.makeFence(), context.makeFence()},
      network_(bindCheckpoint(context, model, plan_.plan, weights, options)) {}

int Engine::usefulStepsInFlight() const noexcept {
    // A CPU step runs as it is enqueued, so a second would only delay the first one's token.
    return plan_.plan.target().type == DeviceType::Cpu ? 1 : maxStepsInFlight;
}

std::int32_t Engine::prefill(Pages pages, std::span<const std::int32_t> prompt, std::size_t first,
                             const Sampling& sampling) {
    network_.write("chunk.sampling", std::array{sampling});
    network_.write("chunk.lastPosition", std::array{static_cast<std::int32_t>(prompt.size() - 1)});
    while (first < prompt.size()) {
        const auto left = std::ssize(prompt.subspan(first));
        DecoderPlan::Rung rung = rungFor(plan_.prefill, left);
        // Once a pass is limited by arithmetic, padding costs more than a further pass does.
        const std::int64_t cheapPadding = plan_.plan.target().type == DeviceType::Cpu ? 16 : 256;
        if (rung.rows - left > cheapPadding) rung = plan_.prefill[rung.graph - plan_.prefill.front().graph - 1];

        const auto chunk = prompt.subspan(first, std::min(left, rung.rows));
        writeChunk(rung, pages, chunk, first);
        network_.write("chunk.lastRow", std::array{static_cast<std::int32_t>(chunk.size() - 1)});
        network_.run(rung.graph);
        first += chunk.size();
        lastChunk_ = {rung.graph, std::ssize(chunk)};
    }
    return network_.read<std::int32_t>("chunk.sampled", plan_.prefill.front().graph).front();
}

std::vector<float> Engine::score(Pages pages, std::span<const std::int32_t> ids) {
    const DecoderPlan::Rung& rung = plan_.score;
    std::vector<float> logProbs;
    for (std::size_t first = 0; first + 1 < ids.size(); first = logProbs.size()) {
        const auto rows = std::min(std::ssize(ids.subspan(first + 1)), rung.rows);
        writeChunk(rung, pages, ids.subspan(first, rows), first);
        network_.write("chunk.targets", padded(ids.subspan(first + 1, rows), rung.rows));
        network_.run(rung.graph);
        const std::vector<float> chunk = network_.read<float>("chunk.logProbs", rung.graph);
        logProbs.insert(logProbs.end(), chunk.begin(), chunk.begin() + rows);
    }
    return logProbs;
}

GeneratorProfile Engine::profile(Pages pages, std::span<const std::int32_t> prompt) {
    const Lane lane{pages, prefill(pages, prompt, 0, {}), static_cast<std::int32_t>(prompt.size() - 1)};
    GeneratorProfile profile{lastChunk_.rows, network_.profile(lastChunk_.graph)};
    beginSteps({&lane, 1});
    profile.step = network_.profile(stepRung_.graph);
    return profile;
}

void Engine::beginSteps(std::span<const Lane> lanes) {
    stepRung_ = rungFor(plan_.step, std::ssize(lanes));

    Ids tokens(stepRung_.rows, -1);
    Ids positions(stepRung_.rows, -1);
    std::vector<Sampling> settings(stepRung_.rows);
    Ids table(stepRung_.rows * plan_.pagesPerSequence);
    for (std::size_t lane = 0; lane < lanes.size(); ++lane) {
        tokens[lane] = lanes[lane].token;
        positions[lane] = lanes[lane].position;
        settings[lane] = lanes[lane].sampling;
        fillTableRow(std::span{table}.subspan(lane * plan_.pagesPerSequence, plan_.pagesPerSequence),
                     lanes[lane].pages);
    }
    network_.write("step.tokens", tokens);
    network_.write("step.positions", positions);
    network_.write("step.sampling", settings);
    network_.write("step.pageTable", table);
    collected_ = enqueued_;
}

void Engine::enqueueStep() {
    network_.run(stepRung_.graph);
    const TensorView sampled = network_.view("step.sampled", stepRung_.graph);
    network_.context().copy(mailboxOf(enqueued_).data(), sampled.data, sampled.bytes());
    delivered_[enqueued_++ % maxStepsInFlight]->place();
}

std::span<const std::int32_t> Engine::collectStep() {
    delivered_[collected_ % maxStepsInFlight]->wait();
    return mailboxOf(collected_++);
}

void Engine::writeChunk(const DecoderPlan::Rung& rung, Pages pages, std::span<const std::int32_t> tokens,
                        std::size_t first) {
    network_.write("chunk.tokens", padded(tokens, rung.rows));
    network_.write("chunk.positions",
                   padded(countFrom(static_cast<std::int64_t>(first), std::ssize(tokens)), rung.rows));
    network_.write("chunk.offsets", std::array{0, static_cast<std::int32_t>(tokens.size())});
    Ids table(plan_.pagesPerSequence);
    fillTableRow(table, pages);
    network_.write("chunk.pageTable", table);
}

std::span<std::int32_t> Engine::mailboxOf(std::int64_t step) const {
    const auto lanes = static_cast<std::size_t>(plan_.sequences);
    return {reinterpret_cast<std::int32_t*>(mailbox_.data()) + step % maxStepsInFlight * lanes, lanes};
}

}  // namespace keel
