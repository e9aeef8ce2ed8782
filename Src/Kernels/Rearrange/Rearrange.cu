// For common types, a thread gathers 16 aligned bytes of the output and writes them at once. It divides to find the
// first element, and steps from there to the others. Other conversions go an element at a time.

#include "Kernels/Rearrange/Blocks.cuh"
#include "Kernels/Rearrange/Carriers.h"
#include "Kernels/Rearrange/Parts.h"

namespace keel::kernels {
namespace {

constexpr std::int64_t largestPiece = 1 << 30;
constexpr int threads = 256;
constexpr int packBytes = 16;
constexpr int packsPerThread = 4;
constexpr int singlesPerThread = 8;

struct alignas(16) Axis {
    std::int64_t stride;
    int extent;
    int lead;
    int count;
    int channelStep;
    Divisor divisor;

    __device__ bool holds(int place) const {
        return static_cast<unsigned>(place - lead) < static_cast<unsigned>(count);
    }
};

struct alignas(16) Piece {
    const void* from;
    void* to;
    std::int64_t firstChannel;
    std::int64_t firstAxis;  ///< There are at least two, innermost first.
    int rank;
    int elements;
};

struct Batch {
    ElementRule rule;
    const Piece* pieces;
    const Axis* axes;
    const Channel* channels;
    BlockMap map;
};

/// Walks a piece's output, and knows where each element comes from.
class Cursor {
public:
    __device__ Cursor(const Batch& batch, const Piece& piece)
        : axes_(batch.axes + piece.firstAxis), rank_(piece.rank), columns_(axes_[0]), rows_(axes_[1]) {}

    __device__ void moveTo(int index) {
        offset = 0;
        channel = 0;
        column_ = peel(columns_, index);
        row_ = peel(rows_, index);
        isPlaneInside_ = true;
#pragma unroll 1
        for (int axis = 2; axis < rank_; ++axis) {
            const Axis along = axes_[axis];
            isPlaneInside_ &= along.holds(peel(along, index));
        }
    }

    /// Moves on by one, to this index.
    __device__ void stepTo(int index) {
        offset += columns_.stride;
        channel += columns_.channelStep;
        if (++column_ < columns_.extent) return;
        column_ = 0;
        offset += rows_.stride - columns_.extent * columns_.stride;
        channel += rows_.channelStep - columns_.extent * columns_.channelStep;
        if (++row_ == rows_.extent) moveTo(index);
    }

    __device__ bool isInside() const { return isPlaneInside_ && rows_.holds(row_) && columns_.holds(column_); }
    /// Whether this many elements are all inside, evenly spaced and of one channel.
    __device__ bool startsRun(int length) const {
        return isInside() && columns_.holds(column_ + length - 1) && columns_.channelStep == 0;
    }
    __device__ std::int64_t stride() const { return columns_.stride; }

    std::int64_t offset;
    int channel;

private:
    /// Takes the innermost place off the index.
    __device__ int peel(const Axis& axis, int& index) {
        const int rest = axis.divisor.quotientOf(index);
        const int place = index - rest * axis.extent;
        index = rest;
        offset += (place - axis.lead) * axis.stride;
        channel += place * axis.channelStep;
        return place;
    }

    const Axis* axes_;
    int rank_;
    Axis columns_;
    Axis rows_;
    int column_;
    int row_;
    bool isPlaneInside_;
};

template <class T, int N>
struct alignas(sizeof(T) * N < packBytes ? sizeof(T) * N : packBytes) Pack {
    T elements[N];
};

template <class From, int N>
__device__ Pack<From, N> loadRun(const From* from, std::int64_t stride) {
    using Run = Pack<From, N>;
    if (stride == 1 && reinterpret_cast<std::uintptr_t>(from) % alignof(Run) == 0)
        return *reinterpret_cast<const Run*>(from);
    Run run;
#pragma unroll
    for (int i = 0; i < N; ++i) run.elements[i] = from[i * stride];
    return run;
}

template <class From, class To, bool KeepsBits>
__global__ __launch_bounds__(threads) void packsKernel(Batch batch) {
    constexpr int length = packBytes / sizeof(To);
    takeTurn();
    const auto [part, block] = batch.map.find();
    const Piece piece = batch.pieces[part];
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
            return convertElement<To>(batch.rule.normalizes ? channels[cursor.channel].normalized(wide) : wide);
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
        if (cursor.startsRun(length)) {
            const auto run = loadRun<From, length>(from + cursor.offset, cursor.stride());
#pragma unroll
            for (int i = 0; i < length; ++i) pack.elements[i] = convert(run.elements[i]);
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

__global__ __launch_bounds__(threads) void singlesKernel(Batch batch) {
    takeTurn();
    const auto [part, block] = batch.map.find();
    const Piece piece = batch.pieces[part];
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
        } else if (rule.normalizes) {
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

using Kernel = void (*)(Batch);

template <class From>
Kernel kernelFrom(DType to) {
    switch (to) {
        case DType::F32: return packsKernel<From, float, false>;
        case DType::F16: return packsKernel<From, Half, false>;
        case DType::BF16: return packsKernel<From, BrainHalf, false>;
        case DType::U8: return packsKernel<From, std::uint8_t, false>;
        default: return singlesKernel;
    }
}

Kernel kernelFor(const ElementRule& rule) {
    Kernel kernel = singlesKernel;
    if (rule.keepsBits()) {
        withBitsOf(rule.to, [&]<class Bits>(Bits) { kernel = packsKernel<Bits, Bits, true>; });
    } else if (rule.from == DType::U8) {
        kernel = kernelFrom<std::uint8_t>(rule.to);
    } else if (rule.from == DType::F32) {
        kernel = kernelFrom<float>(rule.to);
    }
    return kernel;
}

Axis narrowed(const Window::Axis& axis) {
    return {axis.stride,
            static_cast<int>(axis.extent),
            static_cast<int>(axis.lead),
            static_cast<int>(axis.count),
            static_cast<int>(axis.channelStep),
            Divisor{axis.extent}};
}

}  // namespace

void launch(const CudaQueue& queue, Scratchpad& scratchpad, const RearrangeProblem& problem) {
    const ElementRule& rule = problem.rule;
    const Parts parts{problem, largestPiece};
    launch(queue, scratchpad, rule.to, parts.images);
    if (parts.pieces.empty()) return;

    const Kernel kernel = kernelFor(rule);
    std::vector<Piece> pieces;
    std::vector<Axis> axes;
    BlockCounts blocks;
    for (const Window& window : parts.pieces) {
        const int rank = std::max(window.rank, 2);
        const std::int64_t elements = window.elements();
        pieces.push_back({static_cast<const std::byte*>(window.from) + window.origin * sizeOf(rule.from), window.to,
                          window.firstChannel, std::ssize(axes), rank, static_cast<int>(elements)});
        for (int i = 1; i <= rank; ++i)
            axes.push_back(narrowed(i <= window.rank ? window.axes[window.rank - i] : Window::Axis{}));
        const std::int64_t bytes = elements * sizeOf(rule.to) + reinterpret_cast<std::uintptr_t>(window.to) % packBytes;
        blocks.add(kernel == singlesKernel ? ceilDiv(elements, threads * singlesPerThread)
                                           : ceilDiv(bytes, threads * packsPerThread * packBytes));
    }
    const auto [piecesOnGpu, axesOnGpu, channels, firstBlocks] =
        scratchpad.toContiguousGpu(pieces, axes, problem.channels, blocks.firstBlocks);
    launchKernel(queue, kernel, {blocks.total, threads},
                 Batch{rule, piecesOnGpu, axesOnGpu, channels, blocks.map(firstBlocks)});
}

}  // namespace keel::kernels
