module;

#include <cstddef>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Formats/SafeTensorsHeader.h"
#include "Formats/Support/Advice.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"

module Keel.Formats;

import Keel.Compute;

namespace keel {
namespace {

namespace fs = std::filesystem;
using namespace formats;

fs::path findWeights(const fs::path& folder) {
    for (const char* const name : {"model.safetensors", "model.safetensors.index.json"}) {
        if (isListed(folder / name)) return folder / name;
    }
    fail(folder, "has neither model.safetensors nor model.safetensors.index.json" + adviceOnWeights(folder));
}

}  // namespace

struct SafeTensors::Contents {
    struct Tensor {
        const File* file;
        TensorEntry entry;
    };

    explicit Contents(fs::path fileOrIndex) : origin(std::move(fileOrIndex)) {
        if (origin.extension() == ".json") {
            openShards(readJson(origin)["weight_map"]);
        } else {
            const File& file = files.emplace_back(origin);
            for (const TensorEntry& entry : readSafeTensorsHeader(file)) tensors[entry.name] = {&file, entry};
        }
    }

    /// As in transformers, the index says which files to open and their headers say what is in them.
    void openShards(const JsonValue& index) {
        const auto listed = index.members();
        std::set<std::string_view> shards;
        for (const auto& [name, shard] : listed) {
            const std::string_view file = shard.text();
            if (file.empty() || file.find('/') != std::string_view::npos) shard.expected("a file beside the index");
            shards.insert(file);
        }
        for (const std::string_view shard : shards) {
            const fs::path path = origin.parent_path() / shard;
            if (!isListed(path)) fail(origin, "lists the shard " + quote(shard) + ", which is missing; download it");
            const File& file = files.emplace_back(path);
            for (const TensorEntry& entry : readSafeTensorsHeader(file)) {
                const auto [known, isNew] = tensors.try_emplace(entry.name, Tensor{&file, entry});
                if (isNew) continue;
                if (!index[entry.name].exists()) {
                    fail(origin, "does not say which shard's copy of tensor " + quote(entry.name) + " to use");
                }
                if (index[entry.name].text() == shard) known->second = {&file, entry};
            }
        }
        for (const auto& [name, shard] : listed) {
            if (!tensors.contains(name)) {
                fail(origin, "lists tensor " + quote(name) + " in " + quote(shard.text()) + ", but no shard has it");
            }
        }
    }

    const Tensor& find(std::string_view name) const {
        const auto tensor = tensors.find(name);
        if (tensor == tensors.end()) fail(origin, "has no tensor " + quote(name));
        return tensor->second;
    }

    fs::path origin;
    std::deque<File> files;
    std::map<std::string, Tensor, std::less<>> tensors;
};

SafeTensors::SafeTensors(const fs::path& path)
    : contents_(std::make_shared<Contents>(isFolder(path) ? findWeights(path) : path)) {}

std::string SafeTensors::origin() const {
    return contents_->origin.string();
}

std::vector<std::string> SafeTensors::names() const {
    std::vector<std::string> names;
    names.reserve(contents_->tensors.size());
    for (const auto& [name, tensor] : contents_->tensors) names.push_back(name);
    return names;
}

bool SafeTensors::contains(std::string_view name) const {
    return contents_->tensors.contains(name);
}

StoredTensor SafeTensors::describe(std::string_view name) const {
    const auto& [file, entry] = contents_->find(name);
    if (!entry.type) {
        fail(file->path(),
             "tensor " + quote(name) + " is of type " + std::string{entry.typeName} + ", which Keel does not support");
    }
    if (std::ssize(entry.extents) > TensorShape::maxRank) {
        fail(file->path(), "tensor " + quote(name) + " has " + std::to_string(entry.extents.size()) +
                               " axes, and the limit is " + std::to_string(TensorShape::maxRank));
    }
    const ByteFormat byteFormat = entry.typeName == e4m3TypeName   ? ByteFormat::E4M3
                                  : entry.typeName == e8m0TypeName ? ByteFormat::E8M0
                                                                   : ByteFormat::Integer;
    try {
        return {*entry.type, TensorShape{std::span{entry.extents}}, byteFormat};
    } catch (const std::invalid_argument& error) {
        fail(file->path(), "tensor " + quote(name) + ": " + error.what());
    }
}

void SafeTensors::read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const {
    const auto& [file, entry] = contents_->find(name);
    if (offset > entry.bytes || bytes.size() > entry.bytes - offset) {
        throw std::out_of_range("cannot read " + std::to_string(bytes.size()) + " bytes at offset " +
                                std::to_string(offset) + " of tensor " + quote(name) + ", which has " +
                                std::to_string(entry.bytes));
    }
    file->readAt(entry.offset + offset, bytes);
}

}  // namespace keel
