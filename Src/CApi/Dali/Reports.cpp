// Memory figures and checkpoints, in structs that the caller frees.

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "CApi/Dali/Session.h"

using namespace keel;
using namespace keel::capi;

namespace {

/// A copy between the host and the GPU is no operator of the graph, and DALI counts it as mixed.
std::string_view prefixOf(const PipelineGraph& graph, const std::string& name) {
    const auto found = std::ranges::find(graph.operators, name, &OperatorSpec::name);
    if (found == graph.operators.end() || found->backend == Backend::Mixed) return "MIXED_";
    return found->backend == Backend::Gpu ? "GPU_" : "CPU_";
}

void fill(daliExecutorMetadata& entry, const OperatorMemory& memory, std::string_view prefix) {
    const auto column = [&](std::size_t OperatorMemory::Output::* bytes) {
        Result<std::size_t> values = allocateResult<std::size_t>(memory.outputs.size());
        std::ranges::transform(memory.outputs, values.get(), bytes);
        return values.release();
    };
    entry.operator_name = resultOf(formatted("{}{}", prefix, memory.name)).release();
    entry.out_num = memory.outputs.size();
    entry.real_size = column(&OperatorMemory::Output::largestBatchBytes);
    entry.max_real_size = column(&OperatorMemory::Output::largestSampleBytes);
    entry.reserved = column(&OperatorMemory::Output::heldBytes);
    entry.max_reserved = column(&OperatorMemory::Output::largestSampleBytes);
}

std::string textOf(const daliExternalContextField& field) {
    return std::string{field.data != nullptr ? bytesOf(field.data, field.size, "context") : ""};
}

}  // namespace

void daliGetExecutorMetadata(daliPipelineHandle* handle, daliExecutorMetadata** metadata, size_t* count) {
    withSession(__func__, handle, [&](Session& session) {
        required(metadata, "metadata");
        required(count, "count");
        std::vector<OperatorMemory> operators;
        if (session.reportsMemory()) operators = session.pipeline().memory().operators;
        const auto free = [&](daliExecutorMetadata* all) { daliFreeExecutorMetadata(all, operators.size()); };
        std::unique_ptr<daliExecutorMetadata[], decltype(free)> entries{
            allocateResult<daliExecutorMetadata>(operators.size()).release(), free};
        for (std::size_t i = 0; i < operators.size(); ++i) {
            fill(entries[i], operators[i], prefixOf(session.pipeline().graph(), operators[i].name));
        }
        *metadata = entries.release();
        *count = operators.size();
    });
}

void daliFreeExecutorMetadata(daliExecutorMetadata* metadata, size_t count) {
    if (metadata == nullptr) return;
    for (const daliExecutorMetadata& entry : std::span{metadata, count}) {
        std::free(entry.operator_name);
        for (size_t* const sizes : {entry.real_size, entry.max_real_size, entry.reserved, entry.max_reserved}) {
            std::free(sizes);
        }
    }
    std::free(metadata);
}

void daliGetSerializedCheckpoint(daliPipelineHandle* handle, const daliExternalContextCheckpoint* context, char** bytes,
                                 size_t* size) {
    withSession(__func__, handle, [&](Session& session) {
        required(bytes, "bytes");
        required(size, "size");
        const ExternalData data{textOf(required(context, "context")->pipeline_data), textOf(context->iterator_data)};
        const std::string checkpoint = session.pipeline().checkpoint(data.joined());
        *bytes = resultOf(checkpoint).release();
        *size = checkpoint.size();
    });
}

void daliRestoreFromSerializedCheckpoint(daliPipelineHandle* handle, const char* bytes, size_t size,
                                         daliExternalContextCheckpoint* context) {
    withSession(__func__, handle, [&](Session& session) {
        const std::string joined = session.pipeline().restore(bytesOf(bytes, size, "bytes"));
        if (context == nullptr) return;
        const auto [first, second] = ExternalData::split(joined);
        const auto copyOf = [](std::string_view field) { return field.empty() ? nullptr : resultOf(field); };
        Result<char> copies[]{copyOf(first), copyOf(second)};
        *context = {{copies[0].release(), first.size()}, {copies[1].release(), second.size()}};
    });
}

void daliDestroyExternalContextCheckpoint(daliExternalContextCheckpoint* context) {
    if (context == nullptr) return;
    std::free(context->pipeline_data.data);
    std::free(context->iterator_data.data);
    *context = {};
}
