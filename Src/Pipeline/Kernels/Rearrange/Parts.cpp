#include "Pipeline/Kernels/Rearrange/Parts.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>

namespace keel::kernels {
namespace {

std::optional<ImageWindow> asImage(const Window& window, const RearrangeProblem& problem) {
    constexpr int colours = ImageWindow::colours;
    if (problem.rule.from != DType::U8 || !isFloating(problem.rule.to)) return std::nullopt;
    if (window.rank != 3 || window.elements() > 1 << 30) return std::nullopt;

    const bool isPlanar = window.axes[0].stride == 1;
    const Window::Axis& depth = window.axes[isPlanar ? 0 : 2];
    const Window::Axis& rows = window.axes[isPlanar ? 1 : 0];
    const Window::Axis& columns = window.axes[isPlanar ? 2 : 1];
    const auto isPlain = [](const Window::Axis& axis) { return axis.isInside() && axis.channelStep == 0; };
    if (depth.stride != 1 || depth.lead != 0 || depth.count != colours || depth.extent > colours + 1 ||
        std::abs(columns.stride) != colours || columns.extent < ImageWindow::narrowest || !isPlain(columns) ||
        !isPlain(rows)) {
        return std::nullopt;
    }

    ImageWindow image{.from = static_cast<const std::uint8_t*>(window.from) + window.origin,
                      .to = window.to,
                      .rowStride = rows.stride,
                      .pixelStride = static_cast<int>(columns.stride),
                      .height = static_cast<int>(rows.extent),
                      .width = static_cast<int>(columns.extent),
                      .depth = static_cast<int>(depth.extent),
                      .isPlanar = isPlanar};
    for (int i = 0; i < image.depth; ++i) {
        const Channel& channel = image.channels[i] = problem.channels[window.firstChannel + i * depth.channelStep];
        if (!std::isfinite(channel.normalized(0)) || !std::isfinite(channel.normalized(255))) return std::nullopt;
    }
    return image;
}

void cut(Window window, std::int64_t largest, std::int64_t elementBytes, std::vector<Window>& pieces) {
    window.collapse();
    const std::int64_t elements = window.elements();
    if (elements <= largest) return pieces.push_back(window);

    const std::int64_t slices = window.axes[0].extent;
    const std::int64_t sliceElements = elements / slices;
    const std::int64_t step = std::max<std::int64_t>(largest / sliceElements, 1);
    for (std::int64_t start = 0; start < slices; start += step) {
        Window piece = window;
        piece.select(0, start, std::min(step, slices - start));
        piece.to = static_cast<std::byte*>(window.to) + start * sliceElements * elementBytes;
        cut(piece, largest, elementBytes, pieces);
    }
}

}  // namespace

Parts::Parts(const RearrangeProblem& problem, std::int64_t largestPiece) {
    for (const Window& window : problem.windows) {
        if (window.elements() == 0) continue;
        if (const std::optional<ImageWindow> image = asImage(window, problem)) {
            images.reserve(problem.windows.size());
            images.push_back(*image);
        } else {
            pieces.reserve(problem.windows.size());
            cut(window, largestPiece, static_cast<std::int64_t>(sizeOf(problem.rule.to)), pieces);
        }
    }
}

}  // namespace keel::kernels
