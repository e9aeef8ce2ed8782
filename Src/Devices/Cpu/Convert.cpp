#include "Devices/Cpu/Convert.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Devices/Cpu/Convert.cpp"
#include "Devices/Cpu/Targets.h"
#include "Devices/Cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t tileSide = 64;

/// Passes a tile through the cache, so that a transpose both reads and writes whole lines.
void scatterTile(const Conversion& conversion, std::int64_t top, std::int64_t left) {
    const Source from = Source{conversion.from, conversion.fromType} + (top * conversion.columns + left);
    const Destination to = Destination{conversion.to, conversion.toType} +
                           (top * conversion.toRowStride + left * conversion.toColumnStride);
    const std::int64_t rows = std::min(tileSide, conversion.rows - top);
    const std::int64_t columns = std::min(tileSide, conversion.columns - left);

    HWY_ALIGN float tile[tileSide][tileSide];
    for (std::int64_t row = 0; row < rows; ++row) {
        copyElements(from + row * conversion.columns, {tile[row], DType::F32}, columns);
    }
    for (std::int64_t column = 0; column < columns; ++column) {
        HWY_ALIGN float line[tileSide];
        for (std::int64_t row = 0; row < rows; ++row) line[row] = tile[row][column];
        const Destination start = to + column * conversion.toColumnStride;
        if (conversion.toRowStride == 1) {
            copyElements({line, DType::F32}, start, rows);
            continue;
        }
        for (std::int64_t row = 0; row < rows; ++row) start.store(splat(line[row]), row * conversion.toRowStride, 1);
    }
}

void convert(ThreadPool& threads, const Conversion& conversion) {
    if (conversion.toColumnStride == 1) {
        return threads.forRows(conversion.rows, conversion.columns, [&](std::int64_t row) {
            copyElements(Source{conversion.from, conversion.fromType} + row * conversion.columns,
                         Destination{conversion.to, conversion.toType} + row * conversion.toRowStride,
                         conversion.columns);
        });
    }
    const std::int64_t tilesDown = ceilDiv(conversion.rows, tileSide);
    threads.forRows(tilesDown * ceilDiv(conversion.columns, tileSide), tileSide * tileSide, [&](std::int64_t tile) {
        scatterTile(conversion, tile % tilesDown * tileSide, tile / tilesDown * tileSide);
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::cpu::convert(ThreadPool& threads, const Conversion& conversion) {
    KEEL_DISPATCH(convert)(threads, conversion);
}
#endif
