// The sequential part of the chunked form.
#include "Kernels/DeltaNet/Scan.cuh"

namespace keel::kernels {
namespace {

constexpr int history = maxDeltaTaps - 1;
/// The blocks of a head share out the channels of its history.
constexpr int historyPacks = 3 * chunkedHeadSize / packElements / scanBlocksPerHead;

struct Shared {
    ScanStage stages[2];
    uint4 loadedHistory[history][historyPacks];
};

template <class F>
class HeadScan {
public:
    __device__ HeadScan(const DeltaNetProblem& p, const ChunkRecords& records, const ScanPlace& place, Shared& shared)
        : p_(p), records_(records), place_(place), shared_(shared), values_(place.valuesIn(p, p.y)) {}

    __device__ void run(int sequence) {
        const ChunkScratch scratch{p_};
        const int first = p_.offsetOf(sequence);
        const int end = p_.offsetOf(sequence + 1);
        const auto endAt = [&](int row) { return row < end ? scratch.chunkEnds[row] : row; };
        // Offsets that are out of order could mark the rows for another sequence.
        const auto chunkFrom = [&](int row, int marked) {
            return Chunk{row, min(max(marked, row + 1), min(end, row / tileRows * tileRows + tileRows))};
        };
        WarpValues::Fetched fetched;
        const auto fetch = [&](const Chunk& chunk, int turn) {
            shared_.stages[turn].fetch(p_, scratch, chunk, place_.head, place_.keyHead);
            values_.fetch(chunk, fetched);
        };

        Chunk chunk = chunkFrom(first, endAt(first));
        int nextEnd = endAt(chunk.end);
        fetch(chunk, 0);
        if constexpr (!leavesRecords<F>) load(p_.loadOf(sequence));
        for (int turn = 0; chunk.first < end; turn ^= 1) {
            const Chunk next = chunkFrom(chunk.end, nextEnd);
            uint4 given[tileBlocks];
            WarpValues::arrange(fetched, given);
            awaitSharedCopies();
            nextEnd = endAt(next.end);
            const std::int32_t slot = scratch.stores[chunk.end - 1];
            if (next.first < end) fetch(next, turn ^ 1);
            if (leavesRecords<F> && chunk.has(0)) {
                state_.record<F>(place_.recordOf(p_, records_.tiles, chunk).stateBefore, place_.valueBlock());
            }
            step(chunk, shared_.stages[turn], given);
            if (!leavesRecords<F> && slot >= 0) store(slot, first, chunk.end);
            chunk = next;
        }
    }

private:
    __device__ void step(const Chunk& chunk, const ScanStage& stage, const uint4 (&given)[tileBlocks]) {
        const TileFactors& factors = stage.factors;
        BlockSums recalled[tileBlocks] = {};
        BlockSums read[tileBlocks] = {};
#pragma unroll
        for (int depth = 0; depth < headBlocks; ++depth) {
            const uint4 state = rounded<F>(state_.blocks[depth]);
#pragma unroll
            for (int block = 0; block < tileBlocks; ++block) {
                recalled[block].add<F>(state, loadSecond(stage.keys, block, depth));
                read[block].add<F>(state, loadSecond(stage.queries, block, depth));
            }
        }
        state_.scale(factors.sinceStart[(chunk.end - 1) % tileRows]);

        uint4 errors[tileBlocks];
        uint4 changes[tileBlocks];
#pragma unroll
        for (int block = 0; block < tileBlocks; ++block) {
            const Floats<8> values = unpack<F>(given[block]);
            const BlockSums sinceStart = acrossBlock(factors.sinceStart, block);
            const BlockSums untilEnd = acrossBlock(factors.untilEnd, block);
            errors[block] =
                chunk.masked<F>(block, [&](int i) { return values[i] - sinceStart[i] * recalled[block][i]; });
            BlockSums change{};
#pragma unroll
            for (int earlier = 0; earlier <= block; ++earlier) {
                change.add<F>(errors[earlier], blockIn(factors.solve, block, earlier));
            }
            changes[block] = chunk.masked<F>(block, [&](int i) { return change[i]; });
            state_.add<F>(chunk.masked<F>(block, [&](int i) { return change[i] * untilEnd[i]; }), stage.keys, block);

#pragma unroll
            for (int i = 0; i < 8; ++i) read[block][i] *= sinceStart[i];
#pragma unroll
            for (int earlier = 0; earlier <= block; ++earlier) {
                read[block].add<F>(changes[earlier], blockIn(factors.scores, block, earlier));
            }
        }
#pragma unroll
        for (int block = 0; block < tileBlocks; ++block) {
            values_.write(chunk, block, rounded<F>(read[block]));
            if constexpr (leavesRecords<F>) place_.valuesIn(p_, records_.changes).write(chunk, block, changes[block]);
        }
    }

    /// Calls body(two sums, where a slot has them).
    template <class Body>
    __device__ void forState(std::int32_t slot, const Body& body) {
        float* const own = p_.stateOf(slot, place_.head) + place_.valueBlock() * blockSide * chunkedHeadSize;
#pragma unroll
        for (int block = 0; block < headBlocks; ++block) {
#pragma unroll
            for (int i = 0; i < 8; i += 2) {
                const int value = WarpValues::valueOfRow(BlockSums::rowOf(i));
                float* const pair = own + value * chunkedHeadSize + block * blockSide + BlockSums::columnOf(i);
                body(state_.blocks[block][i], state_.blocks[block][i + 1], reinterpret_cast<float2*>(pair));
            }
        }
    }

    __device__ static int ownTap() { return static_cast<int>(threadIdx.x / historyPacks); }
    __device__ static int ownPack() { return static_cast<int>(threadIdx.x % historyPacks); }
    __device__ int ownChannel() const { return (place_.part * historyPacks + ownPack()) * packElements; }
    __device__ uint4& historyIn(std::int32_t slot) const {
        const std::int64_t index = p_.historyIndex(slot, place_.head) + ownTap() * p_.channels() + ownChannel();
        return static_cast<uint4*>(p_.histories)[index / packElements];
    }

    __device__ void load(std::int32_t slot) {
        if (slot >= 0) {
            forState(slot, [](float& first, float& second, const float2* stored) {
                const float2 pair = __ldcs(stored);
                first = pair.x;
                second = pair.y;
            });
        }
        if (ownTap() < history) shared_.loadedHistory[ownTap()][ownPack()] = slot >= 0 ? historyIn(slot) : uint4{};
    }

    /// Stores what follows from the sequence's rows from `first` to `end`.
    __device__ void store(std::int32_t slot, int first, int end) {
        forState(slot, [](float first, float second, float2* stored) { __stcs(stored, float2{first, second}); });
        if (ownTap() >= history) return;
        const int row = end - history + ownTap();
        uint4 inputs{};
        if (row < first) {
            inputs = shared_.loadedHistory[row - first + history][ownPack()];
        } else if (p_.isLive(row)) {
            const std::int64_t index = p_.inputIndex(row, p_.columnOf(place_.head, ownChannel()));
            inputs = static_cast<const uint4*>(p_.qkvz)[index / packElements];
        }
        historyIn(slot) = inputs;
    }

    const DeltaNetProblem& p_;
    const ChunkRecords records_;
    const ScanPlace place_;
    Shared& shared_;
    const WarpValues values_;
    WarpState state_;
};

template <class F>
__global__ __launch_bounds__(scanThreads, 2) void scanKernel(const __grid_constant__ DeltaNetProblem p,
                                                             ChunkRecords records) {
    extern __shared__ uint4 memory[];
    const ScanPlace place{p};
    pdlWaitAndTrigger();
    place.forSequences(
        p, [&](int sequence) { HeadScan<F>{p, records, place, *reinterpret_cast<Shared*>(memory)}.run(sequence); });
}

}  // namespace

void scanChunks(const CudaQueue& queue, const DeltaNetProblem& p, const ChunkRecords& records) {
    launchKernel(queue, records.tiles != nullptr ? scanKernel<__nv_bfloat16> : scanKernel<__half>,
                 ScanPlace::shapeFor(p, sizeof(Shared)), p, records);
}

}  // namespace keel::kernels
