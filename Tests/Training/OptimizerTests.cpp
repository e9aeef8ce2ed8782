#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "Training/Regression.h"

using namespace keel;
using namespace keel::test;

namespace {

/// The loss and each weight's gradient are inputs. Each pass also copies the loss into a statistic.
struct Dictated {
    Value operator()(Graph& graph) const {
        std::vector<Value> weights;
        std::vector<Value> wanted;
        for (const auto& [name, size] : sizes) {
            weights.push_back(graph.weight(name, type, {size}));
            wanted.push_back(graph.input("gradient." + name, DType::F32, {size}));
        }
        const auto setup = [&](NodeSetup& node) -> Launch {
            for (const Value& weight : weights) node.read(weight);
            const Slot from = node.read(graph.input("loss", DType::F32, {1}));
            const Slot latest = node.update(graph.weight("latest", DType::F32, {1}, {.isStatistic = true}));
            return [=, to = node.output(DType::F32, {1})](const LaunchContext& at) {
                for (const Slot slot : {to, latest}) at.context().copy(at[slot], at[from], sizeof(float));
            };
        };
        const Value loss = graph.add("dictate", setup).front();
        graph.defineGradient(loss, [=](Backward& pass) {
            for (std::size_t i = 0; i < weights.size(); ++i) pass.add(weights[i], wanted[i]);
        });
        return loss;
    }

    /// Writes random gradients, and returns them.
    std::map<std::string, Numbers> write(Trainer& trainer, unsigned seed, float loss = 1) const {
        std::mt19937 random{seed};
        std::map<std::string, Numbers> gradients;
        for (const auto& [name, size] : sizes) {
            std::vector<float> values(size);
            for (float& value : values) value = std::uniform_real_distribution<float>{-1, 1}(random);
            trainer.write("gradient." + name, values);
            gradients[name].assign(values.begin(), values.end());
        }
        trainer.write("loss", std::vector{loss});
        return gradients;
    }

    std::map<std::string, std::int64_t> sizes;
    DType type = DType::F32;
};

/// As PyTorch's documentation states the algorithms.
struct ExactOptimizer {
    /// Returns the norm.
    double step(const std::map<std::string, Numbers>& gradients) {
        double squares = 0;
        for (const auto& [name, values] : gradients) {
            for (const double value : values) squares += value * value;
        }
        const double scale = std::min(1.0, settings.clipNorm.value_or(INFINITY) / (std::sqrt(squares) + 1e-6));
        ++steps;
        for (const auto& [name, values] : gradients) {
            Numbers& w = weights[name];
            Numbers& m = first.try_emplace(name, values.size()).first->second;
            Numbers& v = second.try_emplace(name, values.size()).first->second;
            for (std::size_t i = 0; i < values.size(); ++i) update(values[i] * scale, w[i], m[i], v[i]);
        }
        return std::sqrt(squares);
    }

    void update(double g, double& w, double& m, double& v) const {
        const Optimizer& s = settings;
        if (s.algorithm == Algorithm::Sgd) {
            m = s.momentum * m + g + s.weightDecay * w;
            w -= s.learningRate * m;
            return;
        }
        m = s.beta1 * m + (1 - s.beta1) * g;
        v = s.beta2 * v + (1 - s.beta2) * g * g;
        w -= s.learningRate * s.weightDecay * w;
        w -= s.learningRate * m / (1 - std::pow(s.beta1, steps)) /
             (std::sqrt(v / (1 - std::pow(s.beta2, steps))) + s.epsilon);
    }

    Optimizer settings;
    std::map<std::string, Numbers> weights;
    std::map<std::string, Numbers> first{};
    std::map<std::string, Numbers> second{};
    int steps = 0;
};

}  // namespace

TEMPLATE_TEST_CASE("Optimizers, clipping and schedules follow PyTorch", "[training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::string name = GENERATE("adamw", "cosine", "momentum", "sgd");
    const Regression model{.microBatches = GENERATE(1, 4)};
    CAPTURE(name, model.microBatches);
    Trainer trainer{*context,
                    model,
                    model.file,
                    {.optimizer = Regression::optimizerOf(name), .accumulates = model.microBatches > 1}};

    Numbers found;
    for (const StepResult& step : model.train(trainer)) {
        found.insert(found.end(), {step.loss, step.gradientNorm, step.learningRate});
    }
    checkClose(found, valuesOf(model.file, name + ".results"), 2e-5);
    model.checkEndsAsPyTorch(trainer, name);
}

TEMPLATE_TEST_CASE("Updates of many ragged tensors follow float64", "[training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    // More than two launches take, and sizes on each side of a pack's and a piece's.
    Dictated model{.sizes = {{"a", 8191}, {"b", 8192}, {"c", 8193}, {"z", 20001}},
                   .type = GENERATE(DType::F32, DType::BF16)};
    for (int size = 1; size <= 130; ++size) model.sizes["small" + std::to_string(size)] = size;
    const Optimizer optimizer =
        GENERATE(Optimizer{.learningRate = 0.01, .weightDecay = 0.1, .clipNorm = 3},
                 Optimizer{.algorithm = Algorithm::Sgd, .learningRate = 0.01, .weightDecay = 0.1, .momentum = 0.9});
    const bool accumulates = GENERATE(false, true);
    Trainer trainer{*context,
                    model,
                    RandomWeights{},
                    {.optimizer = optimizer, .accumulates = accumulates, .placement = Placement::Guarded}};

    ExactOptimizer exact{optimizer, valuesOf(*trainer.trainedWeights())};
    for (unsigned step = 0; step < 3; ++step) {
        std::map<std::string, Numbers> sums = model.write(trainer, step);
        const unsigned more = accumulates ? step : 0;
        for (unsigned i = 0; i < more; ++i) {
            trainer.accumulate();
            for (const auto& [name, values] : model.write(trainer, 10 * step + i)) {
                std::ranges::transform(values, sums[name], sums[name].begin(), std::plus{});
            }
        }
        const StepResult result = trainer.result(trainer.step());
        CHECK(result.loss == static_cast<float>(more + 1));
        CHECK_THAT(result.gradientNorm, Catch::Matchers::WithinRel(exact.step(sums), 1e-6));
    }
    for (const auto& [name, size] : model.sizes) {
        CAPTURE(name);
        const Numbers master = valuesOf(*trainer.trainedWeights(), name);
        checkClose(master, exact.weights[name], 1e-7);
        CHECK(download(*context, trainer.view(name)) == decode(model.type, encode(model.type, master)));
    }
}

TEMPLATE_TEST_CASE("A step that is not finite changes nothing, and is reported", "[training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Dictated model{.sizes = {{"a", 5}, {"b", 9000}}, .type = DType::BF16};
    const TrainerOptions options{.optimizer = {.weightDecay = 0.1, .clipNorm = 1},
                                 .accumulates = GENERATE(false, true)};
    const float bad = GENERATE(std::numeric_limits<float>::quiet_NaN(), -std::numeric_limits<float>::infinity());
    const bool isInLoss = GENERATE(false, true);
    Trainer calm{*context, model, RandomWeights{}, options};
    Trainer upset{*context, model, RandomWeights{}, options};

    for (unsigned step = 0; step < 3; ++step) {
        const std::map<std::string, Numbers> before = valuesOf(*upset.trainedWeights());
        model.write(upset, 99, isInLoss ? bad : 7);
        if (!isInLoss) upset.write("gradient.a", std::vector<float>{0, 0, 0, 0, bad});
        if (options.accumulates) {
            upset.accumulate();
            model.write(upset, 98);
        }
        CHECK(upset.result(upset.step()).skipped);
        CHECK(valuesOf(*upset.trainedWeights()) == before);
        CHECK(download(*context, upset.view("latest")) == before.at("latest"));

        // A moment or a count that had changed would show here.
        for (Trainer* const trainer : {&calm, &upset}) {
            model.write(*trainer, step, static_cast<float>(step) + 2);
            CHECK_FALSE(trainer->result(trainer->step()).skipped);
        }
        CHECK(valuesOf(*upset.trainedWeights()) == valuesOf(*calm.trainedWeights()));
        CHECK(valuesOf(*upset.trainedWeights(), "latest") == Numbers{step + 2.0});
    }
}

TEST_CASE("A schedule stays at zero past its end", "[training]") {
    const Optimizer optimizer{.schedule = GENERATE(Schedule::Linear, Schedule::Cosine), .totalSteps = 10};
    CHECK(optimizer.learningRateAt(0) == optimizer.learningRate);
    CHECK(optimizer.learningRateAt(10) == 0);
    CHECK(optimizer.learningRateAt(17) == 0);
}

TEST_CASE("An optimizer refuses settings that it cannot honour", "[training]") {
    const auto check = [](const Optimizer& optimizer, const char* words) {
        CHECK_REFUSED(optimizer.check(), std::invalid_argument, words);
    };
    check({.learningRate = -1}, "learning rate is -1");
    check({.learningRate = NAN}, "learning rate is nan");
    check({.weightDecay = INFINITY}, "weight decay is inf");
    check({.clipNorm = 0}, "clip gradients to is 0");
    check({.beta1 = 1}, "beta1 is 1");
    check({.beta2 = -0.5}, "beta2 is -0.5");
    check({.epsilon = 1e-50}, "epsilon is 1e-50");
    check({.momentum = 0.9}, "momentum is for SGD");
    check({.algorithm = Algorithm::Sgd, .beta1 = 0.5}, "are for AdamW");
    check({.warmupSteps = -1}, "warm-up has -1 steps");
    check({.schedule = Schedule::Cosine}, "needs the total of steps");
}
