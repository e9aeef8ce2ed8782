#pragma once

// It imports Keel, so it comes after every other header.

#include <cstdint>
#include <filesystem>
#include <random>
#include <string>
#include <vector>

#include "Support/Files.h"

import Keel.Test;

namespace keel::test {

using Ids = std::vector<std::int32_t>;

inline std::filesystem::path tinyModel(const std::string& name) {
    return sourcePath("Tests/Data/Models/" + name);
}

/// Ids that every tiny decoder has.
inline Ids randomIds(int count, unsigned seed) {
    std::mt19937 random{seed};
    Ids ids(count);
    for (std::int32_t& id : ids) id = static_cast<std::int32_t>(random() % 70);
    return ids;
}

inline Ids joined(Ids start, const Ids& rest) {
    start.insert(start.end(), rest.begin(), rest.end());
    return start;
}

/// Its draws are random, so that a wrong key in the cache soon shows. No token stops it.
inline Request drawnFrom(const Ids& prompt, std::int64_t tokens = 8) {
    return {prompt, tokens, {.temperature = 1, .seed = prompt.size()}, Ids{}};
}

inline Progress drain(Generator& generator) {
    Progress all;
    while (!generator.isIdle()) {
        const Progress progress = generator.step();
        all.tokens.insert(all.tokens.end(), progress.tokens.begin(), progress.tokens.end());
        all.completions.insert(all.completions.end(), progress.completions.begin(), progress.completions.end());
    }
    return all;
}

}  // namespace keel::test
