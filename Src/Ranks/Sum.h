#pragma once

#include <cstdint>
#include <span>

#include "Compute/Tensor.h"
#include "Compute/ThreadPool.h"

namespace keel::cpu {

/// The elementwise sum of a stretch of several arrays, written to one or more. A result may be one of the terms.
struct RankSum {
    DType type = DType::F32;
    std::int64_t elements = 0;
    std::span<const void* const> terms;
    std::int64_t firstOfTerms = 0;
    std::span<void* const> results;
    std::int64_t firstOfResults = 0;
};

/// Adds in fp32, in the order of the terms, and rounds once. So the bits do not depend on who adds which stretch.
void sumRanks(ThreadPool& threads, const RankSum& sum);

}  // namespace keel::cpu
