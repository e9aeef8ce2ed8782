#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "CApi/Marshal.h"

namespace keel::capi {
namespace {

TensorListView viewOf(const ForeignBatch& batch, std::size_t mostSamples) {
    const std::optional<DType> type = detail::typeOfCode(batch.typeCode);
    if (!type) throw std::invalid_argument(formatted("{} is not a type of element", batch.typeCode));
    if (batch.samples == 0 || batch.samples > mostSamples) {
        throw std::invalid_argument(formatted("expected 1 to {} samples, found {}", mostSamples, batch.samples));
    }
    if (batch.rank > TensorShape::maxRank) {
        throw std::invalid_argument(formatted("expected a rank from 0 to {}, found {}", TensorShape::maxRank,
                                              static_cast<std::ptrdiff_t>(batch.rank)));
    }
    const std::span extents = arrayOf(batch.shapes, batch.samples * batch.rank, "shapes");
    std::vector<TensorShape> samples;
    samples.reserve(batch.samples);
    for (std::size_t i = 0; i < batch.samples; ++i) samples.emplace_back(extents.subspan(i * batch.rank, batch.rank));
    TensorListShape shape{std::move(samples)};
    std::string layout = batch.layout != nullptr ? batch.layout : "";

    // A view has no constant form, and a pipeline never writes to what it is fed.
    if (const auto addresses = const_cast<void* const*>(batch.sampleData)) {
        return {std::vector(addresses, addresses + batch.samples), *type, std::move(shape), std::move(layout)};
    }
    if (shape.elements() > 0) required(batch.data, "data");
    return {const_cast<void*>(batch.data), *type, std::move(shape), std::move(layout)};
}

}  // namespace

void feed(Pipeline& pipeline, const char* input, const ForeignBatch& batch, const FeedOptions& options) {
    required(input, "input");
    TensorListView view;
    try {
        view = viewOf(batch, pipeline.options().batchSize);
    } catch (const std::invalid_argument& error) {
        throw std::invalid_argument(formatted("the input '{}': {}", input, error.what()));
    }
    pipeline.feed(input, view, options);
}

}  // namespace keel::capi
