/// The network that Scripts/Fixtures/make_optimizers.py trains with PyTorch. Include it after every standard header.
#pragma once

#include <catch2/matchers/catch_matchers_floating_point.hpp>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test;

namespace keel::test {

using Numbers = std::vector<double>;

inline Numbers valuesOf(const WeightSource& source, const std::string& name) {
    const auto [type, shape, byteFormat] = source.describe(name);
    std::vector<std::byte> bytes(shape.elements() * sizeOf(type));
    source.read(name, 0, bytes);
    return decode(type, bytes);
}

inline std::map<std::string, Numbers> valuesOf(const WeightSource& source) {
    std::map<std::string, Numbers> all;
    for (const std::string& name : source.names()) all[name] = valuesOf(source, name);
    return all;
}

inline void checkClose(const Numbers& found, const Numbers& expected, double tolerance) {
    REQUIRE(found.size() == expected.size());
    std::size_t i = 0;
    while (i + 1 < found.size() && std::abs(found[i] - expected[i]) <= tolerance) ++i;
    CAPTURE(i);
    CHECK_THAT(found[i], Catch::Matchers::WithinAbs(expected[i], tolerance));
}

struct Regression {
    static constexpr std::int64_t steps = 12;
    static constexpr std::int64_t rows = 8;

    static Optimizer optimizerOf(const std::string& name) {
        const std::map<std::string, Optimizer> all{
            {"adamw", {.learningRate = 0.01, .weightDecay = 0.1}},
            {"cosine",
             {.learningRate = 0.02,
              .weightDecay = 0.3,
              .decaysVectors = false,
              .clipNorm = 1.5,
              .beta1 = 0.8,
              .beta2 = 0.95,
              .epsilon = 1e-3,
              .schedule = Schedule::Cosine,
              .warmupSteps = 3,
              .totalSteps = steps}},
            {"momentum",
             {.algorithm = Algorithm::Sgd,
              .learningRate = 0.05,
              .weightDecay = 0.1,
              .clipNorm = 1.5,
              .momentum = 0.9,
              .schedule = Schedule::Linear,
              .warmupSteps = 2,
              .totalSteps = steps}},
            {"sgd", {.algorithm = Algorithm::Sgd, .learningRate = 0.1, .warmupSteps = 4}}};
        return all.at(name);
    }

    /// As a LossBuilder.
    Value operator()(Graph& graph) const {
        Value x = cast(graph.input("x", DType::F32, {rows / microBatches, 6}), type);
        x = linear(x, "hidden", {.features = width, .activation = Activation::Gelu});
        x = normalize(dropout(x, dropoutRate, "dropout"), {"norm", NormKind::Layer});
        const Value guess = linear(x, "head", {.features = 3, .fp32Output = true});
        graph.output("guess", guess);
        const Value error = guess - graph.input("y", DType::F32, guess.shape());
        return reduce(error * error, Reduction::Mean) / static_cast<double>(microBatches);
    }

    void write(Trainer& trainer, std::int64_t step, std::int64_t microBatch = 0) const {
        for (const char* const name : {"x", "y"}) {
            std::vector<std::byte> bytes(trainer.view(name).bytes());
            file.read(name, (step * microBatches + microBatch) * bytes.size(), bytes);
            trainer.write(name, bytes);
        }
    }

    std::vector<StepResult> train(Trainer& trainer, std::int64_t until = steps) const {
        const std::int64_t first = trainer.steps();
        while (trainer.steps() < until) {
            for (std::int64_t i = 0; i < microBatches; ++i) {
                write(trainer, trainer.steps(), i);
                if (i + 1 < microBatches) trainer.accumulate();
            }
            trainer.step();
        }
        std::vector<StepResult> results;
        for (std::int64_t step = first; step < until; ++step) results.push_back(trainer.result(step));
        return results;
    }

    void checkEndsAsPyTorch(const Trainer& trainer, const std::string& name, double tolerance = 2e-5) const {
        const std::map<std::string, Numbers> weights = valuesOf(*trainer.trainedWeights());
        CHECK(weights.size() == 6);
        for (const auto& [weight, values] : weights) {
            CAPTURE(weight);
            checkClose(values, valuesOf(file, std::string{name}.append(".").append(weight)), tolerance);
        }
    }

    DType type = DType::F32;
    std::int64_t microBatches = 1;
    float dropoutRate = 0;
    std::int64_t width = 12;
    SafeTensors file{sourcePath("Tests/Data/Training/optimizers.safetensors")};
};

}  // namespace keel::test
