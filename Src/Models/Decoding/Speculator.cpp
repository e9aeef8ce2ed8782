module;

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

module Keel.Models;

import :ShapeBuckets;
import :Span;
import :Speculator;

namespace keel {
namespace {

/// The estimates are rough, so a smaller gain is not worth the risk.
constexpr double leastGain = 1.03;
constexpr double learningRate = 0.4;
/// With each token, a bad record fades by this factor, so that guessing is tried again.
constexpr double forgiveness = 0.997;

struct Candidate {
    double chance = 0;  ///< That it is kept: that it is right, and all before it.
    std::size_t guess = 0;
};

}  // namespace

Speculator::Costs Speculator::Costs::on(const DeviceSpec& target) noexcept {
    return target.type == DeviceType::Cpu ? Costs{16, 0.08, 2, 0.25} : Costs{64, 0.10, 1, 0.01};
}

double Speculator::Costs::ofPass(std::int64_t rows) const noexcept {
    return 1 + perRow * static_cast<double>(std::max<std::int64_t>(rows - freeRows, 0));
}

std::int64_t Speculator::mostRows(const DeviceSpec& target) noexcept {
    return Costs::on(target).mostRows;
}

int Speculator::mostSequences(const DeviceSpec& target) noexcept {
    return static_cast<int>(mostRows(target) / 2);
}

Speculator::Speculator(std::unique_ptr<Drafter> drafter, int mostTokens, const DeviceSpec& target)
    : drafter_(std::move(drafter)),
      mostTokens_(mostTokens),
      mostSequences_(mostSequences(target)),
      costs_(Costs::on(target)) {}

bool Speculator::chooseLengths(std::span<Guess> guesses, std::int64_t sequences, const PassLimits& limits) {
    std::vector<Candidate> candidates;
    for (std::size_t i = 0; i < guesses.size(); ++i) {
        guesses[i].length = std::min(guesses[i].length, mostTokens_);
        double kept = 1;
        for (const double chance : chancesOf(guesses[i])) candidates.push_back({kept *= chance, i});
        guesses[i].length = 0;
    }
    std::ranges::stable_sort(candidates, std::greater{}, &Candidate::chance);
    candidates.resize(std::min(std::ssize(candidates), limits.draws - sequences));

    // Of the passes that take the likeliest candidates, the one with the most tokens for its time.
    auto tokens = static_cast<double>(sequences);
    double bestRate = leastGain * tokens / costs_.ofPass(limits.steps.holding(sequences).rows);
    std::int64_t best = 0;
    std::vector<int> lengths(guesses.size());
    int longest = 0;
    for (std::int64_t taken = 0; const Candidate& candidate : candidates) {
        tokens += candidate.chance;
        longest = std::max(longest, ++lengths[candidate.guess]);
        const double time = costs_.ofPass(limits.mixed.holding(sequences + ++taken).rows) + costs_.ofAnyGuess +
                            drafter_->costPerToken() * longest;
        if (tokens / time <= bestRate) continue;
        bestRate = tokens / time;
        best = taken;
    }
    for (const Candidate& candidate : std::span{candidates}.first(best)) ++guesses[candidate.guess].length;
    for (const Guess& guess : guesses) records_[guess.sequence].chances.resize(guess.length);
    return best > 0;
}

// A step of logistic regression for each token that was put to the test.
void Speculator::learn(SequenceId sequence, std::int64_t accepted) {
    Record& record = records_.at(sequence);
    for (std::int64_t i = 0; i < std::min(accepted + 1, std::ssize(record.chances)); ++i) {
        record.bias += learningRate * ((i < accepted ? 1 : 0) - record.chances[i]);
    }
}

void Speculator::forget(SequenceId sequence) {
    records_.erase(sequence);
    drafter_->forget(sequence);
}

const std::vector<double>& Speculator::chancesOf(const Guess& guess) {
    Record& record = records_[guess.sequence];
    const std::int64_t tokensSince = std::ssize(guess.text) - std::exchange(record.position, std::ssize(guess.text));
    if (record.bias < 0) record.bias *= std::pow(forgiveness, tokensSince);
    record.chances = drafter_->odds(guess);
    for (double& odds : record.chances) odds = 1 / (1 + std::exp(-record.bias) / odds);
    return record.chances;
}

}  // namespace keel
