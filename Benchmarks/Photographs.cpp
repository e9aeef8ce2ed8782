#include "Photographs.h"

#include <turbojpeg.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

namespace keel::bench {
namespace {

using Random = std::minstd_rand;

float between(Random& random, float least, float most) {
    return least + (most - least) * static_cast<float>(random()) / static_cast<float>(Random::max());
}

/// Smooth noise in octaves, of which the coarser are the stronger.
std::vector<float> makeTexture(Random& random, int width, int height) {
    std::vector<float> texture(static_cast<std::size_t>(width) * height);
    for (int cell = 1; cell <= 64; cell *= 2) {
        const int columns = width / cell + 2;
        const float strength = std::sqrt(static_cast<float>(cell));
        std::vector<float> grid(static_cast<std::size_t>(columns) * (height / cell + 2));
        std::ranges::generate(grid, [&] { return between(random, -strength, strength); });
        for (int y = 0; y < height; ++y) {
            const float down = static_cast<float>(y % cell) / static_cast<float>(cell);
            for (int x = 0; x < width; ++x) {
                const float across = static_cast<float>(x % cell) / static_cast<float>(cell);
                const float* const corner = &grid[y / cell * columns + x / cell];
                const auto along = [&](const float* row) { return row[0] + (row[1] - row[0]) * across; };
                texture[y * width + x] += along(corner) * (1 - down) + along(corner + columns) * down;
            }
        }
    }
    return texture;
}

std::vector<std::uint8_t> paint(Random& random, int width, int height) {
    constexpr int objects = 40;
    const std::vector<float> texture = makeTexture(random, width, height);
    const float roughness = between(random, 4, 12);
    std::vector<std::uint8_t> pixels(texture.size() * 3);
    for (int object = 0; object < objects; ++object) {
        // Ellipses, from one that covers the picture to the smallest.
        const float size = 4.F * static_cast<float>(width + height) / static_cast<float>(1 + 3 * object);
        const float radiusX = size * between(random, 0.4F, 1);
        const float radiusY = size * between(random, 0.4F, 1);
        const float centreX = between(random, 0, static_cast<float>(width));
        const float centreY = between(random, 0, static_cast<float>(height));
        const float brightness = between(random, 40, 215);
        const float relief = roughness * between(random, 0.1F, 1);
        std::array<float, 3> tint{};
        std::ranges::generate(tint, [&] { return between(random, 0.65F, 1.35F); });
        for (int y = 0; y < height; ++y) {
            const float down = (static_cast<float>(y) - centreY) / radiusY;
            const float reach = radiusX * std::sqrt(std::max(1 - down * down, 0.F));
            const int end = std::min(static_cast<int>(centreX + reach), width);
            for (int x = std::max(static_cast<int>(centreX - reach), 0); x < end; ++x) {
                const float light = brightness - 25 * down + relief * texture[y * width + x];
                for (int channel = 0; channel < 3; ++channel) {
                    pixels[(y * width + x) * 3 + channel] =
                        static_cast<std::uint8_t>(std::clamp(light * tint[channel], 0.F, 255.F));
                }
            }
        }
    }
    return pixels;
}

int subsamplingOf(const PhotographOptions& options) {
    for (int kind = 0; kind < TJ_NUMSAMP; ++kind) {
        if (tjMCUWidth[kind] == 8 * options.chromaAcross && tjMCUHeight[kind] == 8 * options.chromaDown) return kind;
    }
    throw std::invalid_argument("JPEG has no such subsampling");
}

}  // namespace

std::string makePhotograph(std::uint32_t seed, const PhotographOptions& options) {
    std::seed_seq sequence{seed};
    Random random{sequence};
    const std::vector<std::uint8_t> pixels = paint(random, options.width, options.height);

    const std::unique_ptr<void, void (*)(tjhandle)> encoder{tj3Init(TJINIT_COMPRESS), tj3Destroy};
    tj3Set(encoder.get(), TJPARAM_QUALITY, 90);
    tj3Set(encoder.get(), TJPARAM_SUBSAMP, subsamplingOf(options));
    unsigned char* file = nullptr;
    std::size_t size = 0;
    const int status =
        tj3Compress8(encoder.get(), pixels.data(), options.width, 0, options.height, TJPF_RGB, &file, &size);
    const std::unique_ptr<unsigned char, void (*)(void*)> owner{file, tj3Free};
    if (status != 0) throw std::runtime_error(tj3GetErrorStr(encoder.get()));
    return {file, file + size};
}

}  // namespace keel::bench
