#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "Compute/ThreadPool.h"
#include "Kernels/Steering/Steering.h"

namespace keel::kernels {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

/// An insertion sort, since nearly every token fails its first comparison.
void findLikeliest(std::span<const float> logits, std::span<TokenLogProb> best) {
    std::ranges::fill(best, TokenLogProb{-1, -infinity});
    for (std::int32_t id = 0; !best.empty() && id < std::ssize(logits); ++id) {
        if (!(logits[id] > best.back().logProb)) continue;
        auto place = best.end() - 1;
        for (; place != best.begin() && logits[id] > place[-1].logProb; --place) *place = place[-1];
        *place = {id, logits[id]};
    }
}

}  // namespace

void launch(ThreadPool& threads, const SteerProblem& problem) {
    threads.forRows(problem.rows, problem.width, [&](std::int64_t row) {
        for (std::int32_t token = 0; token < problem.width; ++token) problem.apply(row, {token});
        const RowSteering& steering = problem.steering[row];
        for (std::int64_t i = 0; i < steering.edits; ++i) problem.apply(row, problem.edits[steering.firstEdit + i]);
    });
}

void launch(ThreadPool& threads, const LikeliestProblem& problem) {
    threads.forRows(problem.rows, problem.width, [&](std::int64_t row) {
        const std::span wanted(problem.y + row * problem.places, problem.steering[row].logProbs);
        if (wanted.empty()) return;
        const std::span logits(problem.logits + row * problem.width, problem.width);
        const std::int32_t drawn = problem.drawn[row];
        wanted.front() = {drawn, drawn >= 0 ? logits[drawn] : -infinity};
        findLikeliest(logits, wanted.subspan(1));

        const float largest = std::ranges::max(logits);
        double total = 0;
        for (const float logit : logits) total += std::exp(logit - largest);
        for (TokenLogProb& token : wanted)
            token.logProb = token.logProb - largest - static_cast<float>(std::log(total));
    });
}

}  // namespace keel::kernels
