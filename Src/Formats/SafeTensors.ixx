module;

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

export module Keel.Formats:SafeTensors;

import Keel.Compute;

export namespace keel {

/// Weights in the safetensors format. Opening checks every header; data is read only when asked for. Copies share
/// the open files.
class SafeTensors : public WeightSource {
public:
    /// Opens a .safetensors file, an index of shards, or a folder that holds model.safetensors or, failing that,
    /// model.safetensors.index.json. Other files in the folder are never read.
    explicit SafeTensors(const std::filesystem::path& path);

    /// Writes every tensor of the source into one file, a few megabytes at a time. The file appears whole or not at
    /// all, in place of any that was there, which may be the source itself.
    static void write(const std::filesystem::path& path, const WeightSource& source);

    /// The path of the file or index.
    std::string origin() const override;
    /// In sorted order.
    std::vector<std::string> names() const override;
    bool contains(std::string_view name) const override;
    StoredTensor describe(std::string_view name) const override;
    /// Throws std::out_of_range if the bytes asked for run past the end of the tensor.
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override;

private:
    struct Contents;
    std::shared_ptr<const Contents> contents_;
};

}  // namespace keel
