#include "Formats/Shards.h"

#include <algorithm>
#include <string>

#include "Common/Format.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonDocument.h"
#include "Formats/Support/Text.h"

namespace keel::formats {
namespace {

namespace fs = std::filesystem;

/// The format allows no gaps, so a tensor that would leave the next one unaligned waits for the end of the file.
bool comesLast(const TensorEntry& entry) {
    return entry.bytes % 8 != 0;
}

void writeShard(const fs::path& path, std::span<const TensorGroup> groups) {
    struct Held {
        const TensorEntry* entry;
        std::vector<std::byte> bytes;
    };
    const auto widestFirst = [](const TensorEntry* entry) { return -static_cast<int>(sizeOf(entry->type.value())); };
    std::vector<TensorEntry> entries;
    std::vector<const TensorEntry*> lastEntries;
    for (const TensorGroup& group : groups) {
        for (const TensorEntry& entry : group.entries)
            comesLast(entry) ? lastEntries.push_back(&entry) : entries.push_back(entry);
    }
    std::ranges::stable_sort(lastEntries, {}, widestFirst);
    for (const TensorEntry* const entry : lastEntries) entries.push_back(*entry);
    PendingFile file{path};
    writeSafeTensorsHeader(file, entries);

    std::vector<Held> last;
    for (const TensorGroup& group : groups) {
        std::vector<std::vector<std::byte>> held(group.entries.size());
        group.make([&](std::size_t entry, std::span<const std::byte> bytes) {
            if (entry == 0 && !comesLast(group.entries.front())) return file.append(bytes);
            held[entry].insert(held[entry].end(), bytes.begin(), bytes.end());
        });
        for (std::size_t i = 0; i < held.size(); ++i)
            comesLast(group.entries[i]) ? last.push_back({&group.entries[i], std::move(held[i])})
                                        : file.append(held[i]);
    }
    std::ranges::stable_sort(last, {}, [&](const Held& tensor) { return widestFirst(tensor.entry); });
    for (const Held& tensor : last) file.append(tensor.bytes);
    file.commit();
}

}  // namespace

void writeShards(const fs::path& folder, std::span<const TensorGroup> groups, std::uint64_t shardBytes) {
    std::vector<std::span<const TensorGroup>> shards;
    std::uint64_t total = 0;
    std::uint64_t inShard = 0;
    for (const TensorGroup& group : groups) {
        std::uint64_t bytes = 0;
        for (const TensorEntry& entry : group.entries) bytes += entry.bytes;
        if (shards.empty() || inShard + bytes > shardBytes) {
            shards.emplace_back(&group, 0);
            inShard = 0;
        }
        shards.back() = {shards.back().data(), shards.back().size() + 1};
        inShard += bytes;
        total += bytes;
    }
    if (shards.size() <= 1) return writeShard(folder / "model.safetensors", groups);

    JsonDocument index{.root = {{"metadata", {{"total_size", total}}}}};
    for (std::size_t i = 0; i < shards.size(); ++i) {
        const std::string name = formatted("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
        writeShard(folder / name, shards[i]);
        for (const TensorGroup& group : shards[i]) {
            for (const TensorEntry& entry : group.entries) index.root["weight_map"][entry.name] = name;
        }
    }
    writeText(folder / "model.safetensors.index.json", index.root.dump(2) + "\n");
}

}  // namespace keel::formats
