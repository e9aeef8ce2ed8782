#pragma once

#include <cstdint>
#include <string>

namespace keel::bench {

struct PhotographOptions {
    int width = 500;
    int height = 375;
    // How many pixels share a sample of chroma.
    int chromaAcross = 2;
    int chromaDown = 2;
};

/// A baseline JPEG with a photograph's statistics: shaded objects with sharp edges, texture at every scale, and
/// grain. It takes about 50 kB by default.
std::string makePhotograph(std::uint32_t seed, const PhotographOptions& options = {});

}  // namespace keel::bench
