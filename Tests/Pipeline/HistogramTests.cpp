#include <array>
#include <cstdint>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <vector>

#include "Histogram.h"
#include "Support/Checks.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

std::vector<int> countsOf(IExecutionContext& context, const TensorList& output) {
    std::vector<int> counts(output.shape().elements());
    context.download(std::as_writable_bytes(std::span{counts}), output.data());
    return counts;
}

}  // namespace

TEMPLATE_TEST_CASE("The histogram is exact on empty, unaligned and ragged samples", "[batch]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    std::vector<std::uint8_t> pixels(3'000'000);
    std::mt19937 random{5};
    for (std::uint8_t& pixel : pixels) pixel = static_cast<std::uint8_t>(random() % 3 == 0 ? 255 : random());
    const Buffer memory = context->allocate(pixels.size());
    context->upload(memory.data(), std::as_bytes(std::span{pixels}));

    using Sizes = std::vector<std::int64_t>;
    std::vector<TensorList> outputs;
    for (const Sizes& sizes :
         {Sizes{0, 1, 15, 16, 17, 0, 31, 65536, 2'999'000, 70'001, 0}, Sizes{}, Sizes{0, 0}, Sizes(700, 333)}) {
        for (const int bins : {1, 7, 256, 300}) {
            std::vector<void*> starts;
            std::vector<TensorShape> shapes;
            std::vector<int> expected(sizes.size() * bins);
            for (std::size_t i = 0; i < sizes.size(); ++i) {
                starts.push_back(memory.data() + i);
                shapes.push_back({sizes[i]});
                for (const std::uint8_t pixel : std::span{pixels}.subspan(i, sizes[i]))
                    ++expected[i * bins + pixel % bins];
            }
            const std::array inputs{TensorListView{starts, DType::U8, shapes}};
            for (const auto kernel : {Histogram::Kernel::Tuned, Histogram::Kernel::Tuned, Histogram::Kernel::Simple}) {
                Histogram histogram{bins, kernel};
                runBatch(*context, histogram, inputs, outputs);
                CHECK(outputs.at(0).shape() == TensorListShape::uniform(sizes.size(), {bins}));
                CHECK((countsOf(*context, outputs[0]) == expected));
            }
        }
    }
}

TEMPLATE_TEST_CASE("The histogram is exact on a sample above 2 GiB", "[batch]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    constexpr int part = 750'000'001;
    TensorList images{*context};
    images.resize(DType::U8, {{3, part}, {1, 5}});
    for (int i = 0; i < 3; ++i) context->fillBytes(images[0].as<char>() + std::int64_t{i} * part, 5 + i, part);
    context->fillBytes(images[1].data, 4, 5);

    Histogram histogram{4};
    std::vector<TensorList> outputs;
    runBatch(*context, histogram, std::array{images.view()}, outputs);
    CHECK(countsOf(*context, outputs[0]) == std::vector{0, part, part, part, 5, 0, 0, 0});
}

TEST_CASE("A batch operator's set-up refuses a wrong input before anything is sized", "[batch]") {
    CpuExecutionContext context;
    Histogram histogram{4};
    std::vector<TensorList> outputs;
    CHECK_REFUSED(runBatch(context, histogram, std::array{TensorListView{}}, outputs), std::invalid_argument, "uint8");
    CHECK(outputs.empty());
}
