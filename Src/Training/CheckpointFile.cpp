module;

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Formats/SafeTensorsHeader.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"
#include "Training/Checksum.h"

module Keel.Training;

import Keel.Compute;
import Keel.Formats;
import :CheckpointFile;

namespace keel {
namespace {

// The versions differ only in their checksum of the frozen weights. Version 1's covered just the start of each.
constexpr std::int64_t usualVersion = 2;
constexpr std::int64_t storedFormVersion = 3;
constexpr std::string_view manifestName = "keel.manifest";
constexpr std::string_view notesName = "keel.notes";
constexpr std::string_view checksumName = "keel.checksum";

constexpr std::size_t pieceBytes = std::size_t{8} << 20;
constexpr std::size_t manifestLimit = std::size_t{1} << 20;

bool isBookkeeping(std::string_view name) {
    return name == manifestName || name == notesName || name == checksumName;
}

std::size_t bytesOf(const StoredTensor& tensor) {
    return TensorView{nullptr, tensor.type, tensor.shape}.bytes();
}

/// A file's checksum is the sum of its tensors', so their order does not count.
Checksum startChecksum(std::string_view name, const StoredTensor& tensor) {
    return Checksum{}.add(name).add(toString(tensor.type)).add(std::as_bytes(tensor.shape.extents()));
}

/// Reads a tensor a piece at a time, and copies it to `file` if there is one.
std::uint64_t checksumOf(const WeightSource& source, const std::string& name, std::vector<std::byte>& buffer,
                         formats::PendingFile* file = nullptr) {
    const StoredTensor tensor = source.describe(name);
    const std::size_t bytes = bytesOf(tensor);
    buffer.resize(std::max(buffer.size(), std::min(bytes, pieceBytes)));
    Checksum checksum = startChecksum(name, tensor);
    for (std::size_t offset = 0; offset < bytes; offset += pieceBytes) {
        const auto piece = std::span{buffer}.first(std::min(pieceBytes, bytes - offset));
        source.read(name, offset, piece);
        checksum.add(piece);
        if (file != nullptr) file->append(piece);
    }
    return checksum.value();
}

formats::TensorEntry entryOf(std::string_view name, const StoredTensor& tensor) {
    return {.name = std::string{name},
            .type = tensor.type,
            .extents = {tensor.shape.extents().begin(), tensor.shape.extents().end()},
            .bytes = bytesOf(tensor)};
}

StoredTensor asTensor(std::string_view text) {
    return {DType::U8, {std::ssize(text)}};
}

std::string readText(const CheckpointContents& from, std::string_view name, std::size_t limit = SIZE_MAX) {
    if (!from.file.contains(name)) from.fail(formatted("is damaged: it has no '{}'", name));
    const std::size_t bytes = bytesOf(from.file.describe(name));
    if (bytes > limit) from.fail(formatted("is damaged: '{}' has {} bytes", name, bytes));
    std::string text(bytes, '\0');
    from.file.read(name, 0, std::as_writable_bytes(std::span{text}));
    return text;
}

void requireIntact(const CheckpointContents& contents) {
    std::vector<std::byte> buffer;
    std::uint64_t sum = 0;
    for (const std::string& name : contents.file.names()) {
        if (name != checksumName) sum += checksumOf(contents.file, name, buffer);
    }
    const std::string stated = readText(contents, checksumName, sizeof sum);
    if (!std::ranges::equal(std::as_bytes(std::span{stated}), std::as_bytes(std::span{&sum, 1}))) {
        contents.fail("is damaged: its contents do not match its checksum");
    }
}

SafeTensors openFile(const std::filesystem::path& path) try {
    if (formats::isFolder(path)) formats::fail(path, "is a folder, and a checkpoint is one file");
    return SafeTensors{path};
} catch (const std::runtime_error& error) {
    // The advice for a model's weights is of no use here.
    const std::string message = error.what();
    throw std::runtime_error(message.substr(0, message.rfind("; download it again")));
}

CheckpointContents readCheckpoint(const std::filesystem::path& path) {
    CheckpointContents contents{openFile(path)};
    if (!contents.file.contains(manifestName)) {
        contents.fail(formatted("is not a training checkpoint: it has no '{}'", manifestName));
    }
    // A newer version may be summed in another way, so it is named before any damage is.
    const JsonValue manifest = formats::parseJson(readText(contents, manifestName, manifestLimit), path);
    contents.version = manifest["version"].integer(1, INT32_MAX);
    if (contents.version > storedFormVersion) {
        contents.fail(formatted("is a checkpoint of version {}, and this Keel reads up to version {}", contents.version,
                                storedFormVersion));
    }
    requireIntact(contents);
    contents.run = {std::string{manifest["optimizer"].text()}, manifest["seed"].bits(), manifest["frozen"].bits(),
                    contents.version == storedFormVersion};
    contents.steps = manifest["steps"].integer(0, std::int64_t{1} << 53);
    contents.notes = readText(contents, notesName);
    return contents;
}

}  // namespace

void writeCheckpoint(const std::filesystem::path& path, const WeightSource& tensors, const RunIdentity& run,
                     std::int64_t steps, std::string_view notes) {
    const std::int64_t version = run.sumsStoredForm ? storedFormVersion : usualVersion;
    const std::string manifest =
        formatted(R"({{"version": {}, "steps": {}, "optimizer": "{}", "seed": {}, "frozen": {}}})", version, steps,
                  run.optimizer, run.seed, run.frozenWeights);
    const std::array<std::pair<std::string_view, std::string_view>, 2> texts{
        {{manifestName, manifest}, {notesName, notes}}};

    // With wide types first, every tensor is aligned.
    std::vector<std::string> names = tensors.names();
    std::ranges::stable_sort(names, std::greater{},
                             [&](const std::string& name) { return sizeOf(tensors.describe(name).type); });
    std::uint64_t sum = 0;
    std::vector<formats::TensorEntry> entries;
    entries.reserve(names.size() + texts.size() + 1);
    for (const std::string& name : names) entries.push_back(entryOf(name, tensors.describe(name)));
    for (const auto& [name, text] : texts) entries.push_back(entryOf(name, asTensor(text)));
    entries.push_back(entryOf(checksumName, {DType::U8, {sizeof sum}}));

    formats::PendingFile file{path};
    formats::writeSafeTensorsHeader(file, entries);
    std::vector<std::byte> buffer;
    for (const std::string& name : names) sum += checksumOf(tensors, name, buffer, &file);
    for (const auto& [name, text] : texts) {
        sum += startChecksum(name, asTensor(text)).add(text).value();
        file.append(std::as_bytes(std::span{text}));
    }
    file.append(std::as_bytes(std::span{&sum, 1}));
    file.commit();
}

void CheckpointContents::fail(const std::string& problem) const {
    formats::fail(file.origin(), problem);
}

void CheckpointContents::requireOptimizerAndSeedOf(const RunIdentity& other) const {
    if (run.optimizer != other.optimizer) {
        fail(formatted("is a checkpoint of the optimizer {}, and this run's is '{}'", formats::quote(run.optimizer),
                       other.optimizer));
    }
    if (run.seed != other.seed) {
        fail(formatted("is a checkpoint of a run with the seed {}, and this run's is {}", run.seed, other.seed));
    }
}

void CheckpointContents::requireTensorsOf(const std::vector<std::string>& wanted) const {
    for (const std::string& name : wanted) {
        if (!file.contains(name)) fail(formatted("is a checkpoint of another model: it lacks '{}'", name));
    }
    for (const std::string& name : file.names()) {
        if (isBookkeeping(name) || std::ranges::find(wanted, name) != wanted.end()) continue;
        fail(formatted("is a checkpoint of another model: it has {}, which this run does not train",
                       formats::quote(name)));
    }
}

void CheckpointContents::requireShape(const std::string& name, const TensorShape& shape) const {
    if (const TensorShape found = file.describe(name).shape; found != shape) {
        fail(formatted("is a checkpoint of another model: its '{}' is {}, and this run's is {}", name, toString(found),
                       toString(shape)));
    }
}

TrainingCheckpoint::TrainingCheckpoint(const std::filesystem::path& path)
    : contents_(std::make_shared<const CheckpointContents>(readCheckpoint(path))) {}

std::int64_t TrainingCheckpoint::steps() const noexcept {
    return contents_->steps;
}

const std::string& TrainingCheckpoint::notes() const noexcept {
    return contents_->notes;
}

}  // namespace keel
