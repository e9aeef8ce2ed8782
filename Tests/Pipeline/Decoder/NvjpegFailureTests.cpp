// nvJPEG's failures. The linker sends the loading of its library, and the finding of its functions, through here.

#include <dlfcn.h>
#include <nvjpeg.h>

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Decoding.h"
#include "Pipeline/Operators/Decoder/NvjpegDecoder.h"
#include "Support/Checks.h"
#include "Support/Faults.h"
#include "Support/Toolkit.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;
using namespace keel::test::decoding;

namespace {

/// While it lives, nvJPEG misbehaves in this way.
struct Mishap {
    static inline std::atomic<Mishap*> present;

    nvjpegStatus_t status = NVJPEG_STATUS_SUCCESS;
    std::atomic<int> callsLeft = 0;
    bool lasts = false;
    std::string_view missing;  ///< The start of the name of a library or a function.

    Mishap(nvjpegStatus_t status, int call, bool lasts) : status(status), callsLeft(call), lasts(lasts) {
        present = this;
    }
    explicit Mishap(std::string_view missing) : missing(missing) { present = this; }
    Mishap(const Mishap&) = delete;
    Mishap& operator=(const Mishap&) = delete;
    ~Mishap() { present = nullptr; }

    bool hasStruck() const { return callsLeft < 0; }

    static nvjpegStatus_t ofNextCall() {
        Mishap* const mishap = present;
        if (mishap == nullptr) return NVJPEG_STATUS_SUCCESS;
        const int left = mishap->callsLeft--;
        return left == 0 || (left < 0 && mishap->lasts) ? mishap->status : NVJPEG_STATUS_SUCCESS;
    }

    static bool hides(const char* name) {
        const Mishap* const mishap = present;
        return mishap != nullptr && !mishap->missing.empty() && name != nullptr &&
               std::string_view{name}.starts_with(mishap->missing);
    }
};

/// Stands in for a function that adds this many handles. No two of them have one type.
template <int Handles, class Function>
struct StandIn;

template <int Handles, class... Arguments>
struct StandIn<Handles, nvjpegStatus_t(Arguments...)> {
    static inline nvjpegStatus_t (*real)(Arguments...);

    static void* replacing(void* function) {
        real = reinterpret_cast<decltype(real)>(function);
        return reinterpret_cast<void*>(&call);
    }

    /// A call that makes no handle does its work before it fails, so that some of that is still in flight.
    static nvjpegStatus_t call(Arguments... arguments) {
        const nvjpegStatus_t failure = Handles < 0 ? NVJPEG_STATUS_SUCCESS : Mishap::ofNextCall();
        if (failure != NVJPEG_STATUS_SUCCESS && Handles > 0) return failure;
        const nvjpegStatus_t status = real(arguments...);
        if (status == NVJPEG_STATUS_SUCCESS) countLive(Handles);
        return failure != NVJPEG_STATUS_SUCCESS ? failure : status;
    }
};

Pipeline mixedDecoder(float hardwareLoad) {
    PipelineGraph graph;
    graph.output(
        graph.add("decoders__Image", {graph.input("files")}, {{"device", "mixed"}, {"hw_decoder_load", hardwareLoad}}));
    return {graph, {.batchSize = 2, .threads = 1, .async = false}};
}

void checkDecodes(Pipeline& pipeline) {
    const HostBatch files = HostBatch::ofFiles({fixture("420.jpg"), fixture("444.jpg")});
    pipeline.feed("files", files.view());
    pipeline.run();
    const HostBatch found = fetch(pipeline).front();
    const HostBatch expected = runOperator(Cpu::id, "decoders__Image", {files}).front();
    REQUIRE(found.shape == expected.shape);
    CHECK(largestDifference(found.bytes.data(), expected.bytes.data(), found.bytes.size()) <= nvjpegBound);
}

/// Returns whether the mishap struck. A lack of memory is reported, and the host may make up for any other failure.
bool decodeWith(nvjpegStatus_t status, int call, bool lasts, float hardwareLoad) {
    const bool lacksMemory = status == NVJPEG_STATUS_ALLOCATOR_FAILURE;
    std::optional<Mishap> mishap{std::in_place, status, call, lasts};
    std::optional<Pipeline> pipeline;
    try {
        checkDecodes(pipeline.emplace(mixedDecoder(hardwareLoad)));
        if (!mishap->hasStruck()) return false;
        CHECK_FALSE(lacksMemory);
    } catch (const std::runtime_error& error) {
        CHECK(lacksMemory == (dynamic_cast<const OutOfMemory*>(&error) != nullptr));
        CHECK_THAT(error.what(),
                   Catch::Matchers::ContainsSubstring(lacksMemory ? "(decoders__Image): nvJPEG ran out of memory while"
                                                                  : "(decoders__Image): nvJPEG failed while"));
    }
    mishap.reset();
    checkDecodes(pipeline ? *pipeline : pipeline.emplace(mixedDecoder(hardwareLoad)));
    return true;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker chooses these names.
extern "C" {
decltype(dlopen) __real_dlopen;
void* __wrap_dlopen(const char* path, int flags) {
    const bool isHidden = path != nullptr && Mishap::hides(std::filesystem::path{path}.filename().c_str());
    return __real_dlopen(isHidden ? "libabsent.so" : path, flags);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

void* keel::test::findInNvjpeg(const std::function<void*(const char*)>& find, const char* name) {
    void* const found = find(Mishap::hides(name) ? "absent" : name);
#define KEEL_STAND_IN(function, handles) \
    if (std::string_view{name} == #function) return StandIn<handles, decltype(function)>::replacing(found)
    KEEL_STAND_IN(nvjpegCreateExV2, 1);
    KEEL_STAND_IN(nvjpegDestroy, -1);
    KEEL_STAND_IN(nvjpegJpegStateCreate, 1);
    KEEL_STAND_IN(nvjpegJpegStateDestroy, -1);
    KEEL_STAND_IN(nvjpegJpegStreamCreate, 1);
    KEEL_STAND_IN(nvjpegJpegStreamDestroy, -1);
    KEEL_STAND_IN(nvjpegJpegStreamParseHeader, 0);
    KEEL_STAND_IN(nvjpegDecodeBatchedSupported, 0);
    KEEL_STAND_IN(nvjpegDecodeBatchedInitialize, 0);
    KEEL_STAND_IN(nvjpegDecodeBatched, 0);
#undef KEEL_STAND_IN
    return found;
}

TEST_CASE("A batch is not shared so that nvJPEG's CUDA back end leaves it to the host", "[pipeline][decoder]") {
    using pipeline::NvjpegDecoder;
    // nvjpeg.h promises the GPU to a call of more than 50 images.
    for (std::size_t images = 51; images <= 256; ++images) {
        CHECK(images / NvjpegDecoder::lanesFor(NVJPEG_BACKEND_GPU_HYBRID, images) > 50);
    }
    CHECK(NvjpegDecoder::lanesFor(NVJPEG_BACKEND_GPU_HYBRID, 0) == 0);
    CHECK(NvjpegDecoder::lanesFor(NVJPEG_BACKEND_GPU_HYBRID, 50) == 2);
    CHECK(NvjpegDecoder::lanesFor(NVJPEG_BACKEND_GPU_HYBRID, 102) == 2);
    CHECK(NvjpegDecoder::lanesFor(NVJPEG_BACKEND_HARDWARE, 64) == 2);
}

TEST_CASE("Any failure of nvJPEG is survived", "[sweep][decoder][cuda]") {
    contextOn(Cuda::id);
    // The hardware is slow to start, so it has one sweep.
    const auto [status, lasts, hardwareLoad] =
        GENERATE(table<nvjpegStatus_t, bool, float>({{NVJPEG_STATUS_EXECUTION_FAILED, false, 0.F},
                                                     {NVJPEG_STATUS_EXECUTION_FAILED, true, 0.F},
                                                     {NVJPEG_STATUS_ALLOCATOR_FAILURE, false, 0.F},
                                                     {NVJPEG_STATUS_EXECUTION_FAILED, false, 1.F}}));
    REQUIRE_FALSE(decodeWith(status, INT32_MAX, lasts, hardwareLoad));
    const std::int64_t resources = liveResources();
    for (int call = 0;; ++call) {
        CAPTURE(status, lasts, hardwareLoad, call);
        const bool struck = decodeWith(status, call, lasts, hardwareLoad);
        REQUIRE(liveResources() == resources);
        if (struck) continue;
        CHECK(call >= 9);
        return;
    }
}

TEST_CASE("JPEG engines that lack memory are not taken for absent", "[sweep][decoder][cuda]") {
    contextOn(Cuda::id);
    const Mishap mishap{NVJPEG_STATUS_ALLOCATOR_FAILURE, 0, false};
    CHECK_REFUSED(mixedDecoder(1), OutOfMemory, "nvJPEG ran out of memory while starting");
}

TEST_CASE("An nvJPEG that is absent or too old is named, and looked for again", "[sweep][decoder][cuda]") {
    contextOn(Cuda::id);
    for (const auto& [missing, words] : {std::pair{"libnvjpeg", "needs nvJPEG, which is part of the CUDA toolkit"},
                                         {"nvjpegCreateExV2", "the installed nvJPEG is too old"}}) {
        const Mishap mishap{missing};
        CHECK_REFUSED(mixedDecoder(1), std::runtime_error, words);
    }
    Pipeline pipeline = mixedDecoder(0);
    checkDecodes(pipeline);
}
