#pragma once

#include <cstdint>
#include <string_view>

#include "Compute/SplitMix.h"

namespace keel::tuning {

/// Tells whether a resumed run has the same inputs. It is stored, so unlike std::hash it must never change.
struct Fingerprint {
    void add(std::string_view bytes) {
        for (const char byte : bytes) value = splitMix(value, static_cast<unsigned char>(byte));
        value = mixBits(value + bytes.size());
    }

    std::uint64_t value = 0;
};

}  // namespace keel::tuning
