/// What is behind a tensor list's handle, or a tensor's. Include it after every standard header.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "CApi/Dali/Newer/Placement.h"

// This imports, so it comes last.
#include "CApi/Dali/Newer/Results.h"

namespace keel::capi {

/// The type and the shapes of some samples, as a C caller gives them.
struct ForeignShapes {
    int samples = 0;
    int rank = 0;
    const std::int64_t* extents = nullptr;
    daliDataType_t type = DALI_NO_TYPE;
    const char* layout = nullptr;  ///< Null keeps the present one, if it fits.
};

/// Samples in memory of their own, of the caller's, or of a pipeline's. A tensor is one sample. A change that throws
/// leaves them as they were.
class Samples {
public:
    explicit Samples(daliBufferPlacement_t placement) : placement_(checked(placement)) {}

    /// What a new tensor is: no type, and an axis with no elements.
    void makeEmptySample() {
        data_ = {.rank = 1, .extents = {0}, .starts = {0, 0}, .addresses = {nullptr}, .sources = {""}};
    }
    void resize(const ForeignShapes& shapes);
    /// Null offsets put the samples back to back.
    void attachBuffer(const ForeignShapes& shapes, void* data, const std::ptrdiff_t* offsets, daliDeleter_t deleter);
    void attachSamples(const ForeignShapes& shapes, const daliTensorDesc_t* descriptions,
                       const daliDeleter_t* deleters);
    /// Refers to an output that is ready in this stream's order.
    void attachOutput(const std::shared_ptr<const PipelineOutputs>& outputs, std::size_t output, Stream stream);
    /// Refers to all of a list as one sample.
    void attachWhole(const Samples& list);

    const daliBufferPlacement_t& placement() const noexcept { return placement_; }
    int count() const noexcept { return static_cast<int>(data_.addresses.size()); }
    int rank() const noexcept { return data_.rank; }
    const std::int64_t* extents() const noexcept { return data_.extents.data(); }
    daliDataType_t type() const noexcept { return data_.type; }
    std::size_t bytes() const noexcept { return data_.starts.back(); }
    daliTensorDesc_t describe(int sample) const;
    ForeignBatch asBatch() const noexcept;

    const char* layout() const noexcept { return nullIfEmpty(data_.layout); }
    void setLayout(const char* layout);
    const char* source(int sample) const { return nullIfEmpty(entryOf(data_.sources, sample, "sample")); }
    void setSource(int sample, const char* source);

    Stream stream() const noexcept { return *stream_; }
    void setStream(Stream stream, bool synchronizes);
    cudaEvent_t readyEvent() const noexcept { return ready_.get(); }
    cudaEvent_t ensureReadyEvent();

    /// Returns how to copy from here, once the copy's stream, or else the host, has waited for the ready event.
    CopyOptions prepareCopy(Stream stream, bool waits) const;
    void copyTo(void* to, const daliBufferPlacement_t& placement, Stream stream, bool waits) const;

    std::atomic<int> references{1};

private:
    struct Data {
        daliDataType_t type = DALI_NO_TYPE;
        int rank = 0;
        std::vector<std::int64_t> extents;
        std::string layout;
        std::vector<std::size_t> starts{0};  ///< Each sample's offset if all were back to back, and then their end.
        std::vector<void*> addresses;
        std::vector<std::string> sources;

        std::vector<std::shared_ptr<void>> owners;
        std::size_t capacity = 0;  ///< Of the one owner, if it was allocated here.
        std::shared_ptr<const PipelineOutputs> outputs;
        std::size_t output = 0;

        void placeAt(void* data);
    };

    /// With no memory yet.
    Data shaped(const ForeignShapes& shapes) const;
    std::shared_ptr<void> ownerOf(void* data, daliDeleter_t deleter) const;

    daliBufferPlacement_t placement_;
    std::shared_ptr<Stream> stream_ = std::make_shared<Stream>();  ///< Deleters are told of it when they run.
    std::shared_ptr<CUevent_st> ready_;
    Data data_;
};

}  // namespace keel::capi

struct DaliTensorList : keel::capi::Samples {
    using Samples::Samples;
};

struct DaliTensor : keel::capi::Samples {
    using Samples::Samples;
};
