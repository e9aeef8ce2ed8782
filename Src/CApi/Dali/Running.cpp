// Feeding, scheduling and copying.

#include <cstdint>
#include <format>
#include <optional>
#include <span>
#include <stdexcept>

#include "CApi/Dali/Session.h"

using namespace keel;
using namespace keel::capi;

namespace {

using Stream = std::optional<cudaStream_t>;

CopyOptions copyOptionsOf(device_type_t device, Stream stream, unsigned flags) {
    return {.onGpu = device == GPU, .stream = stream, .wait = (flags & DALI_ext_force_sync) != 0};
}

void feed(const char* function, daliPipelineHandle* handle, const char* name, const ForeignBatch& batch,
          device_type_t device, Stream stream, unsigned flags) {
    withSession(function, handle, [&](Session& session) {
        const bool copies = (flags & DALI_ext_force_copy) != 0;
        const bool borrows = (flags & DALI_ext_force_no_copy) != 0;
        if (copies && borrows) {
            throw std::invalid_argument("DALI_ext_force_copy and DALI_ext_force_no_copy exclude each other");
        }
        session.feedNext(
            name, batch,
            {copyOptionsOf(device, stream, flags), copies || borrows ? std::optional{borrows} : std::nullopt});
    });
}

ForeignBatch batchOf(const void* data, const void* const* samples, dali_data_type_t type, const std::int64_t* shapes,
                     std::int64_t rank, const char* layout) {
    return {type, 0, static_cast<std::size_t>(rank), shapes, layout, data, samples};
}

void copy(const char* function, daliPipelineHandle* handle, void* to, int output, const CopyOptions& options) {
    withSession(function, handle, [&](Session& session) {
        session.describe(output);
        session.outputs().copy(output, to, options);
    });
}

}  // namespace

void daliSetExternalInputBatchSize(daliPipelineHandle* handle, const char* name, int samples) {
    withSession(__func__, handle, [&](Session& session) { session.setNextSamples(name, samples); });
}

void daliSetExternalInputDataId(daliPipelineHandle* handle, const char* name, const char* id) {
    withSession(__func__, handle, [&](Session& session) { session.setNextId(name, required(id, "data_id")); });
}

void daliSetExternalInput(daliPipelineHandle* handle, const char* name, device_type_t device, const void* data,
                          dali_data_type_t type, const int64_t* shapes, int rank, const char* layout, unsigned flags) {
    feed(__func__, handle, name, batchOf(data, nullptr, type, shapes, rank, layout), device, std::nullopt, flags);
}

void daliSetExternalInputAsync(daliPipelineHandle* handle, const char* name, device_type_t device, const void* data,
                               dali_data_type_t type, const int64_t* shapes, int rank, const char* layout,
                               cudaStream_t stream, unsigned flags) {
    feed(__func__, handle, name, batchOf(data, nullptr, type, shapes, rank, layout), device, stream, flags);
}

void daliSetExternalInputTensors(daliPipelineHandle* handle, const char* name, device_type_t device,
                                 const void* const* samples, dali_data_type_t type, const int64_t* shapes, int64_t rank,
                                 const char* layout, unsigned flags) {
    feed(__func__, handle, name, batchOf(nullptr, samples, type, shapes, rank, layout), device, std::nullopt, flags);
}

void daliSetExternalInputTensorsAsync(daliPipelineHandle* handle, const char* name, device_type_t device,
                                      const void* const* samples, dali_data_type_t type, const int64_t* shapes,
                                      int64_t rank, const char* layout, cudaStream_t stream, unsigned flags) {
    feed(__func__, handle, name, batchOf(nullptr, samples, type, shapes, rank, layout), device, stream, flags);
}

void daliRun(daliPipelineHandle* handle) {
    withSession(__func__, handle, &Session::run);
}

void daliPrefetch(daliPipelineHandle* handle) {
    withSession(__func__, handle, &Session::prefetch);
}

void daliPrefetchUniform(daliPipelineHandle* handle, int /*depth*/) {
    withSession(__func__, handle, &Session::prefetch);
}

void daliPrefetchSeparate(daliPipelineHandle* handle, int /*cpuDepth*/, int /*gpuDepth*/) {
    withSession(__func__, handle, &Session::prefetch);
}

void daliShareOutput(daliPipelineHandle* handle) {
    withSession(__func__, handle, &Session::share);
}

void daliOutputRelease(daliPipelineHandle* handle) {
    withSession(__func__, handle, &Session::release);
}

void daliOutput(daliPipelineHandle* handle) {
    withSession(__func__, handle, [](Session& session) {
        session.release();
        session.share();
    });
}

void daliOutputCopy(daliPipelineHandle* handle, void* to, int output, device_type_t device, cudaStream_t stream,
                    unsigned flags) {
    copy(__func__, handle, to, output, copyOptionsOf(device, stream, flags));
}

void daliOutputCopySamples(daliPipelineHandle* handle, void** to, int output, device_type_t device, cudaStream_t stream,
                           unsigned flags) {
    withSession(__func__, handle, [&](Session& session) {
        const std::span addresses = arrayOf(to, session.describe(output).size(), "to");
        session.outputs().copySamples(output, addresses, copyOptionsOf(device, stream, flags));
    });
}

void daliCopyTensorNTo(daliPipelineHandle* handle, void* to, int output, device_type_t device, cudaStream_t stream,
                       int nonBlocking) {
    copy(__func__, handle, to, output, {.onGpu = device == GPU, .stream = stream, .wait = nonBlocking == 0});
}

void daliCopyTensorListNTo(daliPipelineHandle* handle, void* to, int output, device_type_t device, cudaStream_t stream,
                           int nonBlocking) {
    copy(__func__, handle, to, output, {.onGpu = device == GPU, .stream = stream, .wait = nonBlocking == 0});
}
