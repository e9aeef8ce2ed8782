/// The arrays that go into pipelines and networks, and come out. Include it after every standard header and nanobind's.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "Python/Bindings.h"

namespace keel::python {

/// nanobind takes the capsule over, and Keel judges what it describes.
TensorView viewOf(const nb::ndarray<nb::ro>& array, DeviceId expected);

/// A batch for an input, in the caller's memory. Make and destroy it with the GIL.
struct Feed {
    /// From a tuple of the input's name, DLPack capsules, whether one of them has all the samples, and the layout.
    Feed(const nb::tuple& given, const PipelineOptions& options);

    void copyTo(Pipeline& pipeline) const { pipeline.feed(input, batch, {.from = {.onGpu = onGpu}, .borrow = false}); }

    std::string input;
    std::vector<nb::ndarray<nb::ro>> arrays;
    TensorListView batch;
    bool onGpu = false;
};

/// Where the copies of a pipeline's or a network's outputs live. They share it, so it may outlast their maker.
struct Store {
    explicit Store(DeviceId device) : context(makeContext(device, 1)) {}

    std::mutex mutex;
    std::unique_ptr<IExecutionContext> context;
};

/// An output in memory of its own. The pipeline's few buffers are soon reused, and DLPack cannot say when a consumer's
/// stream has finished with one.
struct Batch {
    std::shared_ptr<Store> store;
    Buffer buffer;
    TensorListView view;
};

void bindBatches(nb::module_& module);

}  // namespace keel::python
