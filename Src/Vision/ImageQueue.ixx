/// The images of one call, from their files to their outcomes.
module;

#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module Keel.Vision:ImageQueue;

import Keel.Models;

namespace keel::vision {

using Bytes = std::span<const std::byte>;

struct Image {
    std::string name;
    std::optional<Bytes> bytes;  ///< Without these, the name is a file's.
};

/// Gives nothing at the end.
using ImageSource = std::function<std::optional<Image>()>;

struct Outcome {
    std::size_t index = 0;
    Image image;
    std::optional<Classification> classification;
    std::vector<float> embedding;
    std::exception_ptr failure;  ///< BatchError or OutOfMemory.
};

/// Images that go through a pipeline together.
struct ImageBatch {
    std::vector<std::size_t> indices;
    std::vector<Bytes> encoded;
    std::vector<std::vector<std::byte>> files;  ///< Where those bytes are, unless they are the caller's.
    std::size_t fileBytes = 0;
    std::size_t pixelBytes = 0;

    std::size_t size() const noexcept { return indices.size(); }
};

/// The most that a batch may have.
struct BatchLimits {
    std::size_t images = 1;
    std::size_t fileBytes = 0;
    std::size_t pixelBytes = 0;  ///< Once they are decoded.
    int channels = 3;
};

/// Deals images into batches, and puts their outcomes back in order. It holds only a few batches' worth of them.
class ImageQueue {
public:
    ImageQueue(ImageSource source, const BatchLimits& limits);

    /// Reads the first images that are waiting, as many as fit. Empty if none can go until others are finished.
    ImageBatch takeBatch();
    /// The first image that fits in no batch, and must have all the memory to itself.
    std::optional<std::size_t> firstOversized() const;
    /// Reads that image. Nothing if its file has more bytes than these, and empty if it has failed.
    std::optional<ImageBatch> takeOversized(std::size_t index, std::size_t fileBytes);

    void succeed(std::size_t index, Classification classification);
    void succeed(std::size_t index, std::vector<float> embedding);
    void fail(std::size_t index, std::string_view problem);
    void failForMemory(std::size_t index, const OutOfMemory& error);
    /// Makes the unfinished images of a failed batch wait again, for batches of half the size. So none is decoded more
    /// than a few times, however many others are bad. One that was alone is oversized.
    void retry(std::span<const std::size_t> batch);

    /// That of the earliest image, if it is finished.
    std::optional<Outcome> takeOutcome();
    bool isDone() const noexcept { return hasEnded_ && entries_.empty(); }

private:
    enum class Progress : std::uint8_t { Waiting, Taken, Oversized, Finished };

    struct Entry {
        Outcome outcome;
        Progress progress = Progress::Waiting;
        std::size_t largestBatch = 0;
        std::size_t pixelBytes = 0;  ///< Zero until its header has been read.
    };

    Entry& entryOf(std::size_t index) { return entries_[index - first_]; }
    /// Returns whether there was room for another image, and the source had one.
    bool admit();
    /// Returns false if there is no room. Otherwise the image is in the batch, or has failed.
    bool tryToAdd(Entry& entry, ImageBatch& batch, const BatchLimits& limits);
    void finish(std::size_t index, std::exception_ptr failure);

    ImageSource source_;
    BatchLimits limits_;
    std::deque<Entry> entries_;
    std::size_t first_ = 0;  ///< The index of the first entry.
    bool hasEnded_ = false;
};

}  // namespace keel::vision
