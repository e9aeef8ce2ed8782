#include "Formats/Quantized/Nibbles.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "Compute/QuantizedMatrix.h"

// The loops have fixed lengths and work on whole words, so that a compiler makes vectors of them on any machine.
namespace keel::formats {
namespace {

constexpr std::int64_t blockBytes = Int4Group::size / 2;
/// The outputs whose AWQ codes fill a cache line.
constexpr std::int64_t bandRows = 128;

template <std::size_t Count>
using Words = std::array<std::uint32_t, Count>;

/// Exchanges the bits of `high` that the mask picks with those of `low` that lie `shift` above them.
template <std::size_t Count>
void exchange(Words<Count>& low, Words<Count>& high, int shift, std::uint32_t mask) {
    for (std::size_t i = 0; i < Count; ++i) {
        const std::uint32_t difference = (low[i] >> shift ^ high[i]) & mask;
        high[i] ^= difference;
        low[i] ^= difference << shift;
    }
}

/// The same within a word.
constexpr std::uint32_t exchanged(std::uint32_t word, int shift, std::uint32_t mask) {
    const std::uint32_t difference = (word >> shift ^ word) & mask;
    return word ^ difference ^ difference << shift;
}

/// For each place i, byte b of words[w][i] trades places with byte w of words[b][i].
template <std::size_t Count>
void transposeBytes(Words<Count>& first, Words<Count>& second, Words<Count>& third, Words<Count>& fourth) {
    exchange(first, third, 16, 0x0000ffff);
    exchange(second, fourth, 16, 0x0000ffff);
    exchange(first, second, 8, 0x00ff00ff);
    exchange(third, fourth, 8, 0x00ff00ff);
}

/// For each row of a band, the word that holds these eight inputs.
void readAwqWords(const TransposedCodes& from, std::int64_t word, std::int64_t top, Words<bandRows>& to) {
    std::array<Words<bandRows / 8>, 8> inputs{};
    const std::int64_t bytes = std::min(bandRows, from.outputs - top) / 2;
    for (std::int64_t i = 0; i < std::min<std::int64_t>(8, from.inputs - word * 8); ++i) {
        const std::byte* const line = from.words + ((word * 8 + i) * from.outputs + top) / 2;
        bytes == bandRows / 2 ? std::memcpy(&inputs[i], line, bandRows / 2) : std::memcpy(&inputs[i], line, bytes);
    }
    transposeBytes(inputs[0], inputs[2], inputs[4], inputs[6]);
    transposeBytes(inputs[1], inputs[3], inputs[5], inputs[7]);
    for (int i = 0; i < 8; i += 2) exchange(inputs[i], inputs[i + 1], 4, 0x0f0f0f0f);
    for (std::int64_t eight = 0; eight < bandRows / 8; ++eight) {
        for (int row = 0; row < 8; ++row) to[eight * 8 + row] = inputs[awqPlaceOf(row)][eight];
    }
}

void readGptqWords(const TransposedCodes& from, std::int64_t word, std::int64_t top, Words<bandRows>& to) {
    std::memcpy(&to, from.words + (word * from.outputs + top) * 4, std::min(bandRows, from.outputs - top) * 4);
}

}  // namespace

void transposeCodes(const TransposedCodes& from, std::int64_t first, std::span<std::byte> rows, std::int64_t rowBytes) {
    const std::int64_t end = first + std::ssize(rows) / rowBytes;
    std::array<Words<bandRows>, Int4Group::words> tile{};
    for (std::int64_t top = first / 8 * 8; top < end; top += bandRows) {
        for (std::int64_t block = 0; block < rowBytes / blockBytes; ++block) {
            for (int i = 0; i < Int4Group::words; ++i) {
                const std::int64_t word = block * Int4Group::words + i;
                if (word * 8 >= from.inputs) {
                    tile[i] = {};
                } else {
                    from.isAwq ? readAwqWords(from, word, top, tile[i]) : readGptqWords(from, word, top, tile[i]);
                }
            }
            for (std::int64_t row = std::max(top, first); row < std::min(end, top + bandRows); ++row) {
                std::byte* const to = &rows[(row - first) * rowBytes + block * blockBytes];
                for (std::int64_t i = 0; i < Int4Group::words; ++i) std::memcpy(to + 4 * i, &tile[i][row - top], 4);
            }
        }
    }
}

void reorderCodes(std::span<std::byte> rows, std::int64_t rowBytes, std::span<const std::int32_t> order) {
    // A word holds a column's codes for eight rows, which then move together.
    const auto words = static_cast<std::size_t>(rowBytes / 4);
    std::vector<std::uint32_t> before(8 * words);
    std::vector<std::uint32_t> after(8 * words);
    const auto transpose = [words](std::vector<std::uint32_t>& lines) {
        for (std::size_t first = 0; first < words; first += Int4Group::words) {
            std::array<Words<Int4Group::words>, 8> tile;
            for (std::size_t i = 0; i < 8; ++i) std::memcpy(&tile[i], &lines[i * words + first], blockBytes);
            transposeBytes(tile[0], tile[2], tile[4], tile[6]);
            transposeBytes(tile[1], tile[3], tile[5], tile[7]);
            for (int i = 0; i < 8; i += 2) exchange(tile[i], tile[i + 1], 4, 0x0f0f0f0f);
            for (std::size_t i = 0; i < 8; ++i) std::memcpy(&lines[i * words + first], &tile[i], blockBytes);
        }
    };
    const auto placeOf = [words](std::size_t column) { return column % 8 * words + column / 8; };
    for (std::size_t start = 0; start < rows.size(); start += 8 * rowBytes) {
        const std::size_t bytes = std::min<std::size_t>(8 * rowBytes, rows.size() - start);
        std::memcpy(before.data(), &rows[start], bytes);
        transpose(before);
        after = before;
        for (std::size_t column = 0; column < order.size(); ++column)
            after[placeOf(column)] = before[placeOf(order[column])];
        transpose(after);
        std::memcpy(&rows[start], after.data(), bytes);
    }
}

// Word 4 * p + r of a block has byte p of the four plain words of run r, with their low halves first.

void toKernelOrder(std::span<std::byte> blocks) {
    for (std::size_t start = 0; start < blocks.size(); start += blockBytes) {
        Words<Int4Group::words> words;
        std::memcpy(&words, &blocks[start], blockBytes);
        std::array<Words<4>, 4> pairs;
        for (int i = 0; i < Int4Group::words; ++i) pairs[i % 4][i / 4] = words[i];
        transposeBytes(pairs[0], pairs[1], pairs[2], pairs[3]);
        std::memcpy(&words, &pairs, blockBytes);
        for (std::uint32_t& word : words) word = exchanged(exchanged(word, 4, 0x00f000f0), 8, 0x0000ff00);
        std::memcpy(&blocks[start], &words, blockBytes);
    }
}

void toPlainOrder(std::span<std::byte> blocks) {
    for (std::size_t start = 0; start < blocks.size(); start += blockBytes) {
        Words<Int4Group::words> words;
        std::memcpy(&words, &blocks[start], blockBytes);
        for (std::uint32_t& word : words) word = exchanged(exchanged(word, 8, 0x0000ff00), 4, 0x00f000f0);
        std::array<Words<4>, 4> pairs;
        std::memcpy(&pairs, &words, blockBytes);
        transposeBytes(pairs[0], pairs[1], pairs[2], pairs[3]);
        for (int i = 0; i < Int4Group::words; ++i) words[i] = pairs[i % 4][i / 4];
        std::memcpy(&blocks[start], &words, blockBytes);
    }
}

}  // namespace keel::formats
