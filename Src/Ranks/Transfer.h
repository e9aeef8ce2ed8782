#pragma once

#include <cstddef>
#include <cstdint>

#include "Compute/Tensor.h"

namespace keel {

enum class Collective : std::uint8_t { AllReduce, AllGather, ReduceScatter, Broadcast };

/// One rank's side of a collective. `from` may be this rank's part of `to`. Only a broadcast's root reads it.
struct Transfer {
    Collective collective = Collective::AllReduce;
    DType type = DType::U8;
    std::int64_t elements = 0;  ///< Of one rank's part, if it gathers or scatters.
    const void* from = nullptr;
    void* to = nullptr;
    int root = 0;  ///< Of a broadcast.

    std::size_t bytes() const noexcept { return static_cast<std::size_t>(elements) * sizeOf(type); }
};

}  // namespace keel
