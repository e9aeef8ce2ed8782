#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "CApi/Boundary.h"

using namespace keel;
using namespace keel::capi;

struct KeelPipeline {
    Pipeline pipeline;
    std::vector<OperatorMemory> operators = pipeline.memory().operators;  ///< Kept for the names that callers borrow.
};

struct KeelOutputs {
    /// What a KeelBatch points to.
    struct Arrays {
        std::vector<std::int64_t> shapes;
        std::vector<const void*> samples;
    };

    explicit KeelOutputs(PipelineOutputs given) : outputs(std::move(given)), arrays(outputs.size()) {
        for (std::size_t output = 0; output < outputs.size(); ++output) {
            auto& [shapes, samples] = arrays[output];
            for (std::size_t i = 0; i < outputs[output].size(); ++i) {
                const TensorView sample = outputs[output][i];
                shapes.insert(shapes.end(), sample.shape.extents().begin(), sample.shape.extents().end());
                samples.push_back(sample.data);
            }
        }
    }

    PipelineOutputs outputs;
    std::vector<Arrays> arrays;
};

namespace {

auto& unwrap(auto* pipeline) {
    return required(pipeline, "pipeline")->pipeline;
}

KeelPort portOf(const std::string& name, const BatchDeclaration& declared, bool onGpu) {
    return {.name = name.c_str(),
            .type = declared.type ? static_cast<KeelType>(detail::codeOfType(*declared.type)) : KeelType{KEEL_ANY_TYPE},
            .place = onGpu ? KEEL_GPU : KEEL_HOST,
            .rank = declared.rank.value_or(-1),
            .layout = declared.layout.c_str()};
}

CopyOptions copyOptionsOf(KeelPlace place, KeelStream stream) {
    return {isGpu(place), stream != nullptr ? std::optional{stream} : std::nullopt};
}

}  // namespace

KeelStatus keelPipelineCreate(const KeelGraph* graph, const KeelPipelineOptions* options, KeelPipeline** pipeline) {
    return guarded([&] {
        KeelPipeline*& made = handleSlot(pipeline, "pipeline");
        required(graph, "graph");
        made = new KeelPipeline{Pipeline{graph->graph, graph->optionsWith(options)}};
    });
}

void keelPipelineDestroy(KeelPipeline* pipeline) {
    delete pipeline;
}

KeelStatus keelPipelineGetInfo(const KeelPipeline* pipeline, KeelPipelineInfo* info) {
    return guarded([&] {
        const Pipeline& of = unwrap(pipeline);
        const PipelineMemory memory = of.memory();
        writeStruct(info, "info",
                    {.batchSize = static_cast<std::size_t>(of.options().batchSize),
                     .prefetchCount = static_cast<std::size_t>(of.prefetchCount()),
                     .inputs = of.inputs().size(),
                     .outputs = of.graph().outputs.size(),
                     .operators = memory.operators.size(),
                     .deviceBytes = memory.deviceBytes,
                     .hostBytes = memory.hostBytes});
    });
}

KeelStatus keelPipelineGetInput(const KeelPipeline* pipeline, size_t index, KeelPort* input) {
    return guarded([&] {
        const PipelineInput& found = entryOf(unwrap(pipeline).inputs(), index, "input");
        writeStruct(input, "input", portOf(found.name, found.declared, found.onGpu));
    });
}

KeelStatus keelPipelineGetOutput(const KeelPipeline* pipeline, size_t index, KeelPort* output) {
    return guarded([&] {
        const PipelineOutput& found = entryOf(unwrap(pipeline).graph().outputs, index, "output");
        writeStruct(output, "output", portOf(found.edge.name, found.declared, found.edge.onGpu));
    });
}

KeelStatus keelPipelineGetOperatorMemory(const KeelPipeline* pipeline, size_t index, KeelOperatorMemory* memory) {
    return guarded([&] {
        const PipelineMemory all = unwrap(pipeline).memory();
        const OperatorMemory& found = entryOf(all.operators, index, "operator");
        KeelOperatorMemory result{.name = pipeline->operators[index].name.c_str(),
                                  .lastingBytes = found.lastingBytes,
                                  .scratchBytes = found.scratchBytes};
        for (const OperatorMemory::Output& output : found.outputs) result.outputBytes += output.heldBytes;
        writeStruct(memory, "memory", result);
    });
}

KeelStatus keelPipelineGetReader(const KeelPipeline* pipeline, const char* name, KeelReaderInfo* info) {
    return guarded([&] {
        const ReaderInfo found = unwrap(pipeline).readerInfo(required(name, "name"));
        writeStruct(info, "info",
                    {.samples = found.samples,
                     .paddedSamples = found.paddedSamples,
                     .shards = found.shards,
                     .shard = found.shard,
                     .padsLastBatch = found.padsLastBatch,
                     .sticksToShard = found.sticksToShard});
    });
}

KeelStatus keelPipelineFeed(KeelPipeline* pipeline, const char* input, const KeelBatch* batch,
                            const KeelFeedOptions* options) {
    return guarded([&] {
        const KeelBatch fed = readStruct(required(batch, "batch"), "batch");
        const KeelFeedOptions given = readStruct(options, "options");
        FeedOptions how{.from = copyOptionsOf(fed.place, given.stream)};
        if (choiceOf(given.ownership, KEEL_BORROW, "ownership") != KEEL_DEFAULT_OWNERSHIP) {
            how.borrow = given.ownership == KEEL_BORROW;
        }
        if (given.origin != nullptr) how.origin = given.origin;
        feed(unwrap(pipeline), input,
             {fed.type, fed.samples, fed.rank, fed.shapes, fed.layout, fed.data, fed.sampleData}, how);
    });
}

KeelStatus keelPipelineRun(KeelPipeline* pipeline) {
    return guarded([&] { unwrap(pipeline).run(); });
}

KeelStatus keelPipelinePrefetch(KeelPipeline* pipeline) {
    return guarded([&] { unwrap(pipeline).prefetch(); });
}

KeelStatus keelPipelineNext(KeelPipeline* pipeline, KeelStream stream, KeelOutputs** outputs) {
    return guarded([&] {
        KeelOutputs*& made = handleSlot(outputs, "outputs");
        made = new KeelOutputs{stream != nullptr ? unwrap(pipeline).next(stream) : unwrap(pipeline).next()};
    });
}

KeelStatus keelPipelineCheckpoint(const KeelPipeline* pipeline, const void* userData, size_t userSize, void** bytes,
                                  size_t* size) {
    return guarded([&] {
        const ArraySlot result{bytes, size, "bytes"};
        result.fill(unwrap(pipeline).checkpoint(bytesOf(userData, userSize, "userData")));
    });
}

KeelStatus keelPipelineRestore(KeelPipeline* pipeline, const void* bytes, size_t size, void** userData,
                               size_t* userSize) {
    return guarded([&] {
        std::optional<ArraySlot<void>> result;
        if (userData != nullptr || userSize != nullptr) result.emplace(userData, userSize, "userData");
        const std::string found = unwrap(pipeline).restore(bytesOf(bytes, size, "bytes"));
        if (result) result->fill(found);
    });
}

KeelStatus keelOutputsGet(const KeelOutputs* outputs, size_t index, KeelBatch* batch) {
    return guarded([&] {
        const TensorListView& view = required(outputs, "outputs")->outputs[index];
        const auto& [shapes, samples] = outputs->arrays[index];
        writeStruct(batch, "batch",
                    {.type = static_cast<KeelType>(detail::codeOfType(view.type())),
                     .place = outputs->outputs.isOnGpu(index) ? KEEL_GPU : KEEL_HOST,
                     .samples = view.size(),
                     .rank = static_cast<std::size_t>(view.shape().rank()),
                     .shapes = shapes.data(),
                     .layout = view.layout().c_str(),
                     .data = view.isContiguous() ? samples.front() : nullptr,
                     .sampleData = samples.data(),
                     .bytes = view.bytes()});
    });
}

KeelStatus keelOutputsGetOrigin(const KeelOutputs* outputs, size_t index, size_t sample, char** text, size_t* size) {
    return guarded([&] {
        const ArraySlot result{text, size, "text"};
        result.fill(required(outputs, "outputs")->outputs.origin(index, sample));
    });
}

KeelStatus keelOutputsCopy(const KeelOutputs* outputs, size_t index, void* to, size_t capacity, KeelPlace place,
                           KeelStream stream) {
    return guarded([&] {
        const PipelineOutputs& from = required(outputs, "outputs")->outputs;
        if (const std::size_t bytes = from[index].bytes(); bytes > capacity) {
            throw std::invalid_argument(formatted("output {} needs {} bytes, found {}", index, bytes, capacity));
        }
        from.copy(index, to, copyOptionsOf(place, stream));
    });
}

KeelStatus keelOutputsCopySamples(const KeelOutputs* outputs, size_t index, void* const* to, size_t count,
                                  KeelPlace place, KeelStream stream) {
    return guarded([&] {
        required(outputs, "outputs")
            ->outputs.copySamples(index, arrayOf(to, count, "to"), copyOptionsOf(place, stream));
    });
}

void keelOutputsRelease(KeelOutputs* outputs) {
    delete outputs;
}
