// A piece is taken as runs along one axis. A run has one channel, and is filled, moved or converted in a tight loop.

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "Kernels/Rearrange/Carriers.h"
#include "Kernels/Rearrange/Parts.h"

namespace keel::kernels {
namespace {

constexpr std::int64_t largestPiece = 1 << 18;
/// Elements that stay in the nearest cache, whether as carriers or as the lines that a transposition reads.
constexpr std::int64_t stretch = 256;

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

/// The loops for one rule.
class RunWriter {
public:
    explicit RunWriter(const ElementRule& rule) : normalizes_(rule.normalizes) {
        withBitsOf(rule.to, [&]<class Bits>(Bits) {
            fill_ = [](std::uint64_t bits, Target target, std::int64_t count) {
                Bits* const to = target.as<Bits>();
                for (std::int64_t i = 0; i < count; ++i) to[i * target.stride] = static_cast<Bits>(bits);
            };
            read_ = convertRun<Bits, Bits>;
        });
        if (rule.keepsBits()) return;
        withElementOf(rule.from, [&]<class From>(From) {
            rule.normalizes ? carryAs<From, float>(rule.to) : carryAs<From, CarrierOf<From>>(rule.to);
        });
    }

    void fill(Target target, std::int64_t count, const Channel& channel) const {
        if (count > 0) fill_(channel.fill, target, count);
    }

    void convert(Source source, Target target, std::int64_t count, const Channel& channel) const {
        if (write_ == nullptr) return read_(source, target, count);
        union {
            std::array<float, stretch> floats;
            std::array<std::uint64_t, stretch> widest;
        } carriers;
        for (std::int64_t done = 0; done < count; done += stretch) {
            const std::int64_t length = std::min(stretch, count - done);
            read_(source.after(done), {&carriers, 0, 1}, length);
            if (normalizes_) {
                for (float& value : std::span{carriers.floats}.first(length)) value = channel.normalized(value);
            }
            write_({&carriers, 0, 1}, target.after(done), length);
        }
    }

private:
    using Converter = void (*)(Source, Target, std::int64_t);

    template <class From, class Carrier>
    void carryAs(DType to) {
        read_ = convertRun<From, Carrier>;
        write_ = withElementOf(to, []<class To>(To) -> Converter { return convertRun<Carrier, To>; });
    }

    bool normalizes_;
    void (*fill_)(std::uint64_t, Target, std::int64_t) = nullptr;
    Converter read_ = nullptr;
    Converter write_ = nullptr;  ///< Null if reading writes the output.
};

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
    PieceWriter(const Window& piece, const RunWriter& writer, const Channel* channels)
        : piece_(piece), writer_(writer), channels_(channels), runAxis_(axisOfRuns(piece)) {
        std::int64_t stride = 1;
        for (int axis = piece.rank - 1; axis >= 0; --axis) {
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

    const Window& piece_;
    const RunWriter& writer_;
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
    const RunWriter writer{problem.rule};
    threads.forEach(std::ssize(parts.pieces), [&](std::int64_t piece, int) {
        PieceWriter{parts.pieces[piece], writer, problem.channels.data()}.write();
    });
}

}  // namespace keel::kernels
