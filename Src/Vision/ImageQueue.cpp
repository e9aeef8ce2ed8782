module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Formats/Support/File.h"
#include "Pipeline/Codecs/Image.h"

module Keel.Vision;

import :ImageQueue;

namespace keel::vision {
namespace {

/// A file is read whole before the decoder sees what it is, and a folder of images may hold a film.
constexpr std::uint64_t mostFileBytes = std::uint64_t{1} << 30;

/// One for the network, two for the pipeline, and one so that the images that fail do not make the others' smaller.
constexpr std::size_t batchesAhead = 4;

/// Nothing if the file is larger than the room.
std::optional<std::vector<std::byte>> readWithin(const std::filesystem::path& path, std::size_t room) {
    const formats::File file{path};
    const std::uint64_t bytes = file.size();
    if (bytes > mostFileBytes) {
        formats::fail(path, formatted("the limit is {} bytes in an image file, found {}", mostFileBytes, bytes));
    }
    if (bytes > room) return std::nullopt;
    std::vector<std::byte> contents(bytes);
    file.readAt(0, contents);
    return contents;
}

std::size_t pixelsOf(const std::string& name, Bytes encoded) try {
    const image::Header header =
        image::readHeader({reinterpret_cast<const std::uint8_t*>(encoded.data()), encoded.size()});
    return header.height * header.width;
} catch (const std::runtime_error& error) {
    formats::fail(name, error.what());
}

}  // namespace

ImageQueue::ImageQueue(ImageSource source, const BatchLimits& limits) : source_(std::move(source)), limits_(limits) {}

bool ImageQueue::admit() {
    if (hasEnded_ || entries_.size() >= batchesAhead * limits_.images) return false;
    std::optional<Image> image = source_();
    hasEnded_ = !image;
    if (hasEnded_) return false;
    entries_.push_back({.outcome = {first_ + entries_.size(), std::move(*image)}, .largestBatch = limits_.images});
    return true;
}

bool ImageQueue::tryToAdd(Entry& entry, ImageBatch& batch, const BatchLimits& limits) try {
    const auto hasRoom = [&] { return batch.pixelBytes + entry.pixelBytes <= limits.pixelBytes; };
    if (!hasRoom()) return false;
    const Image& image = entry.outcome.image;
    auto file = image.bytes ? std::vector<std::byte>{} : readWithin(image.name, limits.fileBytes - batch.fileBytes);
    if (!file) return false;
    const Bytes encoded = image.bytes.value_or(*file);
    entry.pixelBytes = pixelsOf(image.name, encoded) * limits.channels;
    if (!hasRoom()) return false;

    entry.progress = Progress::Taken;
    batch.indices.push_back(entry.outcome.index);
    batch.encoded.push_back(encoded);
    batch.fileBytes += file->size();
    batch.pixelBytes += entry.pixelBytes;
    batch.files.push_back(std::move(*file));
    return true;
} catch (const std::runtime_error& error) {
    finish(entry.outcome.index, std::make_exception_ptr(BatchError(error.what(), entry.outcome.index)));
    return true;
}

ImageBatch ImageQueue::takeBatch() {
    ImageBatch batch;
    std::size_t largest = limits_.images;
    for (std::size_t i = 0; batch.size() < largest && (i < entries_.size() || admit()); ++i) {
        Entry& entry = entries_[i];
        if (entry.progress != Progress::Waiting) continue;
        largest = std::min(largest, entry.largestBatch);
        if (batch.size() < largest && tryToAdd(entry, batch, limits_)) continue;
        if (batch.size() > 0) break;
        entry.progress = Progress::Oversized;
    }
    return batch;
}

std::optional<std::size_t> ImageQueue::firstOversized() const {
    const auto found = std::ranges::find(entries_, Progress::Oversized, &Entry::progress);
    return found != entries_.end() ? std::optional{found->outcome.index} : std::nullopt;
}

std::optional<ImageBatch> ImageQueue::takeOversized(std::size_t index, std::size_t fileBytes) {
    ImageBatch batch;
    const BatchLimits alone{.fileBytes = fileBytes, .pixelBytes = SIZE_MAX, .channels = limits_.channels};
    if (!tryToAdd(entryOf(index), batch, alone)) return std::nullopt;
    return batch;
}

void ImageQueue::finish(std::size_t index, std::exception_ptr failure) {
    entryOf(index).outcome.failure = std::move(failure);
    entryOf(index).progress = Progress::Finished;
}

void ImageQueue::succeed(std::size_t index, Classification classification) {
    entryOf(index).outcome.classification = std::move(classification);
    finish(index, nullptr);
}

void ImageQueue::succeed(std::size_t index, std::vector<float> embedding) {
    entryOf(index).outcome.embedding = std::move(embedding);
    finish(index, nullptr);
}

void ImageQueue::fail(std::size_t index, std::string_view problem) {
    const std::string message = formatted("{}: {}", entryOf(index).outcome.image.name, problem);
    finish(index, std::make_exception_ptr(BatchError(message, index)));
}

void ImageQueue::failForMemory(std::size_t index, const OutOfMemory& error) {
    const std::string message = formatted("{}: {}", entryOf(index).outcome.image.name, error.what());
    finish(index, std::make_exception_ptr(OutOfMemory(message, error.wantedBytes(), error.freeBytes())));
}

void ImageQueue::retry(std::span<const std::size_t> batch) {
    for (const std::size_t index : batch) {
        Entry& entry = entryOf(index);
        if (entry.progress == Progress::Finished) continue;
        entry.progress = batch.size() > 1 ? Progress::Waiting : Progress::Oversized;
        entry.largestBatch = (batch.size() + 1) / 2;
    }
}

std::optional<Outcome> ImageQueue::takeOutcome() {
    if (entries_.empty() || entries_.front().progress != Progress::Finished) return std::nullopt;
    Outcome outcome = std::move(entries_.front().outcome);
    entries_.pop_front();
    ++first_;
    return outcome;
}

}  // namespace keel::vision
