#pragma once

#include "Pipeline/Kernels/Jpeg/Jpeg.h"

// Reading a JPEG's codes. A window is the next 32 bits, with the first at its top.
namespace keel::kernels {

/// A code with the value that follows it. It is all zero if there is no such code.
struct Step {
    static constexpr int endsBlock = jpegBlockSamples;

    __device__ static Step of(int codeBits, int valueBits, int coefficients) {
        return {static_cast<std::uint32_t>(coefficients << 9 | valueBits << 5 | (codeBits + valueBits))};
    }

    __device__ int bits() const { return packed & 31; }
    __device__ int valueBits() const { return packed >> 5 & 15; }
    /// Its own and the zeros before it, or endsBlock.
    __device__ int coefficients() const { return packed >> 9; }

    /// Those that start with a zero bit are negative.
    __device__ int valueIn(std::uint32_t window) const {
        const int all = (1 << valueBits()) - 1;
        const int value = window >> (32 - bits()) & all;
        return 2 * value > all ? value : value - all;
    }

    std::uint32_t packed = 0;
};

__device__ inline Step searchFor(const JpegTables& tables, int table, std::uint32_t window, int longest) {
    const HuffmanCode& code = tables.codes[table];
    const std::uint32_t top = window >> 16;
    int below = 0;
    for (const std::uint32_t end : code.ends) below += top >= end;
    if (below >= longest) return {};
    const int length = below + 1;
    const std::uint32_t rank = (top - (below == 0 ? 0 : code.ends[below - 1])) >> (HuffmanCode::longest - length);
    const int symbol = code.symbols[code.shorter[below] + rank];
    const int zeros = symbol >> 4;
    const int valueBits = symbol & 15;
    if (table < JpegTables::firstAc) return Step::of(length, valueBits, 1);
    if (symbol == 0) return Step::of(length, 0, Step::endsBlock);
    const bool isDefined = valueBits == 0 ? zeros == 15 : valueBits <= 10;
    return isDefined ? Step::of(length, valueBits, zeros + 1) : Step{};
}

// HuffmanSteps goes by the first 10 bits. But long codes nearly all start with six ones, and after those it goes by
// all 16. So a warp seldom waits for a search.
inline constexpr int shortCodeBits = 10;
inline constexpr int shortEntries = 0xfc00 >> (16 - shortCodeBits);
inline constexpr int longEntryOffset = 0xfc00 - shortEntries;

__device__ inline Step stepOfEntry(const JpegTables& tables, int table, int entry) {
    return entry < shortEntries ? searchFor(tables, table, std::uint32_t(entry) << (32 - shortCodeBits), shortCodeBits)
                                : searchFor(tables, table, std::uint32_t(entry + longEntryOffset) << 16, 16);
}

__device__ inline Step stepAt(const HuffmanSteps& steps, const JpegTables& tables, int table, std::uint32_t window) {
    const int top = window >> 16;
    const Step step{steps.at[max(top >> (16 - shortCodeBits), top - longEntryOffset)]};
    return step.packed != 0 ? step : searchFor(tables, table, window, HuffmanCode::longest);
}

/// Keeps a word ahead, so that no code waits for memory.
class BitReader {
public:
    __device__ BitReader(const std::uint8_t* codes, std::uint32_t bit)
        : words_(reinterpret_cast<const std::uint32_t*>(codes)),
          bit_(bit),
          high_(swapped(fetch(0))),
          low_(swapped(fetch(1))),
          ahead_(fetch(2)) {}

    __device__ std::uint32_t bit() const { return bit_; }
    __device__ std::uint32_t window() const { return __funnelshift_l(low_, high_, bit_); }

    /// Fewer than 32.
    __device__ void skip(int bits) {
        const std::uint32_t before = bit_;
        bit_ += bits;
        if (((before ^ bit_) & 32) == 0) return;
        high_ = low_;
        low_ = swapped(ahead_);
        ahead_ = fetch(2);
    }

private:
    __device__ static std::uint32_t swapped(std::uint32_t word) { return __byte_perm(word, 0, 0x0123); }
    __device__ std::uint32_t fetch(int word) const { return __ldg(words_ + bit_ / 32 + word); }

    const std::uint32_t* words_;
    std::uint32_t bit_;
    std::uint32_t high_;
    std::uint32_t low_;
    std::uint32_t ahead_;
};

}  // namespace keel::kernels
