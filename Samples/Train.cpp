// Trains a network of its own to multiply two numbers.

#include <cstddef>
#include <cstdint>
#include <exception>
#include <iostream>
#include <random>
#include <vector>

import Keel;

using namespace keel;

namespace {

constexpr std::int64_t rows = 64;
constexpr std::int64_t steps = 500;

Value productLoss(Graph& graph) {
    const Value x = graph.input("x", DType::F32, {rows, 2});
    const Value hidden = linear(x, "hidden", {.features = 32, .activation = Activation::Gelu});
    return squaredError(linear(hidden, "out", {.features = 1}), graph.input("y", DType::F32, {rows, 1}));
}

}  // namespace

int main() try {
    const TrainerOptions options{
        .optimizer = {.learningRate = 0.03, .clipNorm = 1, .schedule = Schedule::Cosine, .totalSteps = steps}};
    const TrainingFootprint planned = Trainer::footprint(DeviceSpec::named("h100"), productLoss, options);
    std::cout << "On an H100, the optimizer would take " << formatBytes(planned.optimizer) << '\n';

    const auto context = makeBestContext();
    Trainer trainer{*context, productLoss, RandomWeights{}, options};
    std::mt19937 random{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp): every run is to be the same.
    std::uniform_real_distribution<float> uniform{-1, 1};
    std::vector<float> x(2 * rows);
    std::vector<float> y(rows);
    while (trainer.steps() < steps) {
        for (float& number : x) number = uniform(random);
        for (std::size_t row = 0; row < y.size(); ++row) y[row] = x[2 * row] * x[2 * row + 1];
        trainer.write("x", x);
        trainer.write("y", y);
        const std::int64_t step = trainer.step();
        if (step % 100 == 1) std::cout << "loss " << trainer.result(step - 1).loss << '\n';
    }
    std::cout << "final loss " << std::fixed << trainer.result(steps - 1).loss << '\n';
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
