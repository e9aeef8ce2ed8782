// An execution context on its own: memory, random fills, and scratch that is reserved once.

#include <iostream>
#include <numeric>
#include <span>
#include <stdexcept>
#include <vector>

import Keel;

int main() try {
    const auto context = keel::makeBestContext();
    std::cout << "on " << context->getSpec().name << '\n';

    std::vector<float> values(1000);
    context->reserveScratch(values.size() * sizeof(float));
    void* const scratch = context->getDeviceScratchBuffer(values.size() * sizeof(float));
    context->fillUniform({scratch, keel::DType::F32, {1000}}, 0, 1);
    context->download(std::as_writable_bytes(std::span{values}), scratch);
    std::cout << "mean of 1000 draws: " << std::reduce(values.begin(), values.end()) / 1000 << '\n';

    try {
        context->getDeviceScratchBuffer(values.size() * sizeof(float) + 1);
    } catch (const std::logic_error& error) {
        std::cout << "one byte more is refused: " << error.what() << '\n';
    }
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
