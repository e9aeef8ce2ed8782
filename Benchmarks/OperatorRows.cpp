// Single pipeline operators on a batch of large images that is already on the device, beside a plain copy.

#include <algorithm>
#include <cstddef>
#include <format>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Bench.h"

import Keel;

namespace keel::bench {
namespace {

struct Row {
    std::string name;
    std::string type;
    OperatorArguments arguments;
};

std::vector<Row> everyRow() {
    const std::vector<float> shear{1, 0.2F, -100, 0, 1, 0.5F};
    return {{"shear", "WarpAffine", {{"matrix", shear}, {"fill_value", 128}}},
            {"shear.nearest", "WarpAffine", {{"matrix", shear}, {"fill_value", 128}, {"interp_type", 0}}},
            {"rotate", "Rotate", {{"angle", 30}, {"keep_size", true}, {"fill_value", 128}}},
            {"slice", "Slice", {{"start", 1}, {"rel_end", 1}}},
            {"paste", "Paste", {{"ratio", 1.3}, {"fill_value", 114}}},
            {"paste.colour", "Paste", {{"ratio", 1.3}, {"fill_value", {124, 116, 104}}}},
            {"bgr", "ColorSpaceConversion", {{"image_type", 0}, {"output_type", 1}}},
            {"grey", "ColorSpaceConversion", {{"image_type", 0}, {"output_type", 2}}},
            {"ycbcr", "ColorSpaceConversion", {{"image_type", 0}, {"output_type", 3}}}};
}

/// A pipeline of one operator, which borrows the same images for every batch.
class Trial {
public:
    Trial(const Row& row, DeviceId device, int threads, TensorListView images)
        : onGpu_(device.type == DeviceType::Cuda),
          images_(std::move(images)),
          pipeline_(graphOf(row, onGpu_),
                    {.batchSize = static_cast<int>(images_.size()), .threads = threads, .device = device}) {
        for (int i = 0; i < pipeline_.prefetchCount(); ++i) schedule();
    }

    std::vector<std::byte> firstImage() {
        const PipelineOutputs outputs = pipeline_.next();
        std::vector<std::byte> pixels(outputs[0].bytes());
        outputs.copy(0, pixels.data());
        pixels.resize(outputs[0][0].bytes());
        schedule();
        return pixels;
    }

    /// Those that it reads and writes.
    double bytesPerSecond() {
        const int batches = onGpu_ ? 10 : 2;
        std::size_t bytes = 0;
        const double seconds = medianSeconds(5, [&] {
            for (int batch = 0; batch < batches; ++batch) {
                bytes = images_.bytes() + pipeline_.next()[0].bytes();
                schedule();
            }
        });
        return static_cast<double>(bytes) * batches / seconds;
    }

private:
    static PipelineGraph graphOf(const Row& row, bool onGpu) {
        PipelineGraph graph;
        graph.output(
            graph.add(row.type, {graph.input("images", {}, {{"device", onGpu ? "gpu" : "cpu"}})}, row.arguments));
        return graph;
    }

    void schedule() {
        pipeline_.feed("images", images_, {.from = {.onGpu = onGpu_}, .borrow = true});
        pipeline_.run();
    }

    bool onGpu_;
    TensorListView images_;
    Pipeline pipeline_;
};

}  // namespace

void measureOperators(Run& run) {
    if (!run.wantsAnyOf("operator.")) return;
    const auto context = makeContext(DeviceId::parse(run.device), run.threads);
    const DeviceId device = context->getDeviceId();
    const TensorShape shape{1080, 1920, 3};
    const TensorListShape shapes = TensorListShape::uniform(device.type == DeviceType::Cuda ? 128 : 8, shape);
    std::vector<std::byte> image(shape.elements());
    std::ranges::generate(image, [random = std::mt19937{1}]() mutable { return static_cast<std::byte>(random()); });
    const Buffer memory = context->allocate(shapes.elements());
    const TensorListView images{memory.data(), DType::U8, shapes, "HWC"};
    for (std::size_t i = 0; i < images.size(); ++i) context->upload(images[i].data, image);

    const Buffer spare = context->allocate(memory.size());
    const double ceiling = 2 * static_cast<double>(memory.size()) / medianSeconds(7, [&] {
                               context->copy(spare.data(), memory.data(), memory.size());
                               context->synchronize();
                           });
    for (const Row& row : everyRow()) {
        const std::string name = "operator." + row.name;
        if (!run.wants(name)) continue;
        Trial trial{row, device, run.threads, images};
        if (trial.firstImage() !=
            Trial{row, DeviceId::cpu(), 1, {image.data(), DType::U8, {shape}, "HWC"}}.firstImage()) {
            throw std::runtime_error(name + " differs from its result for one image on the CPU");
        }
        const double rate = trial.bytesPerSecond();
        run.add({name, rate / 1e9, "GB/s",
                 std::format("{:.0f}% of {:.0f} GB/s in a copy", 100 * rate / ceiling, ceiling / 1e9)});
    }
}

}  // namespace keel::bench
