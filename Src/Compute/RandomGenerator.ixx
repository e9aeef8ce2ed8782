module;

#include <cstdint>

export module Keel.Compute:RandomGenerator;

export namespace keel {

/// The seed that a context's random fills start from, read at its first fill. It is zero until set. Thread-safe.
class RandomGenerator {
public:
    RandomGenerator() = delete;

    static std::uint64_t getSeed() noexcept;
    static void setSeed(std::uint64_t seed) noexcept;
};

}  // namespace keel
