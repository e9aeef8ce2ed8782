module;

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "Operations/Reference.h"

export module Keel.Test.Trial;

export import Keel.Test;

export namespace keel::test {

/// Runs a problem from one of the kernel headers, for cases that no operation would make.
template <class Problem>
void launchOn(IExecutionContext& context, const Problem& problem) {
#if KEEL_HAS_CUDA
    if (context.getDeviceId().type == DeviceType::Cuda) return launch(detail::queueOf(context), problem);
#endif
    launch(dynamic_cast<CpuExecutionContext&>(context).getThreads(), problem);
}

/// An input of the graph, and its exact values.
struct Operand {
    Value value;
    reference::Matrix exact;
};

/// How a result is rounded on its way: to the graph's type, or with its input rounded to FP8. Tensor cores truncate
/// as they add, which shows in an fp32 result of thousands of terms.
enum class Rounded : std::uint8_t { Once, Repeatedly, ThroughFp8, LongTruncatedSum };

/// One operator case: a graph on random data, and what float64 says that it should give.
class Trial {
public:
    Trial(IExecutionContext& context, DType type, Purpose purpose = Purpose::Inference, PolicyByName policy = {});

    DType type() const { return type_; }
    Graph graph() const { return graph_; }

    /// Normal values, rounded to the type.
    reference::Matrix random(std::int64_t rows, std::int64_t width, double deviation = 1, double mean = 0);
    Value input(const reference::Matrix& values, DType type);
    Operand input(std::int64_t rows, std::int64_t width, double deviation = 1, double mean = 0);
    Value indices(const std::vector<std::int32_t>& values, const TensorShape& shape);
    Value indices(const std::vector<std::int32_t>& values);
    /// These store a random weight under the name, and return it.
    reference::Matrix matrix(const std::string& name, std::int64_t rows, std::int64_t width, double deviation);
    reference::Matrix vector(const std::string& name, std::int64_t width, double mean = 0);

    /// Stores a random weight, and returns the values that it has once it is quantized.
    reference::Matrix quantized(const std::string& name, std::int64_t rows, std::int64_t width, Quantization format);
    const DeviceSpec& target() const { return context_.getSpec(); }

    /// The state is full of NaN when the graph first runs.
    void poison(const std::string& state);
    void expect(const Value& result, reference::Matrix exact, Rounded rounded = Rounded::Once);

    /// Runs the graph on guarded memory and checks it, then checks that a packed, replayed run gives the same bits.
    void run() { runAndCheck(); }

protected:
    using Results = std::map<std::string, std::vector<double>>;

    Value addInput(DType type, const TensorShape& shape, std::vector<std::byte> bytes, std::string name = {});
    HostWeights& weights() { return weights_; }
    /// Makes the value one of the results, with nothing expected of it.
    void keep(const std::string& name, const Value& result);
    Results runAndCheck();

    /// How far a result of this type may be from its exact value, for each unit of its size, on average.
    double toleranceOf(DType type, Rounded rounded) const;
    /// `scale` is the root mean square of the exact values, of which these may be a sample.
    void compare(const std::vector<double>& found, const reference::Matrix& exact, DType type, Rounded rounded,
                 std::optional<double> scale = {}) const;

private:
    struct Expectation {
        reference::Matrix exact;
        Rounded rounded;
    };

    Results runWith(Placement placement, bool replay, int runs);

    IExecutionContext& context_;
    DType type_;
    Graph graph_;
    HostWeights weights_;
    unsigned seed_ = 0;
    std::map<std::string, std::vector<std::byte>> inputs_;
    std::vector<std::string> poisoned_;
    std::map<std::string, Expectation> expected_;
    std::map<std::string, DType> types_;
};

struct Case {
    std::string name;
    std::function<void(Trial&)> build;
    bool takesFp32 = true;
};

/// Runs each case in each type, as a section of its own.
void runCases(IExecutionContext& context, const std::vector<Case>& cases);
/// For Scripts/check-kernels: the GPU. The test runs twice, with and without Hopper's features.
std::unique_ptr<IExecutionContext> contextForSmallCases();
/// Runs the cases with these names there.
void runSmallCases(const std::vector<Case>& cases, const std::vector<std::string>& names);

}  // namespace keel::test
