module;

#include <cstdint>
#include <optional>

export module Keel.Training:Optimizer;

export namespace keel {

enum class Algorithm : std::uint8_t { AdamW, Sgd };

/// How the learning rate goes on after its warm-up. Both decays end at zero.
enum class Schedule : std::uint8_t { Constant, Linear, Cosine };

/// The algorithms are PyTorch's, and the schedules are those of transformers.
struct Optimizer {
    Algorithm algorithm = Algorithm::AdamW;
    double learningRate = 1e-3;
    double weightDecay = 0;
    /// Whether weight decay reaches weights of one axis: biases and norms. It does in PyTorch, and does not in the
    /// Trainer of transformers.
    bool decaysVectors = true;
    /// Gradients are scaled down to this norm, taken over all of them together.
    std::optional<double> clipNorm;

    // For AdamW.
    double beta1 = 0.9;
    double beta2 = 0.999;
    double epsilon = 1e-8;
    // For SGD.
    double momentum = 0;

    Schedule schedule = Schedule::Constant;
    std::int64_t warmupSteps = 0;  ///< The rate rises from zero over these.
    std::int64_t totalSteps = 0;   ///< Where a decay ends, warm-up included.

    /// Throws std::invalid_argument, naming a setting that is out of range or that the algorithm would ignore.
    void check() const;
    /// Steps count from zero.
    double learningRateAt(std::int64_t step) const;

    bool operator==(const Optimizer&) const = default;
};

}  // namespace keel
