module;

#include <atomic>
#include <cstdint>

module Keel.Compute;

namespace keel {
namespace {

std::atomic<std::uint64_t> defaultSeed{0};

}  // namespace

std::uint64_t RandomGenerator::getSeed() noexcept {
    return defaultSeed.load();
}

void RandomGenerator::setSeed(std::uint64_t seed) noexcept {
    defaultSeed.store(seed);
}

}  // namespace keel
