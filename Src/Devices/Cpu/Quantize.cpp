#include "Devices/Cpu/Quantize.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "Devices/QuantizeBlock.h"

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

float largestOf(const RowsToQuantize& task, std::int64_t row) {
    float largest = 0;
    for (std::int64_t column = -task.columnsBefore; column < task.layout.columns + task.columnsAfter; ++column) {
        largest = std::max(largest, std::abs(loadChecked(task, row, column)));
    }
    return largest;
}

/// For the formats with a byte for each weight and a scale for each row.
template <class Encode>
void quantizeBytes(const RowsToQuantize& task, std::int64_t row, float scale, const Encode& encode) {
    *scalesOf<float>(task, row) = scale;
    auto* const codes = codesOf<decltype(encode(0))>(task, row);
    for (std::int64_t column = 0; column < task.layout.rowBytes(); ++column) {
        codes[column] = column < task.layout.columns ? encode(loadChecked(task, row, column) / scale) : 0;
    }
}

float int8ScaleFor(float largestMagnitude) {
    return std::max(largestMagnitude / 127, FLT_MIN);
}

HWY_FLATTEN void quantizeRow(const RowsToQuantize& task, std::int64_t row) {
    if (task.layout.format == Quantization::Fp8) {
        return quantizeBytes(task, row, fp8RowScale(largestOf(task, row), task.fromType), encodeFp8);
    }
    if (task.layout.format == Quantization::Int8) {
        return quantizeBytes(task, row, int8ScaleFor(largestOf(task, row)),
                             [](float steps) { return static_cast<std::int8_t>(std::rint(steps)); });
    }
    if (task.layout.format == Quantization::Nvfp4) setRowFactor(task, row, largestOf(task, row));
    for (std::int64_t first = 0; first < task.layout.columns; first += Int4Group::size) {
        const auto count = static_cast<int>(std::min<std::int64_t>(Int4Group::size, task.layout.columns - first));
        std::array<float, Int4Group::size> values{};
        for (int i = 0; i < count; ++i) values[i] = loadChecked(task, row, first + i);
        BlockQuantizer{task, row, first / Int4Group::size, [&](int i) { return values[i]; }}.run();
    }
}

void quantizeRows(ThreadPool& threads, const RowsToQuantize& task) {
    threads.forRows(task.rows, task.layout.columns, [&](std::int64_t row) { quantizeRow(task, row); });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::cpu::quantize(ThreadPool& threads, const RowsToQuantize& task) {
    KEEL_DISPATCH(quantizeRows)(threads, task);
}
#endif
