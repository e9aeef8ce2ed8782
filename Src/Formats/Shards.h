/// Writing weights as they are made, a few at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "Formats/SafeTensorsHeader.h"

namespace keel::formats {

/// Tensors that are made together. Only the first may be large, since the others are held until it is done.
struct TensorGroup {
    /// Takes the next bytes of one of the entries.
    using Append = std::function<void(std::size_t entry, std::span<const std::byte> bytes)>;

    std::vector<TensorEntry> entries;
    std::function<void(const Append& append)> make;
};

/// Writes model.safetensors, or shards of up to `shardBytes` and their index. No group is split.
void writeShards(const std::filesystem::path& folder, std::span<const TensorGroup> groups, std::uint64_t shardBytes);

}  // namespace keel::formats
