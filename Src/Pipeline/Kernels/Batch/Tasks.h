#pragma once

#include <cstdint>

#include "Compute/Arithmetic.h"

namespace keel::kernels {

/// A ragged batch whose work is cut into tasks, which are numbered through all of its samples. A Sample holds the
/// number of its `firstTask`.
template <class Sample>
struct TaskOwners {
    const Sample* samples = nullptr;
    int count = 0;

    KEEL_HOST_DEVICE const Sample& of(std::int64_t task) const {
        const Sample* first = samples;
        for (int rest = count; rest > 1; rest -= rest / 2) {
            if (first[rest / 2].firstTask <= task) first += rest / 2;
        }
        return *first;
    }
};

}  // namespace keel::kernels
