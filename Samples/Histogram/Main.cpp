// A batch operator of one's own, on three images of different sizes.

#include <array>
#include <cstdint>
#include <iostream>
#include <numeric>
#include <span>
#include <vector>

#include "Histogram.h"

import Keel;

int main() try {
    const auto context = keel::makeBestContext();
    keel::TensorList images{*context};
    images.resize(keel::DType::U8, {{2, 3}, {0, 0}, {30, 41}}, "HW");
    std::vector<std::uint8_t> pixels(images.view().bytes());
    std::iota(pixels.begin(), pixels.end(), 0);
    context->upload(images.data(), std::as_bytes(std::span{pixels}));

    Histogram histogram{4};
    std::vector<keel::TensorList> outputs;
    keel::runBatch(*context, histogram, std::array{images.view()}, outputs);

    for (std::size_t sample = 0; sample < images.size(); ++sample) {
        std::array<int, 4> counts{};
        context->download(std::as_writable_bytes(std::span{counts}), outputs[0][sample].data);
        std::cout << toString(images[sample].shape) << ':';
        for (const int count : counts) std::cout << ' ' << count;
        std::cout << '\n';
    }
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
