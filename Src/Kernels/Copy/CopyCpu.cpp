#include <algorithm>
#include <cstdint>
#include <cstring>

#include "Compute/ThreadPool.h"
#include "Kernels/Copy/Copy.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Copy/CopyCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/PackedGemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

constexpr std::int64_t bytesWorthSharing = 64 << 10;
constexpr std::int64_t side = Transposition::side;

template <class Unit>
HWY_INLINE void copyRun(const Unit* from, std::int64_t fromStride, Unit* to, std::int64_t toStride,
                        std::int64_t count) {
    if (toStride == 1 && fromStride == 1) {
        std::memcpy(to, from, count * sizeof(Unit));
    } else if (toStride == 1 && fromStride == 0) {
        std::fill_n(to, count, *from);
    } else {
        for (std::int64_t i = 0; i < count; ++i) to[i * toStride] = from[i * fromStride];
    }
}

template <class Unit>
HWY_INLINE void transposeSquare(const Unit* from, std::int64_t fromStride, Unit* to, std::int64_t toStride) {
    const hn::Rebind<Unit, Floats> units;
    const hn::RebindToUnsigned<Floats> words;
    Vector square[lanes];
    HWY_UNROLL(16)
    for (int i = 0; i < lanes; ++i) {
        if constexpr (sizeof(Unit) == 4) {
            square[i] = hn::BitCast(floats, hn::LoadU(units, from + i * fromStride));
        } else {
            square[i] = hn::BitCast(floats, hn::PromoteTo(words, hn::LoadU(units, from + i * fromStride)));
        }
    }
    transpose(square);
    HWY_UNROLL(16)
    for (int i = 0; i < lanes; ++i) {
        if constexpr (sizeof(Unit) == 4) {
            hn::StoreU(hn::BitCast(words, square[i]), units, to + i * toStride);
        } else {
            hn::StoreU(hn::TruncateTo(units, hn::BitCast(words, square[i])), units, to + i * toStride);
        }
    }
}

template <class Unit>
void transposeTile(const Transposition& all, const Offsets<4>& at, const CopyProblem& problem) {
    const Unit* const from = static_cast<const Unit*>(problem.from) + at[0];
    Unit* const to = static_cast<Unit*>(problem.to) + at[1];
    const std::int64_t rows = std::min(side, all.rows - at[2]);
    const std::int64_t columns = std::min(side, all.columns - at[3]);
    const std::int64_t squareRows = rows / lanes * lanes;
    const std::int64_t squareColumns = columns / lanes * lanes;
    for (std::int64_t row = 0; row < squareRows; row += lanes) {
        for (std::int64_t column = 0; column < squareColumns; column += lanes) {
            transposeSquare(from + column * all.fromStride + row, all.fromStride, to + row * all.toStride + column,
                            all.toStride);
        }
    }
    for (std::int64_t row = squareRows; row < rows; ++row) {
        copyRun(from + row, all.fromStride, to + row * all.toStride, 1, columns);
    }
    for (std::int64_t column = squareColumns; column < columns; ++column) {
        copyRun(from + column * all.fromStride, 1, to + column, all.toStride, squareRows);
    }
}

void copy(ThreadPool& threads, const CopyProblem& problem) {
    if (problem.walk.steps() == 0) return;
    const CopyUnits units{problem};
    if (const auto all = Transposition::of(units)) {
        const std::int64_t tileBytes = std::min(side, all->rows) * std::min(side, all->columns) * units.bytes;
        const auto moveTile = units.bytes == 2 ? transposeTile<std::uint16_t> : transposeTile<std::uint32_t>;
        return threads.forRanges(all->tiles.steps(), bytesWorthSharing / tileBytes, [&](auto begin, auto end) {
            all->tiles.forEachRun(begin, end, [&](Offsets<4> at, std::int64_t count) {
                for (; count > 0; --count, at.advance(all->tiles.last().strides, 1)) moveTile(*all, at, problem);
            });
        });
    }
    const Offsets<2> strides = units.walk.last().strides;
    units.withType([&]<class Unit>() {
        threads.forRanges(units.walk.steps(), bytesWorthSharing / units.bytes, [&](auto begin, auto end) {
            units.walk.forEachRun(begin, end, [&](const Offsets<2>& at, std::int64_t count) {
                copyRun(static_cast<const Unit*>(problem.from) + at[0], strides[0],
                        static_cast<Unit*>(problem.to) + at[1], strides[1], count);
            });
        });
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const CopyProblem& problem) {
    KEEL_DISPATCH(copy)(threads, problem);
}
#endif
