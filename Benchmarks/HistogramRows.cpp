#include <algorithm>
#include <array>
#include <cstdint>
#include <format>
#include <random>
#include <span>
#include <stdexcept>
#include <vector>

#include "Bench.h"
#include "Ceilings.h"
#include "Histogram.h"

import Keel;

namespace keel::bench {
namespace {

constexpr int bins = 256;

void checkCounts(IExecutionContext& context, const TensorList& counts, const TensorListShape& shape,
                 const std::uint8_t* pixels) {
    std::vector<int> expected(shape.size() * bins);
    for (std::size_t sample = 0; sample < shape.size(); ++sample) {
        for (std::int64_t left = shape[sample].elements(); left > 0; --left) ++expected[sample * bins + *pixels++];
    }
    std::vector<int> found(expected.size());
    context.download(std::as_writable_bytes(std::span{found}), counts.data());
    if (found != expected) throw std::runtime_error("the histogram is wrong");
}

}  // namespace

void measureHistogram(Run& run) {
    if (!run.wantsAnyOf("histogram.")) return;
    CudaExecutionContext context{DeviceId::parse(run.device)};
    const double ceiling = streamingReadRate(context.getDeviceId().index);

    std::mt19937_64 random{1};
    std::uniform_int_distribution<std::int64_t> spread{-100, 100};
    std::vector<TensorShape> shapes(256);
    for (TensorShape& shape : shapes) shape = {1080 + spread(random), 1920 + spread(random)};
    TensorList images{context};
    images.resize(DType::U8, shapes, "HW");
    const std::size_t bytes = images.view().bytes();
    std::vector<std::uint64_t> pixels(bytes / 8 + 1);

    for (const std::string_view content : {"random", "constant"}) {
        std::ranges::generate(pixels, [&] { return content == "random" ? random() : 0x8080808080808080U; });
        context.upload(images.data(), std::as_bytes(std::span{pixels}).first(bytes));
        Histogram histogram{bins};
        std::vector<TensorList> outputs;
        const std::array inputs{images.view()};
        runBatch(context, histogram, inputs, outputs);
        checkCounts(context, outputs[0], images.shape(), reinterpret_cast<const std::uint8_t*>(pixels.data()));

        constexpr int batches = 20;
        const double rate = static_cast<double>(batches * bytes) / medianSeconds(9, [&] {
                                for (int batch = 0; batch < batches; ++batch)
                                    runBatch(context, histogram, inputs, outputs);
                                context.synchronize();
                            });
        run.add({std::format("histogram.{}", content), rate / 1e9, "GB/s", shareOfBandwidth(rate, ceiling)});
    }
}

}  // namespace keel::bench
