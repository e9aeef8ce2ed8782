#pragma once

#include "Kernels/Attention/Heads.cuh"
#include "Kernels/Attention/SplitKeys.cuh"

// The side of SplitDecode.cu that makes a block's part of the new row ready in shared memory.
namespace keel::kernels::decode {

/// A head's threads come in runs of this many, which never straddle warps.
inline constexpr int runLanes = 16;

template <class T, int D>
struct StagedRow {
    static constexpr int key = headsPerSplitBlock;
    static constexpr int value = key + 1;
    /// A thread takes one pair of a head in each round.
    static constexpr int headsAtOnce = threads<D> / (D / 2);
    static constexpr int rounds = ceilDiv(value + 1, headsAtOnce);

    alignas(16) T heads[value + 1][D];  ///< The row's rotated queries, and then its key and its value.
    float squares[rounds * headsAtOnce][D / 2 / runLanes];

    /// For the whole block to call.
    __device__ void zeroKeyAndValue() {
#pragma unroll 1
        for (int e = threadIdx.x; e < D; e += threads<D>) heads[key][e] = heads[value][e] = T{0.0F};
        __syncthreads();
    }
};

/// A thread's pairs of the row's queries, key and value. They share an angle and gains, which are ready before the row.
template <class T, int D>
class FreshRow {
public:
    __device__ FreshRow(const AttentionProblem& p, const Share& share, int position) : p_(p), share_(share) {
        if (p.normalizesHeads()) {
            queryGains_ = pairIn(p.queryNorm.gain);
            keyGains_ = pairIn(p.keyNorm.gain);
        }
        turn_ = turnOrRest(p.rotation, pair(), position, p.isLong(share.row));
        queryFactor_ = p.rotation.queryFactor(position);
    }

    __device__ void stage(StagedRow<T, D>& staged) const {
        const T* const qkv = static_cast<const T*>(p_.qkv) + share_.row * (p_.heads + 2 * p_.kvHeads) * D;
        float2 pairs[rounds];
#pragma unroll
        for (int round = 0; round < rounds; ++round) {
            const int part = min(partOf(round), +valuePart);
            const int head =
                part < 0 ? share_.firstHead + share_.heads + part : p_.heads + part * p_.kvHeads + share_.kvHead;
            pairs[round] = pairIn(qkv + head * D).widened();
        }
        if (p_.normalizesHeads()) normalize(pairs, staged);
#pragma unroll
        for (int round = 0; round < rounds; ++round) {
            const int part = partOf(round);
            if (part > valuePart || isSpare()) break;
            const float factor = part < 0 ? queryFactor_ : 1;
            const float sine = part == valuePart ? 0 : turn_.y * factor;
            const float cosine = part == valuePart ? 1 : turn_.x * factor;
            const auto [low, high] = pairs[round];
            T* const to = staged.heads[part < 0 ? slotOf(round) : staged.key + part];
            storeElement<T>(to, place_.low, low * cosine - high * sine);
            storeElement<T>(to, place_.high, high * cosine + low * sine);
        }
        __syncthreads();
    }

private:
    /// A thread waits for a load only once it widens the result.
    struct Stored {
        T low;
        T high;

        __device__ float2 widened() const { return {static_cast<float>(low), static_cast<float>(high)}; }
    };

    static constexpr int headsAtOnce = StagedRow<T, D>::headsAtOnce;
    static constexpr int rounds = StagedRow<T, D>::rounds;

    __device__ static int pair() { return threadIdx.x % (D / 2); }
    __device__ static bool isSpare() { return threadIdx.x >= headsAtOnce * (D / 2); }

    __device__ static int slotOf(int round) { return round * headsAtOnce + threadIdx.x / (D / 2) % headsAtOnce; }
    /// A CachePart, or negative for a query.
    __device__ int partOf(int round) const { return slotOf(round) - share_.heads; }

    __device__ Stored pairIn(const void* head) const {
        return {static_cast<const T*>(head)[place_.low], static_cast<const T*>(head)[place_.high]};
    }

    /// The rounds have no branch between them, so that their shuffles and loads are in flight together.
    __device__ void normalize(float2 (&pairs)[rounds], StagedRow<T, D>& staged) const {
        float squares[rounds];
#pragma unroll
        for (int round = 0; round < rounds; ++round) {
            squares[round] =
                reduceLanes<1, runLanes>(pairs[round].x * pairs[round].x + pairs[round].y * pairs[round].y, Sum{});
        }
        if (pair() % runLanes == 0 && !isSpare()) {
#pragma unroll
            for (int round = 0; round < rounds; ++round) {
                staged.squares[slotOf(round)][pair() / runLanes] = squares[round];
            }
        }
        const float queryEpsilon = p_.queryNorm.epsilon;
        const float keyEpsilon = p_.keyNorm.epsilon;
        const float valueEpsilon = p_.valueNorm.epsilon;
        const bool normalizesValue = p_.valueNorm.gainOffset != 0;
        __syncthreads();
#pragma unroll
        for (int round = 0; round < rounds; ++round) {
            float total = 0;
#pragma unroll
            for (const float ofRun : staged.squares[slotOf(round)]) total += ofRun;
            const int part = partOf(round);
            const float epsilon = part == valuePart ? valueEpsilon : part < 0 ? queryEpsilon : keyEpsilon;
            const float scale = rsqrtf(total * (1.0F / D) + epsilon);
            const float ofValue = normalizesValue ? scale : 1;
            const float offset = part < 0 ? p_.queryNorm.gainOffset : p_.keyNorm.gainOffset;
            const float2 gains = part < 0 ? queryGains_.widened() : keyGains_.widened();
            pairs[round].x *= part == valuePart ? ofValue : scale * (gains.x + offset);
            pairs[round].y *= part == valuePart ? ofValue : scale * (gains.y + offset);
        }
    }

    const AttentionProblem& p_;
    const Share& share_;
    const PairPlace place_{p_.rotation, D, pair()};
    float2 turn_;
    float queryFactor_;
    Stored queryGains_{};
    Stored keyGains_{};
};

}  // namespace keel::kernels::decode
