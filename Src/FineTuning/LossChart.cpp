#include "FineTuning/LossChart.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <span>
#include <string_view>

#include "Common/Format.h"
#include "Compute/Arithmetic.h"

namespace keel::tuning {
namespace {

constexpr double left = 64;
constexpr double right = 776;
constexpr double top = 44;
constexpr double bottom = 396;

std::vector<LossPoint> thinned(std::vector<LossPoint> points) {
    constexpr std::int64_t mostPoints = 700;
    std::erase_if(points, [](const LossPoint& point) { return !std::isfinite(point.loss); });
    const auto run = static_cast<std::size_t>(ceilDiv(std::ssize(points), mostPoints));
    std::vector<LossPoint> means;
    for (std::size_t first = 0; first < points.size(); first += run) {
        const auto some = std::span{points}.subspan(first, std::min(run, points.size() - first));
        LossPoint& mean = means.emplace_back();
        for (const LossPoint& point : some) {
            mean.step += point.step / static_cast<double>(some.size());
            mean.loss += point.loss / static_cast<double>(some.size());
        }
    }
    return means;
}

/// One, two or five times a power of ten, so that there are five to ten.
double tickFor(double range) {
    const double power = std::pow(10, std::floor(std::log10(range / 10)));
    for (const double factor : {1, 2, 5}) {
        if (range / (power * factor) <= 10) return power * factor;
    }
    return power * 10;
}

struct Axes {
    double x(double step) const { return left + (right - left) * step / steps; }
    double y(double loss) const { return bottom - (bottom - top) * loss / highest; }

    std::string grid() const {
        std::string svg;
        const double lossTick = tickFor(highest);
        for (int tick = 0; tick * lossTick <= highest; ++tick) {
            svg += formatted(R"(<path d="M{} {:.1f}H{}" stroke="#ddd"/>)", left, y(tick * lossTick), right);
            svg += formatted("<text x=\"{}\" y=\"{:.1f}\" text-anchor=\"end\">{:g}</text>\n", left - 8,
                             y(tick * lossTick) + 4, tick * lossTick);
        }
        const double stepTick = std::max(tickFor(steps), 1.0);
        for (int tick = 0; tick * stepTick <= steps; ++tick) {
            svg += formatted("<text x=\"{:.1f}\" y=\"{}\" text-anchor=\"middle\">{:.0f}</text>\n", x(tick * stepTick),
                             bottom + 20, tick * stepTick);
        }
        return svg +
               formatted("<text x=\"{}\" y=\"{}\" text-anchor=\"middle\">step</text>\n", x(steps / 2), bottom + 42);
    }

    std::string line(std::span<const LossPoint> points, std::string_view name, std::string_view colour,
                     double legend) const {
        if (points.empty()) return {};
        constexpr std::size_t mostDots = 50;
        std::string path;
        std::string dots;
        for (const auto& [step, loss] : points) {
            path += formatted("{:.1f},{:.1f} ", x(step), y(loss));
            if (points.size() <= mostDots)
                dots += formatted(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3"/>)", x(step), y(loss));
        }
        return formatted(
            "<g fill=\"{0}\"><polyline points=\"{1}\" fill=\"none\" stroke=\"{0}\" stroke-width=\"1.5\"/>{2}"
            "<text x=\"{3}\" y=\"26\" font-weight=\"bold\">{4}: {5:.4g}</text></g>\n",
            colour, path, dots, legend, name, points.back().loss);
    }

    double steps;
    double highest;
};

}  // namespace

std::string drawLosses(std::vector<LossPoint> training, std::vector<LossPoint> validation, std::int64_t steps) {
    Axes axes{static_cast<double>(std::max<std::int64_t>(steps, 1)), 1e-6};
    for (std::vector<LossPoint>* const points : {&training, &validation}) {
        *points = thinned(*points);
        for (const LossPoint& point : *points) axes.highest = std::max(axes.highest, point.loss * 1.05);
    }
    return R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 450" font-family="sans-serif" font-size="13" )"
           "fill=\"#444\">\n<title>Loss by step</title>\n<rect width=\"800\" height=\"450\" fill=\"white\"/>\n" +
           axes.grid() + axes.line(training, "training loss", "#1f66b3", left) +
           axes.line(validation, "validation loss", "#c8550a", left + 200) + "</svg>\n";
}

}  // namespace keel::tuning
