// Sixteen random bits pick one of the distribution's quantiles. That is as fine as a weight's start needs, and is fast
// enough for billions of them.

#include "Training/NormalDraws.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>

#include "Compute/SplitMix.h"

namespace keel {
namespace {

constexpr std::size_t levels = std::size_t{1} << 16;

struct Quantiles {
    /// By Newton's method, from the middle outwards, each starting at its neighbour.
    Quantiles() noexcept {
        double x = 0;
        for (std::size_t i = 0; i < levels / 2; ++i) {
            const double wanted = (2.0 * static_cast<double>(i) + 1) / levels;  // Of erf.
            for (double change = 1; std::abs(change) > 1e-9; x += change) {
                change = (wanted - std::erf(x)) * std::exp(x * x) / (2 * std::numbers::inv_sqrtpi);
            }
            values[2 * i] = static_cast<float>(x * std::numbers::sqrt2);
            values[2 * i + 1] = -values[2 * i];
        }
    }

    std::array<float, levels> values{};
};

}  // namespace

void NormalDraws::read(std::size_t offset, std::span<std::byte> bytes) const {
    if (mean == 0 && deviation == 0) return std::fill(bytes.begin(), bytes.end(), std::byte{0});
    static const Quantiles quantiles;
    std::array<float, 256> block{};
    while (!bytes.empty()) {
        const std::size_t firstWord = offset / sizeof block * (block.size() / 4);
        for (std::size_t word = 0; word < block.size() / 4; ++word) {
            const std::uint64_t bits = splitMix(key, firstWord + word);
            for (std::size_t i = 0; i < 4; ++i) {
                block[4 * word + i] = mean + deviation * quantiles.values[(bits >> 16 * i) % levels];
            }
        }
        const std::span<const std::byte> rest = std::as_bytes(std::span{block}).subspan(offset % sizeof block);
        const std::size_t taken = std::min(rest.size(), bytes.size());
        std::memcpy(bytes.data(), rest.data(), taken);
        bytes = bytes.subspan(taken);
        offset += taken;
    }
}

}  // namespace keel
