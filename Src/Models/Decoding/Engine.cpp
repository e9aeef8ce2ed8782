module;

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module Keel.Models;

import :Cache;
import :Checkpoint;
import :DecoderPlan;
import :Engine;
import :PageTable;
import :Relay;
import :ShapeBuckets;
import :Span;
import :StateTable;
import :Steerer;

namespace keel {
namespace {

/// As a token, a position or a row.
constexpr std::int32_t padding = -1;

/// Among a pass's tokens, draw i of the pass before is written as padding - 1 - i. This function is its own inverse.
std::int32_t flipFed(std::int64_t value) {
    return static_cast<std::int32_t>(padding - 1 - value);
}

std::int32_t tokenAt(const Span& span, std::int64_t position) {
    if (position < std::ssize(span.text)) return span.text[position];
    return span.fedFrom ? flipFed(*span.fedFrom) : span.drafts[position - std::ssize(span.text)];
}

bool isPenalized(const Span& span) {
    return span.samples && span.sampling.repetitionPenalty != 1;
}

/// Calls `visit(span, row, position)` for each row of the pass that a token is drawn after.
template <class Visit>
void forEachDraw(std::span<const Span> spans, const Visit& visit) {
    std::int64_t firstRow = 0;
    for (const Span& span : spans) {
        for (std::int64_t row = span.rows() - span.draws(); row < span.rows(); ++row) {
            visit(span, static_cast<std::int32_t>(firstRow + row), static_cast<std::int32_t>(span.first + row));
        }
        firstRow += span.rows();
    }
}

std::vector<std::int32_t> padded(std::vector<std::int32_t> values, std::int64_t rows) {
    values.resize(rows, padding);
    return values;
}

}  // namespace

Engine::Engine(IExecutionContext& context, const ModelConfig& model, DecoderPlan plan, const WeightsView& weights,
               const NetworkOptions& options)
    : plan_(std::move(plan)),
      drawn_(context.allocate(plan_.footprint.pinned - plan_.footprint.pinnedStaging, MemoryKind::Pinned)),
      delivered_{context.makeFence(), context.makeFence()},
      network_(bindCheckpoint(context, model, model.spec().decoder.value().names, plan_.plan, weights, options)) {
    for (std::size_t group = 0; group < plan_.cache.size(); ++group) {
        pageTables_.emplace_back(pageTableNames[group], network_.view(pageTableNames[group]).shape.width(), group);
    }
}

bool Engine::wantsPass() const noexcept {
    return passesInFlight() < (detail::internalsOf(network_.context()).runsAhead ? mostPassesInFlight : 1);
}

void Engine::enqueue(std::span<const Span> spans) {
    std::int64_t rows = 0;
    std::int64_t draws = 0;
    for (const Span& span : spans) {
        rows += span.rows();
        draws += span.draws();
    }
    lastGraphs_.clear();
    rows == std::ssize(spans) && draws == rows ? enqueueStep(spans) : enqueueMixed(spans, rows, draws);
    ++enqueued_;
    if (std::ranges::none_of(spans, &Span::isSteered)) return deliver(draws);
    forEachDraw(spans, [&](const Span&, std::int32_t, std::int32_t at) { unsteeredPositions_.push_back(at); });
}

void Engine::steer(Steerer& steerer) {
    const std::int64_t draws = std::ssize(unsteeredPositions_);
    const ShapeBucket bucket = plan_.steered.holding(draws);
    network_.write("head.positions", padded(std::exchange(unsteeredPositions_, {}), bucket.rows));
    steerer.write(network_, bucket.graph, bucket.rows);
    run(bucket.graph);

    if (selfFedRows_ > 0) relay_.copy({"pass.tokens", lastGraphs_.front()}, drawnAt(0), draws * sizeof(std::int32_t));
    if (steerer.wantsLogProbs()) {
        network_.context().copy(logProbsOf(enqueued_ - 1).data(), network_.view("head.logProbs", bucket.graph).data,
                                draws * logProbsPerDraw * sizeof(TokenLogProb));
    }
    deliver(draws);
}

Draws Engine::collect() {
    const std::int64_t pass = collected_++;
    delivered_[pass % mostPassesInFlight]->wait();
    relay_.requireWholeGroup();
    return {drawnBy(pass), logProbsOf(pass)};
}

void Engine::abandon() noexcept {
    collected_ = enqueued_;
    selfFedRows_ = 0;
    unsteeredPositions_.clear();
    for (PageTable& table : pageTables_) table.forget();
    stateTable_.forget();
}

std::vector<float> Engine::score(const Span& span, std::span<const std::int32_t> targets) {
    const ShapeBucket& bucket = plan_.score;
    writeRows({&span, 1}, bucket);
    writeOffsets("pass", {&span, 1}, bucket.graph);
    writeTables({&span, 1}, bucket.graph);
    network_.write("score.targets", padded({targets.begin(), targets.end()}, bucket.rows));
    relay_.run(bucket.graph);
    std::vector<float> logProbs = network_.read<float>("score.logProbs", bucket.graph);
    logProbs.resize(targets.size());
    return logProbs;
}

std::vector<NodeProfile> Engine::profileLastPass() {
    selfFedRows_ = 0;
    std::vector<NodeProfile> nodes;
    for (const std::size_t graph : lastGraphs_) {
        for (NodeProfile& node : relay_.profile(graph)) nodes.push_back(std::move(node));
    }
    return nodes;
}

void Engine::warmUp() {
    abandon();
    relay_.warmUp();
}

// While the same sequences go on, each step feeds the next, and the host has only new pages to tell of.
void Engine::enqueueStep(std::span<const Span> spans) {
    const ShapeBucket bucket = plan_.limits.steps.holding(std::ssize(spans));
    const auto feedsItself = [&](const Span& span) { return span.fedFrom == &span - spans.data(); };
    if (spans.size() != selfFedRows_ || !std::ranges::all_of(spans, feedsItself)) {
        writeRows(spans, bucket);
        writeSampling(spans, bucket);
    }
    writeTables(spans, bucket.graph);
    run(bucket.graph);
    selfFedRows_ = spans.size();
}

void Engine::enqueueMixed(std::span<const Span> spans, std::int64_t rows, std::int64_t draws) {
    const ShapeBucket blocks = plan_.limits.mixed.holding(rows);
    writeRows(spans, blocks);
    writeOffsets("pass", spans, blocks.graph);
    if (plan_.attendsPicks && blocks.rows > plan_.limits.draws) writePicksLayout(spans, blocks.graph);
    writeTables(spans, blocks.graph);
    if (draws == 0) return run(blocks.graph);

    const ShapeBucket head = plan_.heads.holding(draws);
    writeDraws(spans, blocks, head);
    run(blocks.graph);
    const TensorView picked = network_.view("pass.picked", blocks.graph);
    relay_.copy({"head.hidden", head.graph}, {"pass.picked", blocks.graph},
                picked.bytes() / picked.shape.rows() * draws);
    run(head.graph);
}

void Engine::run(std::size_t graph) {
    relay_.run(graph);
    lastGraphs_.push_back(graph);
}

/// Ends the latest pass.
void Engine::deliver(std::int64_t draws) {
    const std::int64_t pass = enqueued_ - 1;
    const Place drawn = drawnAt(0);
    if (draws > 0) {
        network_.context().copy(drawnBy(pass).data(), network_.view(drawn.name, drawn.graph).data,
                                draws * sizeof(std::int32_t));
    }
    delivered_[pass % mostPassesInFlight]->place();
}

void Engine::writeRows(std::span<const Span> spans, const ShapeBucket& bucket) {
    selfFedRows_ = 0;
    Ids tokens;
    for (const Span& span : spans) {
        for (std::int64_t row = 0; row < span.rows(); ++row) tokens.push_back(tokenAt(span, span.first + row));
    }
    writePositions("pass", spans, bucket.rows);
    writeTokens("pass.tokens", padded(std::move(tokens), bucket.rows), bucket.graph);
}

void Engine::writePositions(const std::string& layout, std::span<const Span> spans, std::int64_t rows) {
    Ids positions;
    for (const Span& span : spans) {
        for (std::int64_t row = 0; row < span.rows(); ++row)
            positions.push_back(static_cast<std::int32_t>(span.first + row));
    }
    relay_.write(layout + ".positions", padded(std::move(positions), rows));
    if (plan_.limits.shortContext == plan_.limits.context) return;
    Ids areLong;
    for (const Span& span : spans) areLong.insert(areLong.end(), span.rows(), span.pages->scope.isLong ? 1 : 0);
    areLong.resize(rows);
    relay_.write(layout + ".areLong", areLong);
}

void Engine::writeOffsets(const std::string& layout, std::span<const Span> spans, std::size_t graph) {
    Ids offsets{0};
    for (const Span& span : spans) offsets.push_back(offsets.back() + static_cast<std::int32_t>(span.rows()));
    offsets.resize(network_.view(layout + ".offsets", graph).shape.elements(), std::int32_t{offsets.back()});
    relay_.write(layout + ".offsets", offsets);
}

void Engine::writePicksLayout(std::span<const Span> spans, std::size_t graph) {
    std::vector<Span> drawnFrom{spans.begin(), spans.end()};
    for (Span& span : drawnFrom) span.first += span.rows() - span.draws();
    writePositions("picks", drawnFrom, plan_.limits.draws);
    writeOffsets("picks", drawnFrom, graph);
}

void Engine::writeTables(std::span<const Span> spans, std::size_t graph) {
    for (PageTable& table : pageTables_) table.write(relay_, graph, spans);
    if (plan_.states.slots > 0) stateTable_.write(relay_, graph, spans);
}

void Engine::writeDraws(std::span<const Span> spans, const ShapeBucket& blocks, const ShapeBucket& head) {
    Ids rows;
    Ids tokens;
    Ids positions;
    forEachDraw(spans, [&](const Span& span, std::int32_t row, std::int32_t position) {
        rows.push_back(row);
        tokens.push_back(tokenAt(span, position));
        positions.push_back(position);
    });
    relay_.write("pass.picks", padded(std::move(rows), std::min(blocks.rows, plan_.limits.draws)));
    network_.write("head.positions", padded(std::move(positions), head.rows));
    if (writeSampling(spans, head)) writeTokens("head.tokens", padded(std::move(tokens), head.rows), head.graph);
}

bool Engine::writeSampling(std::span<const Span> spans, const ShapeBucket& bucket) {
    std::vector<Sampling> settings;
    forEachDraw(spans, [&](const Span& span, std::int32_t, std::int32_t) { settings.push_back(span.sampling); });
    settings.resize(bucket.rows);
    network_.write("head.sampling", settings);
    if (std::ranges::none_of(spans, isPenalized)) return false;
    writeSeen(spans, bucket.graph);
    return true;
}

// Only draws with a penalty read their marks, and each marks its own token on the device.
void Engine::writeSeen(std::span<const Span> spans, std::size_t graph) {
    const TensorView seen = network_.view("head.seen", graph);
    const std::int64_t width = seen.shape.width();
    auto* to = static_cast<std::byte*>(seen.data);
    std::vector<std::byte> run;  // The marks of adjacent draws, which go in one upload.
    const auto send = [&] {
        network_.context().upload(to - run.size(), run);
        run.clear();
    };
    for (const Span& span : spans) {
        if (!isPenalized(span) && span.samples) send();
        std::vector<std::byte> marks(isPenalized(span) ? width : 0);
        const std::int64_t end = span.first + span.rows();
        for (std::int64_t position = 0; !marks.empty() && position < end; ++position) {
            if (position >= end - span.draws()) run.insert(run.end(), marks.begin(), marks.end());
            // A draft model's vocabulary may be the smaller.
            const std::int32_t id = tokenAt(span, position);
            if (id >= 0 && id / 8 < width) marks[id / 8] |= std::byte{1} << id % 8;
        }
        to += span.draws() * width;
    }
    send();
}

void Engine::writeTokens(std::string_view input, const Ids& tokens, std::size_t graph) {
    relay_.write(input, tokens);
    for (std::size_t row = 0, end = 1; row < tokens.size(); row = end++) {
        if (tokens[row] >= padding) continue;
        while (end < tokens.size() && tokens[end] == tokens[end - 1] - 1) ++end;
        relay_.copy({input, graph, row * sizeof(std::int32_t)}, drawnAt(flipFed(tokens[row])),
                    (end - row) * sizeof(std::int32_t));
    }
}

std::span<std::int32_t> Engine::drawnBy(std::int64_t pass) const {
    const auto draws = static_cast<std::size_t>(plan_.limits.draws);
    return {reinterpret_cast<std::int32_t*>(drawn_.data()) + pass % mostPassesInFlight * draws, draws};
}

/// They follow all the passes' tokens.
std::span<TokenLogProb> Engine::logProbsOf(std::int64_t pass) const {
    const auto count = static_cast<std::size_t>(plan_.limits.draws * logProbsPerDraw);
    auto* const all = reinterpret_cast<TokenLogProb*>(std::to_address(drawnBy(mostPassesInFlight - 1).end()));
    return {all + pass % mostPassesInFlight * count, count};
}

Place Engine::drawnAt(std::int64_t draw) const {
    return {"head.drawn", plan_.heads.holding(plan_.limits.draws).graph, draw * sizeof(std::int32_t)};
}

}  // namespace keel
