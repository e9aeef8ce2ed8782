// Creating and deleting pipelines.

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <utility>

#include "CApi/Dali/Session.h"

using namespace keel;
using namespace keel::capi;

namespace {

/// A handle is a number that is never given again, so a stale one is always caught.
struct Handles {
    std::mutex mutex;
    std::map<const DALIPipeline*, std::shared_ptr<Session>> live;
    std::uintptr_t last = 0;
};

/// Never destroyed, because a caller's own global may delete its pipeline at exit.
Handles& handles() {
    static Handles* const all = new Handles;
    return *all;
}

SerializedPipeline parse(const char* bytes, int length) {
    if (length < 0) throw std::invalid_argument(formatted("expected a length of zero or more, found {}", length));
    return parsePipeline(bytesOf(bytes, length, "bytes"));
}

void create(daliPipelineHandle* handle, SerializedPipeline stored, bool reportsMemory) {
    required(handle, "handle");
    auto session = std::make_shared<Session>(std::move(stored), reportsMemory);
    const std::scoped_lock lock{handles().mutex};
    *handle = reinterpret_cast<daliPipelineHandle>(++handles().last);
    handles().live.emplace(*handle, std::move(session));
}

struct Overrides {
    int batchSize;
    int threads;
    int device;
    bool async;
    bool separated;
    int depth;
    int cpuDepth;
    int gpuDepth;
    bool reportsMemory;
};

void create(const char* function, daliPipelineHandle* handle, const char* bytes, int length, const Overrides& given) {
    asDali(function, [&] {
        SerializedPipeline stored = parse(bytes, length);
        PipelineOptions& options = stored.options;
        if (given.threads == 0) throw std::invalid_argument("a pipeline needs one thread or more, not 0");
        if (given.batchSize >= 0) options.batchSize = given.batchSize;
        if (given.threads >= 0) options.threads = given.threads;
        if (given.device >= 0) options.device = DeviceId::cuda(given.device);
        options.async = given.async;
        options.depth = given.separated ? given.gpuDepth : given.depth;
        options.hostDepth = given.separated ? std::optional{given.cpuDepth} : std::nullopt;
        create(handle, std::move(stored), given.reportsMemory);
    });
}

}  // namespace

std::shared_ptr<Session> keel::capi::sessionOf(const daliPipelineHandle* handle) {
    const std::scoped_lock lock{handles().mutex};
    const auto found = handles().live.find(*required(handle, "handle"));
    if (found == handles().live.end()) throw std::invalid_argument("the pipeline was deleted, or never created");
    return found->second;
}

void daliCreatePipeline(daliPipelineHandle* handle, const char* bytes, int length, int batchSize, int threads,
                        int device, int separated, int depth, int cpuDepth, int gpuDepth, int memoryStats) {
    create(__func__, handle, bytes, length,
           {batchSize, threads, device, true, separated != 0, depth, cpuDepth, gpuDepth, memoryStats != 0});
}

// Stages overlap whenever they can, so only `async` tells the modes apart.
void daliCreatePipeline2(daliPipelineHandle* handle, const char* bytes, int length, int batchSize, int threads,
                         int device, int /*pipelined*/, int async, int separated, int depth, int cpuDepth, int gpuDepth,
                         int memoryStats) {
    create(__func__, handle, bytes, length,
           {batchSize, threads, device, async != 0, separated != 0, depth, cpuDepth, gpuDepth, memoryStats != 0});
}

void daliCreatePipeline3(daliPipelineHandle* handle, const char* bytes, int length, int batchSize, int threads,
                         int device, dali_exec_flags_t flags, int depth, int cpuDepth, int gpuDepth, int memoryStats) {
    const bool async = (flags & DALI_EXEC_IS_ASYNC) != 0;
    const bool separated = (flags & DALI_EXEC_IS_SEPARATED) != 0;
    create(__func__, handle, bytes, length,
           {batchSize, threads, device, async, separated, depth, cpuDepth, gpuDepth, memoryStats != 0});
}

void daliDeserializeDefault(daliPipelineHandle* handle, const char* bytes, int length) {
    asDali(__func__, [&] { create(handle, parse(bytes, length), false); });
}

int daliIsDeserializable(const char* bytes, int length) try {
    parse(bytes, length);
    return 0;
} catch (const std::invalid_argument&) {
    return 1;
}

void daliDeletePipeline(daliPipelineHandle* handle) {
    if (handle == nullptr) return;
    // The session ends after the lock, so that waiting for its work holds up no other pipeline.
    withSession(__func__, handle, [&](Session&) {
        const std::scoped_lock lock{handles().mutex};
        handles().live.erase(*handle);
    });
}
