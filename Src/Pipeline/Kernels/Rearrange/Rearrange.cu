// For common types, a thread gathers 16 aligned bytes of the output and writes them at once. It divides to find the
// first element, and steps from there to the others. Other conversions go an element at a time.

#include <algorithm>

#include "Pipeline/Kernels/Rearrange/Bits.h"
#include "Pipeline/Kernels/Rearrange/Parts.h"
#include "Pipeline/Kernels/Rearrange/Pieces.cuh"

namespace keel::kernels {
namespace {

constexpr std::int64_t largestPiece = 1 << 30;
constexpr int threads = pieceThreads;
constexpr int packBytes = 16;
constexpr int packsPerThread = 4;
constexpr int singlesPerThread = 8;

template <class T, int N>
struct alignas(sizeof(T) * N < packBytes ? sizeof(T) * N : packBytes) Pack {
    T elements[N];
};

/// 16 bytes from any address. It reads the whole words that they lie in, and so up to three more bytes on each side.
__device__ uint4 loadShifted(const void* from) {
    const auto address = reinterpret_cast<std::uintptr_t>(from);
    const auto* const words = reinterpret_cast<const std::uint32_t*>(address - address % 4);
    const int shift = address % 4 * 8;
    const std::uint32_t loaded[]{words[0], words[1], words[2], words[3], words[shift == 0 ? 3 : 4]};
    return {__funnelshift_r(loaded[0], loaded[1], shift), __funnelshift_r(loaded[1], loaded[2], shift),
            __funnelshift_r(loaded[2], loaded[3], shift), __funnelshift_r(loaded[3], loaded[4], shift)};
}

/// The run at the cursor.
template <class From, int N>
__device__ Pack<From, N> loadRun(const From* origin, const Cursor& cursor) {
    using Run = Pack<From, N>;
    const From* const from = origin + cursor.offset;
    const std::int64_t stride = cursor.stride();
    if (stride == 1 && reinterpret_cast<std::uintptr_t>(from) % alignof(Run) == 0)
        return *reinterpret_cast<const Run*>(from);
    if constexpr (N == packBytes && sizeof(From) == 1) {
        constexpr int margin = 3;
        if (stride == 1 && cursor.offset >= margin && cursor.startsRun(N + margin, false))
            return bitsAs<Run>(loadShifted(from));
    }
    Run run;
#pragma unroll
    for (int i = 0; i < N; ++i) run.elements[i] = from[i * stride];
    return run;
}

template <class From, class To, bool KeepsBits>
__global__ __launch_bounds__(threads) void packsKernel(PieceBatch batch) {
    constexpr int length = packBytes / sizeof(To);
    pdlWaitAndTrigger();
    const Piece piece = batch.pieces.of(blockIdx.x);
    const int block = blockIdx.x - piece.firstTask;
    const auto* const from = static_cast<const From*>(piece.from);
    auto* const to = static_cast<To*>(piece.to);
    const Channel* const channels = batch.channels + piece.firstChannel;
    const int misalignment = reinterpret_cast<std::uintptr_t>(to) % packBytes / sizeof(To);
    Cursor cursor{batch, piece};

    const auto convert = [&](From value) {
        if constexpr (KeepsBits) {
            return value;
        } else {
            const float wide = convertElement<float>(value);
            return convertElement<To>(
                batch.rule.treatment == Treatment::Normalize ? channels[cursor.channel].normalized(wide) : wide);
        }
    };
    const auto fetch = [&] {
        return cursor.isInside() ? convert(from[cursor.offset]) : elementOfBits<To>(channels[cursor.channel].fill);
    };

#pragma unroll 1
    for (int step = 0; step < packsPerThread; ++step) {
        const int first = ((block * packsPerThread + step) * threads + threadIdx.x) * length - misalignment;
        if (first < 0 || first + length > piece.elements) {
#pragma unroll 1
            for (int index = max(first, 0); index < min(first + length, piece.elements); ++index) {
                cursor.moveTo(index);
                to[index] = fetch();
            }
            continue;
        }
        cursor.moveTo(first);
        Pack<To, length> pack;
        if (cursor.startsRun(length, !KeepsBits)) {
            const auto run = loadRun<From, length>(from, cursor);
#pragma unroll
            for (int i = 0; i < length; ++i) pack.elements[i] = convert(run.elements[i]);
        } else if (cursor.startsGap(length)) {
            const To fill = elementOfBits<To>(channels[cursor.channel].fill);
#pragma unroll
            for (int i = 0; i < length; ++i) pack.elements[i] = fill;
        } else {
#pragma unroll
            for (int i = 0; i < length; ++i) {
                if (i > 0) cursor.stepTo(first + i);
                pack.elements[i] = fetch();
            }
        }
        *reinterpret_cast<uint4*>(to + first) = bitsAs<uint4>(pack);
    }
}

__global__ __launch_bounds__(threads) void singlesKernel(PieceBatch batch) {
    pdlWaitAndTrigger();
    const Piece piece = batch.pieces.of(blockIdx.x);
    const int block = blockIdx.x - piece.firstTask;
    const ElementRule rule = batch.rule;
    Cursor cursor{batch, piece};
    const int end = min(piece.elements, (block + 1) * singlesPerThread * threads);
#pragma unroll 1
    for (int index = block * singlesPerThread * threads + threadIdx.x; index < end; index += threads) {
        cursor.moveTo(index);
        const Channel& channel = batch.channels[piece.firstChannel + cursor.channel];
        if (!cursor.isInside()) {
            withElementOf(rule.to,
                          [&]<class To>(To) { static_cast<To*>(piece.to)[index] = elementOfBits<To>(channel.fill); });
        } else if (rule.treatment == Treatment::Clamp) {
            storeAs(rule.to, piece.to, index, rule.clamped(loadAs<double>(rule.from, piece.from, cursor.offset)));
        } else if (rule.treatment == Treatment::Normalize) {
            storeAs(rule.to, piece.to, index, channel.normalized(loadAs<float>(rule.from, piece.from, cursor.offset)));
        } else if (rule.from == DType::I64) {
            storeAs(rule.to, piece.to, index, static_cast<const std::int64_t*>(piece.from)[cursor.offset]);
        } else if (rule.from == DType::U64) {
            storeAs(rule.to, piece.to, index, static_cast<const std::uint64_t*>(piece.from)[cursor.offset]);
        } else {
            storeAs(rule.to, piece.to, index, loadAs<double>(rule.from, piece.from, cursor.offset));
        }
    }
}

template <class From>
PieceKernel kernelFrom(DType to) {
    switch (to) {
        case DType::F32: return packsKernel<From, float, false>;
        case DType::F16: return packsKernel<From, Half, false>;
        case DType::BF16: return packsKernel<From, BrainHalf, false>;
        case DType::U8: return packsKernel<From, std::uint8_t, false>;
        default: return singlesKernel;
    }
}

PieceKernel kernelFor(const ElementRule& rule) {
    PieceKernel kernel = singlesKernel;
    if (rule.keepsBits()) {
        withBitsOf(rule.to, [&]<class Bits>(Bits) { kernel = packsKernel<Bits, Bits, true>; });
    } else if (rule.from == DType::U8) {
        kernel = kernelFrom<std::uint8_t>(rule.to);
    } else if (rule.from == DType::F32 && rule.treatment != Treatment::Clamp) {
        kernel = kernelFrom<float>(rule.to);
    }
    return kernel;
}

}  // namespace

void launch(const CudaQueue& queue, Scratchpad& scratchpad, const RearrangeProblem& problem) {
    const ElementRule& rule = problem.rule;
    Parts parts{problem, largestPiece};
    launch(queue, scratchpad, rule.to, parts.images);

    const auto others =
        std::ranges::partition(parts.pieces, [&](const Window& piece) { return suitsTiles(piece, rule); });
    launchTiles(queue, scratchpad, problem, {parts.pieces.begin(), others.begin()});
    const PieceKernel kernel = kernelFor(rule);
    launchPieces(queue, scratchpad, problem, others, kernel, [&](const Window& piece) {
        if (kernel == singlesKernel) return ceilDiv(piece.elements(), threads * singlesPerThread);
        const std::int64_t bytes =
            piece.elements() * sizeOf(rule.to) + reinterpret_cast<std::uintptr_t>(piece.to) % packBytes;
        return ceilDiv(bytes, threads * packsPerThread * packBytes);
    });
}

}  // namespace keel::kernels
