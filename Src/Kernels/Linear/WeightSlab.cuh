#pragma once

#include "Kernels/Cuda/Fetch.cuh"
#include "Kernels/Linear/WeightFormats.cuh"

// A warp works through a weight matrix in slabs: one cache line from each of 16 rows. It copies slabs to shared
// memory well ahead, and multiplies each by up to eight rows of x at a time. A dot product does not mind the order of
// its terms, so a lane uses the 16 bytes that it reads as they are, and reads x to match.
namespace keel::kernels {

inline constexpr int slabRows = 16;
inline constexpr int slabPacks = cacheLineBytes / 16;

template <class Format>
inline constexpr int slabColumns = slabPacks * Format::runs * Format::runElements;

/// The groups of one block of a row.
template <class Format>
struct BlockGroups {
    static constexpr int bytes = Format::groupsPerPack * sizeof(typename Format::Group);
    static constexpr int words = bytes / 4;

    alignas(4) typename Format::Group at[Format::groupsPerPack > 0 ? Format::groupsPerPack : 1];
};

/// The sizes of a weight matrix in any format.
struct WeightRows {
    const char* codes;
    const std::uint32_t* groupWords;
    int rowBytes;
    int slabs;  ///< Along a row.

    explicit WeightRows(const LinearProblem& p)
        : codes(static_cast<const char*>(p.weight)),
          groupWords(p.quantized().hasGroups() ? p.quantized().scales<std::uint32_t>(p.weight) : nullptr),
          rowBytes(static_cast<int>(p.quantization == Quantization::None ? p.inputs * sizeOf(p.type)
                                                                         : p.quantized().rowBytes())),
          slabs(ceilDiv(rowBytes, cacheLineBytes)) {}

    /// Whether every row's groups are aligned to 16 bytes, as TMA needs, and leave none of a slab's stale.
    template <class Format>
    bool allowsBulkCopies() const {
        return slabs * cacheLineBytes / Format::blockBytes * BlockGroups<Format>::bytes % 16 == 0 &&
               (Format::groupsPerPack == 0 || rowBytes % cacheLineBytes == 0);
    }
    __device__ const char* codesOf(int row) const { return codes + std::int64_t{row} * rowBytes; }
};

/// A slab as a lane holds it: [half of the line][its row in the upper or lower eight].
template <class Format>
struct HeldSlab {
    using T = typename Format::Element;

    /// Runs that share a scale, or all those of a pack.
    static constexpr int spans = Format::groupsPerPack > 0 ? Format::groupsPerPack : 1;

    uint4 packs[2][2];
    BlockGroups<Format> groups[2][2];

    /// sums[n] += slab * x[8n .. 8n + 8]^T. `inputOf(n)` is the lane's place among those, at the format's inputRow and
    /// inputColumn.
    template <int Tiles, class InputOf>
    __device__ void multiply(float (&sums)[Tiles][4], int rows, InputOf inputOf) const {
#pragma unroll
        for (int part = 0; part < 2 * spans; ++part) {
            const int half = part / spans;
            const int span = part % spans;
            float ofGroup[Tiles][4]{};
#pragma unroll
            for (int run = span * Format::runs / spans; run < (span + 1) * Format::runs / spans; ++run) {
                const uint4 upper = Format::unpackRun(packs[half][0], run, groups[half][0].at[span]);
                const uint4 lower = Format::unpackRun(packs[half][1], run, groups[half][1].at[span]);
#pragma unroll
                for (int n = 0; n < Tiles; ++n) {
                    multiplyRun(Format::scalesSums ? ofGroup[n] : sums[n], upper, lower,
                                Format::loadInput(inputOf(n) + half * slabColumns<Format> / 2, run), rows);
                }
            }
            if constexpr (Format::scalesSums) {
#pragma unroll
                for (int i = 0; i < 4 * Tiles; ++i) {
                    sums[i / 4][i % 4] += Format::scaleOf(groups[half][i / 2 % 2].at[span]) * ofGroup[i / 4][i % 4];
                }
            }
        }
    }

private:
    __device__ static void multiplyRun(float (&sums)[4], const uint4& upper, const uint4& lower, const uint4& x,
                                       int rows) {
        if constexpr (std::is_same_v<T, float>) {
            // Tensor cores would round fp32, so each row of x in turn is passed round the warp.
            for (int row = 0; row < rows; ++row) {
                float products[2]{};
#pragma unroll
                for (int e = 0; e < 4; ++e) {
                    const float input = __uint_as_float(__shfl_sync(wholeWarp, wordOf(x, e), row * 4 + fragmentPair()));
                    products[0] += __uint_as_float(wordOf(upper, e)) * input;
                    products[1] += __uint_as_float(wordOf(lower, e)) * input;
                }
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const float sum = reduceLanes<1, 4>(products[i / 2], Sum{});
                    if (row == 2 * fragmentPair() + i % 2) sums[i] += sum;
                }
            }
        } else {
            multiplyAdd<T>(sums, {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
            multiplyAdd<T>(sums, {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
        }
    }
};

/// Slabs side by side in shared memory. A warp fills and reads the one at its own `place`.
template <class Format, int Count>
struct alignas(16) Slabs {
    static constexpr int slabBlocks = cacheLineBytes / Format::blockBytes;
    static constexpr int blockWords = BlockGroups<Format>::words;
    static constexpr int slabWords = slabBlocks * blockWords;

    // Rows are padded, so that a warp's reads have no bank conflicts.
    uint4 packs[slabRows][Count * slabPacks + 4];
    std::uint32_t groupWords[slabWords > 0 ? slabRows : 1][slabWords > 0 ? (slabWords* Count) + 4 : 1];

    /// These start the copy of slab `index` of the rows that `rowOf(0 .. 15)` names.
    template <class RowOf>
    __device__ void fetchCodes(int place, const WeightRows& weight, int index, RowOf rowOf) {
        const int pack = laneIndex() % slabPacks;
        const int offset = index * cacheLineBytes + pack * 16;
#pragma unroll
        for (int row = laneIndex() / slabPacks, i = 0; i < 4; row += 4, ++i) {
            copyToShared(&packs[row][place * slabPacks + pack], weight.codesOf(rowOf(row)) + offset,
                         offset < weight.rowBytes);
        }
    }

    template <class RowOf>
    __device__ void fetchGroups(int place, const WeightRows& weight, int index, RowOf rowOf) {
        const int rowWords = static_cast<unsigned>(weight.rowBytes) / Format::blockBytes * blockWords;
#pragma unroll
        for (int first = 0; first < slabWords; first += 2) {
            const int inSlab = first + laneIndex() % 2;
            const int word = slabWords * index + inSlab;
            if (slabWords % 2 != 0 && inSlab == slabWords) continue;
            copyWordToShared(&groupWords[laneIndex() / 2][slabWords * place + inSlab],
                             weight.groupWords + std::int64_t{rowOf(laneIndex() / 2)} * rowWords + word,
                             word < rowWords);
        }
    }

    /// What lies past the end of the rows, `bytesLeft` on, meets zeros in x. Stale codes are harmless there, but a
    /// stale dense weight could be NaN, so it reads as zero.
    __device__ HeldSlab<Format> hold(int place, int bytesLeft) const {
        HeldSlab<Format> held{};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int row = fragmentRow() + i % 2 * 8;
            const int pack = i / 2 * 4 + fragmentPair();
            held.packs[i / 2][i % 2] =
                Format::runs > 1 || pack * 16 < bytesLeft ? packs[row][place * slabPacks + pack] : uint4{};
            if constexpr (blockWords > 0) {
                const int block = slabBlocks * place + i / 2 % slabBlocks;
                std::uint32_t words[blockWords];
#pragma unroll
                for (int word = 0; word < blockWords; ++word) words[word] = groupWords[row][block * blockWords + word];
                memcpy(&held.groups[i / 2][i % 2], words, sizeof words);
            }
        }
        return held;
    }
};

}  // namespace keel::kernels
