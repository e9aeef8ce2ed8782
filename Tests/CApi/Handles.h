/// Owners and checks for keel.h.
#pragma once

#include <keel.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "Support/Checks.h"

#define REQUIRE_OK(call)                  \
    do {                                  \
        const KeelStatus status = (call); \
        CAPTURE(keelLastError());         \
        REQUIRE(status == KEEL_OK);       \
    } while (false)

/// The call gives this status, and a message that holds these words.
#define CHECK_FAILS(call, status, words)                                        \
    do {                                                                        \
        CHECK((call) == (status));                                              \
        CHECK_THAT(keelLastError(), Catch::Matchers::ContainsSubstring(words)); \
    } while (false)

namespace keel::test {

template <class T, void (*Destroy)(T*)>
class Handle {
public:
    Handle() = default;
    Handle(const Handle&) = delete;
    Handle& operator=(const Handle&) = delete;
    ~Handle() { reset(); }

    operator T*() const { return handle_; }  // NOLINT(google-explicit-constructor)
    /// Destroys what it holds, and gives the place for a successor.
    T** reset() {
        Destroy(handle_);
        return &(handle_ = nullptr);
    }

private:
    T* handle_ = nullptr;
};

using GraphHandle = Handle<KeelGraph, keelGraphDestroy>;
using PipelineHandle = Handle<KeelPipeline, keelPipelineDestroy>;
using OutputsHandle = Handle<KeelOutputs, keelOutputsRelease>;

/// An array that the API has allocated.
template <class T>
struct Returned {
    T* data = nullptr;
    std::size_t size = 0;

    Returned() = default;
    Returned(const Returned&) = delete;
    Returned& operator=(const Returned&) = delete;
    ~Returned() { keelFree(data); }

    std::string text() const { return {static_cast<const char*>(data), size}; }
    auto list() const { return std::vector(data, data + size); }
};

/// Casts the input "x" to fp32 in the operator "cast". A batch has up to two samples.
inline void makeCast(PipelineHandle& pipeline, KeelPipelineOptions options = KEEL_INIT(KeelPipelineOptions),
                     KeelPlace place = KEEL_HOST) {
    GraphHandle graph;
    const char* const input = "x";
    const std::int64_t type = KEEL_FP32;
    REQUIRE_OK(keelGraphCreate(graph.reset()));
    REQUIRE_OK(keelGraphAddOperator(graph, input, "ExternalSource", nullptr, nullptr, 0, 1));
    REQUIRE_OK(keelGraphAddOperator(graph, "cast", "Cast", place == KEEL_GPU ? "gpu" : "cpu", &input, 1, 1));
    REQUIRE_OK(keelGraphSetIntegers(graph, "cast", "dtype", &type, 1));
    REQUIRE_OK(keelGraphAddOutput(graph, "cast", place));
    options.batchSize = 2;
    REQUIRE_OK(keelPipelineCreate(graph, &options, pipeline.reset()));
}

/// Rows of int32, back to back.
inline KeelBatch rowsOf(const void* data, const std::vector<std::int64_t>& lengths) {
    return {.size = sizeof(KeelBatch),
            .type = KEEL_INT32,
            .samples = lengths.size(),
            .rank = 1,
            .shapes = lengths.data(),
            .data = data};
}

}  // namespace keel::test
