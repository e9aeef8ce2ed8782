#include "Devices/Cpu/Quantize.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "Compute/Quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Devices/Cpu/Quantize.cpp"
#include "Devices/Cpu/Targets.h"
#include "Devices/Cpu/Vectors-inl.h"

// The arithmetic is scalar, but on the newer targets its rounding and its fused products are instructions, not calls.
HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

float loadChecked(const RowsToQuantize& task, std::int64_t row, std::int64_t column) {
    const std::int64_t index = row * task.rowStride + column * task.columnStride;
    const float value = task.fromType == DType::F32 ? static_cast<const float*>(task.from)[index]
                        : task.fromType == DType::BF16
                            ? hwy::F32FromBF16(static_cast<const hwy::bfloat16_t*>(task.from)[index])
                            : hwy::F32FromF16(static_cast<const hwy::float16_t*>(task.from)[index]);
    if (std::isfinite(value)) return value;
    std::atomic_ref{* task.failure} = task.failureTag;
    return 0;
}

HWY_FLATTEN void quantizeFp8Row(const RowsToQuantize& task, std::int64_t row) {
    float largest = 0;
    for (std::int64_t column = 0; column < task.layout.columns; ++column) {
        largest = std::max(largest, std::abs(loadChecked(task, row, column)));
    }
    const float scale = *scalesOf<float>(task, row) = fp8ScaleFor(largest);
    auto* const codes = codesOf<std::uint8_t>(task, row);
    for (std::int64_t column = 0; column < task.layout.rowBytes(); ++column) {
        codes[column] = column < task.layout.columns ? encodeFp8(loadChecked(task, row, column) / scale) : 0;
    }
}

HWY_FLATTEN void quantizeInt4Row(const RowsToQuantize& task, std::int64_t row) {
    for (std::int64_t group = 0; group < task.layout.scalesPerRow(); ++group) {
        const std::int64_t first = group * Int4Group::size;
        const auto count = static_cast<int>(std::min<std::int64_t>(Int4Group::size, task.layout.columns - first));
        std::array<float, Int4Group::size> values{};
        for (int i = 0; i < count; ++i) values[i] = loadChecked(task, row, first + i);
        scalesOf<Int4Group>(task, row)[group] = quantizeGroup(
            [&](int i) { return values[i]; }, count, codesOf<std::uint32_t>(task, row) + group * Int4Group::words);
    }
}

void quantizeRows(ThreadPool& threads, const RowsToQuantize& task) {
    threads.forRows(task.rows, task.layout.columns, [&](std::int64_t row) {
        task.layout.format == Quantization::Fp8 ? quantizeFp8Row(task, row) : quantizeInt4Row(task, row);
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::cpu::quantize(ThreadPool& threads, const RowsToQuantize& task) {
    KEEL_DISPATCH(quantizeRows)(threads, task);
}
#endif
