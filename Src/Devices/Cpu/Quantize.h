#pragma once

#include "Compute/QuantizedMatrix.h"
#include "Compute/ThreadPool.h"

namespace keel::cpu {

void quantize(ThreadPool& threads, const RowsToQuantize& task);

}  // namespace keel::cpu
