module;

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

export module Keel.Compute:Device;

export namespace keel {

enum class DeviceType : std::uint8_t { Cpu, Cuda };

struct DeviceId {
    DeviceType type = DeviceType::Cpu;
    int index = 0;

    static constexpr DeviceId cpu() noexcept { return {}; }
    static constexpr DeviceId cuda(int index) noexcept { return {DeviceType::Cuda, index}; }
    /// Reads "cpu", "cuda" or "cuda:N". Throws std::invalid_argument on anything else.
    static DeviceId parse(std::string_view text);

    bool operator==(const DeviceId&) const = default;
};

/// "cpu" or "cuda:N".
std::string toString(DeviceId device);

/// One device's place among those that work together.
struct Rank {
    int index = 0;
    int count = 1;

    bool isFirst() const noexcept { return index == 0; }
    bool isAlone() const noexcept { return count == 1; }

    bool operator==(const Rank&) const = default;
};

/// All that planning needs to know of a device, so a plan can be made where the device is absent.
struct DeviceSpec {
    std::string name;
    DeviceType type = DeviceType::Cpu;
    int architecture = 0;     ///< The compute capability times ten: 90 for Hopper. Zero for a CPU.
    int multiprocessors = 0;  ///< Threads, for a CPU.
    std::size_t memoryBytes = 0;
    std::size_t workspaceBytes = 0;  ///< What a context allocates at construction.
    Rank rank;

    /// A card by name, such as "h100", or by its memory, such as "24GiB" or "24GB", which both mean GiB and plan as for
    /// an RTX 4090 of that size. Throws std::invalid_argument, listing the names, on anything else.
    static DeviceSpec named(std::string_view name);
    /// Any other card.
    static DeviceSpec cuda(std::string name, int architecture, int multiprocessors, std::size_t memoryBytes);
};

}  // namespace keel
