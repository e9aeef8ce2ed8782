#include "Formats/Shards.h"

#include <algorithm>
#include <array>
#include <random>
#include <set>
#include <stdexcept>
#include <string>
#include <system_error>

#include "Common/Format.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonDocument.h"
#include "Formats/Support/JsonFile.h"
#include "Formats/Support/OpenFolder.h"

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

bool isHidden(const fs::path& file) {
    return file.filename().string().starts_with('.');
}

bool holdsWeights(const fs::path& file) {
    constexpr std::array extensions{".bin",       ".checkpoint", ".ckpt",    ".distcp", ".gguf",        ".h5",
                                    ".keras",     ".llamafile",  ".msgpack", ".nemo",   ".npz",         ".onnx",
                                    ".onnx_data", ".ot",         ".pt",      ".pth",    ".safetensors", ".tflite"};
    return file.string().ends_with(".index.json") || std::ranges::count(extensions, file.extension()) > 0;
}

/// A link becomes a file of its own, since those in the Hugging Face cache are relative.
void copyFile(const fs::path& from, const fs::path& to) {
    if (std::error_code ignored; is_other(from, ignored)) return;
    const File original{from};
    PendingFile copy{to};
    for (std::string piece; original.appendTo(piece, std::size_t{1} << 20) > 0; piece.clear())
        copy.append(std::as_bytes(std::span{piece}));
    copy.commit();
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

void writeText(const fs::path& path, std::string_view text) {
    PendingFile file{path};
    file.append(std::as_bytes(std::span{text}));
    file.commit();
}

void copyAllButWeights(const fs::path& from, const fs::path& to) {
    // Any other folder within holds the model in another form, such as ONNX.
    std::set<fs::path> folders{"additional_chat_templates"};
    if (isListed(from / "modules.json")) {
        for (const JsonValue& module : readJson(from / "modules.json").elements())
            folders.emplace(module.optional("path").text(""));
    }
    for (const fs::directory_entry& entry : listFolder(from)) {
        const fs::path name = entry.path().filename();
        if (!isFolder(entry)) {
            // With training.json, the copy would pass for a run that a resume may write over.
            if (isHidden(name) || holdsWeights(name) || name == "config.json" || name == "training.json") continue;
            copyFile(entry, to / name);
        } else if (folders.contains(name)) {
            makeFolders(to / name);
            for (const fs::directory_entry& inner : listFolder(entry)) {
                if (!isFolder(inner) && !isHidden(inner)) copyFile(inner, to / name / inner.path().filename());
            }
        }
    }
}

PendingFolder::PendingFolder(const fs::path& path) : path_(path.has_filename() ? path : path.parent_path()) {
    if (path_.empty()) throw std::invalid_argument("the output folder has no name");
    requireNew();
    const fs::path parent = path_.has_parent_path() ? path_.parent_path() : ".";
    makeFolders(parent);
    fs::path temporary = parent / (".keel-" + std::to_string(std::random_device{}()) + ".partial");
    if (std::error_code error; !create_directory(temporary, error)) fail(path_, "cannot be made: " + error.message());
    temporary_ = std::move(temporary);
}

PendingFolder::~PendingFolder() {
    if (std::error_code ignored; !temporary_.empty()) remove_all(temporary_, ignored);
}

void PendingFolder::requireNew() const {
    if (isListed(path_)) fail(path_, "exists already; name a new folder");
}

void PendingFolder::commit() {
    const OpenFolder parent{path_};
    requireNew();
    std::error_code error;
    rename(temporary_, path_, error);
    if (error) fail(path_, "cannot be written: " + error.message());
    temporary_.clear();
    parent.sync();
}

}  // namespace keel::formats
