/// Writing a model's folder.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string_view>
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

/// The file appears whole or not at all.
void writeText(const std::filesystem::path& path, std::string_view text);

/// Copies a model's tokenizer, settings, licence and so on, with its templates and its sentence-transformers modules.
/// It leaves out config.json, hidden files, and the weights in any form.
void copyAllButWeights(const std::filesystem::path& from, const std::filesystem::path& to);

/// A folder that is filled under another name, and takes its own only once it is whole and on the disk.
class PendingFolder {
public:
    /// Fails if anything has that name.
    explicit PendingFolder(const std::filesystem::path& path);
    PendingFolder(const PendingFolder&) = delete;
    PendingFolder& operator=(const PendingFolder&) = delete;
    /// Leaves no trace, unless commit() has succeeded.
    ~PendingFolder();

    /// Where its files go meanwhile.
    const std::filesystem::path& temporary() const noexcept { return temporary_; }
    void commit();

private:
    void requireNew() const;

    std::filesystem::path path_;
    std::filesystem::path temporary_;
};

}  // namespace keel::formats
