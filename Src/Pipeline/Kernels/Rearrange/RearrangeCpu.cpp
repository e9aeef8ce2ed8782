// A piece is taken as runs along one axis. A run has one channel, and is filled, moved or converted in a tight loop.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <span>
#include <type_traits>

#include "Pipeline/Kernels/Rearrange/Bits.h"
#include "Pipeline/Kernels/Rearrange/Parts.h"

namespace keel::kernels {
namespace {

constexpr std::int64_t largestPiece = 1 << 18;
/// Elements that stay in the L1 cache, whether as CarrierOf values or as the lines that a transposition reads.
constexpr std::int64_t stretch = 256;

/// One of four types that holds every T exactly, so that converting by way of it changes no result.
template <class T>
using CarrierOf = std::conditional_t<sizeof(T) <= 2, float,
                                     std::conditional_t<std::is_integral_v<T> && sizeof(T) == 4, std::int64_t, T>>;

template <class Void>
struct Run {
    Void* data;
    std::int64_t first;
    std::int64_t stride;

    template <class T>
    T* as() const {
        return static_cast<T*>(data) + first;
    }
    Run after(std::int64_t count) const { return {data, first + count * stride, stride}; }
};

using Source = Run<const void>;
using Target = Run<void>;

template <class From, class To>
void convertRun(Source source, Target target, std::int64_t count) {
    const From* __restrict const from = source.as<const From>();
    To* __restrict const to = target.as<To>();
    if (source.stride == 1 && target.stride == 1) {
        for (std::int64_t i = 0; i < count; ++i) to[i] = convertElement<To>(from[i]);
    } else {
        for (std::int64_t i = 0; i < count; ++i) to[i * target.stride] = convertElement<To>(from[i * source.stride]);
    }
}

/// Each step of the run moves `Width` neighbouring elements.
template <class Bits, int Width>
void moveRun(Source source, Target target, std::int64_t count) {
    const Bits* __restrict const from = source.as<const Bits>();
    Bits* __restrict const to = target.as<Bits>();
    const auto move = [&](std::int64_t fromStride, std::int64_t toStride) {
        for (std::int64_t i = 0; i < count; ++i)
            std::memcpy(to + i * toStride, from + i * fromStride, Width * sizeof(Bits));
    };
    // Constant strides let the compiler vectorise a copy and a mirror image.
    if (target.stride == Width && source.stride == Width) return move(Width, Width);
    if (target.stride == Width && source.stride == -Width) return move(-Width, Width);
    move(source.stride, target.stride);
}

/// The loops for one rule.
class RunWriter {
public:
    RunWriter(const ElementRule& rule, int width) : rule_(rule) {
        withBitsOf(rule.to, [&]<class Bits>(Bits) {
            fill_ = [](std::uint64_t bits, Target target, std::int64_t count) {
                Bits* const to = target.as<Bits>();
                for (std::int64_t i = 0; i < count; ++i) to[i * target.stride] = static_cast<Bits>(bits);
            };
            read_ = width == 3 ? moveRun<Bits, 3> : width == 4 ? moveRun<Bits, 4> : moveRun<Bits, 1>;
        });
        if (rule.keepsBits()) return;
        withElementOf(rule.from, [&]<class From>(From) {
            switch (rule.treatment) {
                case Treatment::None: return carryAs<From, CarrierOf<From>>();
                case Treatment::Normalize: return carryAs<From, float>();
                case Treatment::Clamp: return carryAs<From, double>();
            }
        });
    }

    void fill(Target target, std::int64_t count, const Channel& channel) const {
        if (count > 0) fill_(channel.fill, target, count);
    }

    void convert(Source source, Target target, std::int64_t count, const Channel& channel) const {
        if (write_ == nullptr) return read_(source, target, count);
        union {
            std::array<float, stretch> floats;
            std::array<double, stretch> doubles;
            std::array<std::int64_t, stretch> integers;
        } carriers;
        for (std::int64_t done = 0; done < count; done += stretch) {
            const std::int64_t length = std::min(stretch, count - done);
            read_(source.after(done), {&carriers, 0, 1}, length);
            if (rule_.treatment == Treatment::Normalize) {
                for (float& value : std::span{carriers.floats}.first(length)) value = channel.normalized(value);
            } else if (rule_.treatment == Treatment::Clamp) {
                for (double& value : std::span{carriers.doubles}.first(length)) value = rule_.clamped(value);
            }
            write_({&carriers, 0, 1}, target.after(done), length);
        }
    }

private:
    using Converter = void (*)(Source, Target, std::int64_t);

    template <class From, class Carrier>
    void carryAs() {
        read_ = convertRun<From, Carrier>;
        write_ = withElementOf(rule_.to, []<class To>(To) -> Converter { return convertRun<Carrier, To>; });
    }

    ElementRule rule_;
    void (*fill_)(std::uint64_t, Target, std::int64_t) = nullptr;
    Converter read_ = nullptr;
    Converter write_ = nullptr;  ///< Null if reading writes the output.
};

/// How many elements can move as one: the last axis if it is a dense pixel and nothing is filled or converted, or 1.
int pixelWidthOf(const Window& piece, const ElementRule& rule) {
    const Window::Axis& last = piece.axes[piece.rank - 1];
    const bool isPixel = last.stride == 1 && (last.extent == 3 || last.extent == 4);
    return isPixel && rule.keepsBits() && piece.isInside() ? static_cast<int>(last.extent) : 1;
}

/// The last axis that is long and has one channel. Failing that, the longest with one channel, or none.
int axisOfRuns(const Window& piece) {
    constexpr std::int64_t longEnough = 8;
    int best = -1;
    for (int axis = piece.rank - 1; axis >= 0; --axis) {
        if (piece.axes[axis].channelStep != 0) continue;
        if (piece.axes[axis].extent >= longEnough) return axis;
        if (best < 0 || piece.axes[axis].extent > piece.axes[best].extent) best = axis;
    }
    return best;
}

class PieceWriter {
public:
    PieceWriter(const Window& piece, const RearrangeProblem& problem)
        : piece_(piece),
          width_(pixelWidthOf(piece, problem.rule)),
          writer_(problem.rule, width_),
          channels_(problem.channels.data()) {
        if (width_ > 1) --piece_.rank;
        runAxis_ = axisOfRuns(piece_);
        std::int64_t stride = width_;
        for (int axis = piece_.rank - 1; axis >= 0; --axis) {
            toStrides_[axis] = stride;
            stride *= piece.axes[axis].extent;
        }
    }

    void write() {
        if (runAxis_ < 0) return visit(0, piece_.origin, 0, piece_.firstChannel, true);
        constexpr std::int64_t farApart = 16;
        const Window::Axis& whole = piece_.axes[runAxis_];
        runToStride_ = toStrides_[runAxis_];
        const std::int64_t length = std::abs(whole.stride) >= farApart ? stretch : whole.extent;
        for (std::int64_t start = 0; start < whole.extent; start += length) {
            Window part = piece_;
            part.select(runAxis_, start, std::min(length, whole.extent - start));
            run_ = part.axes[runAxis_];
            visit(0, part.origin, start * runToStride_, piece_.firstChannel, true);
        }
    }

private:
    void visit(int axis, std::int64_t from, std::int64_t to, std::int64_t channel, bool isInside) const {
        if (axis == runAxis_) ++axis;
        if (axis == piece_.rank) return writeRun(from, to, channels_[channel], isInside ? run_.count : 0);
        const Window::Axis& along = piece_.axes[axis];
        for (std::int64_t i = 0; i < along.extent; ++i) {
            const bool isHit = isInside && i >= along.lead && i < along.lead + along.count;
            visit(axis + 1, isHit ? from + (i - along.lead) * along.stride : 0, to + i * toStrides_[axis],
                  channel + i * along.channelStep, isHit);
        }
    }

    void writeRun(std::int64_t from, std::int64_t to, const Channel& channel, std::int64_t count) const {
        const Target target{piece_.to, to, runToStride_};
        writer_.fill(target, run_.lead, channel);
        if (count > 0) writer_.convert({piece_.from, from, run_.stride}, target.after(run_.lead), count, channel);
        writer_.fill(target.after(run_.lead + count), run_.extent - run_.lead - count, channel);
    }

    Window piece_;
    int width_;
    RunWriter writer_;
    const Channel* channels_;
    std::array<std::int64_t, TensorShape::maxRank> toStrides_{};
    int runAxis_;
    Window::Axis run_;
    std::int64_t runToStride_ = 1;
};

}  // namespace

void launch(ThreadPool& threads, const RearrangeProblem& problem) {
    const Parts parts{problem, largestPiece};
    launch(threads, problem.rule.to, parts.images);
    threads.forEach(std::ssize(parts.pieces),
                    [&](std::int64_t piece, int) { PieceWriter{parts.pieces[piece], problem}.write(); });
}

}  // namespace keel::kernels
