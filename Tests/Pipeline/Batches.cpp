module;

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Pipeline/Kernels/Batch/Elements.h"
#include "Support/Files.h"

module Keel.Test.Batches;

namespace keel::test {
namespace {

std::string between(const std::string& text, const std::string& before, char after) {
    const std::size_t start = text.find(before) + before.size();
    return text.substr(start, text.find(after, start) - start);
}

std::vector<double> valuesOf(DType type, const void* data, std::int64_t count) {
    std::vector<double> values(count);
    for (std::int64_t i = 0; i < count; ++i) values[i] = kernels::loadAs<double>(type, data, i);
    return values;
}

void append(std::vector<std::byte>& bytes, std::string_view more) {
    const auto added = std::as_bytes(std::span{more});
    bytes.insert(bytes.end(), added.begin(), added.end());
}

}  // namespace

HostBatch HostBatch::of(DType type, const TensorListShape& shape, const std::vector<double>& values,
                        std::string layout) {
    if (std::ssize(values) != shape.elements()) throw std::logic_error("the values do not fill the batch");
    HostBatch batch{type, shape, std::move(layout), std::vector<std::byte>(values.size() * sizeOf(type))};
    for (std::int64_t i = 0; i < std::ssize(values); ++i) kernels::storeAs(type, batch.bytes.data(), i, values[i]);
    return batch;
}

HostBatch HostBatch::ofFiles(const std::vector<std::string>& contents) {
    HostBatch batch{DType::U8};
    std::vector<TensorShape> shapes;
    for (const std::string& content : contents) {
        shapes.push_back({std::ssize(content)});
        append(batch.bytes, content);
    }
    batch.shape = shapes;
    return batch;
}

HostBatch HostBatch::read(const std::vector<std::filesystem::path>& files, std::string layout) {
    const std::map<std::string, DType> types{{"b1", DType::Bool}, {"f2", DType::F16}, {"f4", DType::F32},
                                             {"f8", DType::F64},  {"i1", DType::I8},  {"i2", DType::I16},
                                             {"i4", DType::I32},  {"i8", DType::I64}, {"u1", DType::U8},
                                             {"u2", DType::U16},  {"u4", DType::U32}, {"u8", DType::U64}};
    HostBatch batch{.layout = std::move(layout)};
    std::vector<TensorShape> shapes;
    for (const std::filesystem::path& path : files) {
        const std::string file = readFile(path);
        batch.type = types.at(between(file, "'descr': '", '\'').substr(1));
        std::vector<std::int64_t> extents;
        std::istringstream shape{between(file, "'shape': (", ')')};
        for (std::int64_t extent = 0; shape >> extent; shape.ignore()) extents.push_back(extent);
        const std::size_t bytes = shapes.emplace_back(extents).elements() * sizeOf(batch.type);
        append(batch.bytes, std::string_view{file}.substr(file.size() - bytes));
    }
    batch.shape = shapes;
    return batch;
}

HostBatch HostBatch::copyOf(const PipelineOutputs& outputs, std::size_t output) {
    const TensorListView& view = outputs[output];
    HostBatch batch{view.type(), view.shape(), view.layout(), std::vector<std::byte>(view.bytes())};
    outputs.copy(output, batch.bytes.data());
    return batch;
}

TensorListView HostBatch::view() const {
    return {const_cast<std::byte*>(bytes.data()), type, shape, layout};
}

std::vector<double> HostBatch::values() const {
    return valuesOf(type, bytes.data(), shape.elements());
}

std::vector<double> HostBatch::values(std::size_t sample) const {
    return valuesOf(type, view()[sample].data, shape[sample].elements());
}

std::vector<HostBatch> fetch(Pipeline& pipeline) {
    const PipelineOutputs outputs = pipeline.next();
    std::vector<HostBatch> batches;
    batches.reserve(outputs.size());
    for (std::size_t i = 0; i < outputs.size(); ++i) batches.push_back(HostBatch::copyOf(outputs, i));
    return batches;
}

std::vector<HostBatch> runOperator(DeviceId device, const std::string& type, const std::vector<HostBatch>& inputs,
                                   OperatorArguments arguments, const std::map<std::string, HostBatch>& perSample,
                                   std::size_t outputs) {
    if (device.type == DeviceType::Cuda) {
        contextOn(device);
        arguments.emplace("device", "gpu");
    }
    PipelineGraph graph;
    std::map<std::string, const HostBatch*> feeds;
    const auto addInput = [&](const HostBatch& batch) {
        const std::string name = "input" + std::to_string(feeds.size());
        feeds[name] = &batch;
        return graph.input(name);
    };
    std::vector<Edge> edges(inputs.size());
    std::ranges::transform(inputs, edges.begin(), addInput);
    for (const auto& [name, batch] : perSample) arguments[name] = addInput(batch);
    for (const Edge& edge : graph.addWithOutputs(outputs, type, edges, arguments)) graph.output(edge);

    const std::size_t samples = feeds.empty() ? 3 : feeds.begin()->second->shape.size();
    Pipeline pipeline{
        graph, {.batchSize = static_cast<int>(samples), .threads = 2, .device = device, .seed = 1, .async = false}};
    for (const auto& [name, batch] : feeds) pipeline.feed(name, batch->view());
    pipeline.run();
    return fetch(pipeline);
}

}  // namespace keel::test
