#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../Compute/MemoryKind.h"
#include "Argument.h"
#include "BatchOperator.h"

namespace keel {

/// Where an operator runs. A mixed one reads from the host and writes to the GPU.
enum class Backend : std::uint8_t { Cpu, Gpu, Mixed };

/// "cpu", "gpu" or "mixed".
std::string_view toString(Backend backend) noexcept;

/// One operator of a pipeline.
struct OperatorSpec {
    std::string type;
    std::string name;
    Backend backend = Backend::Cpu;
    std::vector<Edge> inputs;
    std::vector<Edge> outputs;
    OperatorArguments arguments;

    bool operator==(const OperatorSpec&) const = default;
};

/// A numeric argument that may be the same for all samples or come from an edge. Errors are SampleErrors that name it.
class SampleArgument {
public:
    /// Whether the pipeline gave it. If not, it reads as its default.
    bool isGiven() const noexcept { return isGiven_; }
    bool isPerSample() const noexcept { return input_.has_value(); }

    /// The sample's one value.
    double scalar(const Workspace& workspace, std::size_t sample) const;
    std::vector<double> values(const Workspace& workspace, std::size_t sample) const;
    /// A value that is the same for all samples has one axis.
    TensorShape shape(const Workspace& workspace, std::size_t sample) const;

private:
    friend class OperatorSetup;

    std::string name_;
    bool isGiven_ = false;
    std::optional<std::size_t> input_;
    std::vector<double> constant_;
};

/// Memory that lasts from batch to batch, until the pointer goes. It is counted to the operator, and against the
/// pipeline's caps. Freeing it is not a fence.
using LastingAllocator = std::function<std::shared_ptr<void>(MemoryKind kind, std::size_t bytes)>;

/// What an operator is made from. The arguments have been checked against its type's parameters.
class OperatorSetup {
public:
    OperatorSetup(const OperatorSpec& spec, std::size_t maxBatchSize, LastingAllocator allocator)
        : spec_(spec), maxBatchSize_(maxBatchSize), allocator_(std::move(allocator)) {}

    const OperatorSpec& spec() const noexcept { return spec_; }
    Backend backend() const noexcept { return spec_.backend; }
    std::size_t maxBatchSize() const noexcept { return maxBatchSize_; }
    const LastingAllocator& allocator() const noexcept { return allocator_; }

    bool has(std::string_view name) const { return spec_.arguments.contains(name); }
    bool flag(std::string_view name, bool fallback) const;
    std::int64_t integer(std::string_view name, std::int64_t fallback) const;
    float real(std::string_view name, float fallback) const;
    std::string text(std::string_view name, std::string_view fallback = {}) const;
    /// Nothing if it is absent or -1.
    std::optional<DType> type(std::string_view name) const;

    // Lists, which are empty if they are absent.

    std::vector<std::int64_t> integers(std::string_view name) const;
    std::vector<float> reals(std::string_view name) const;
    std::vector<std::string> texts(std::string_view name) const;

    SampleArgument perSample(std::string_view name, std::vector<double> fallback = {}) const;

    /// The place of a text among the options, of which the first is the default. Refuses any other text.
    std::size_t choice(std::string_view name, std::initializer_list<std::string_view> options) const;

    /// Throws std::invalid_argument: "the argument 'NAME' PROBLEM".
    [[noreturn]] static void refuse(std::string_view name, const std::string& problem);

private:
    const OperatorSpec& spec_;
    std::size_t maxBatchSize_;
    LastingAllocator allocator_;
};

struct Parameter {
    enum Kind : std::uint8_t { Flag, Integer, Real, Text, Integers, Reals, Texts };
    enum Source : std::uint8_t { Fixed, PerSample };

    std::string name;
    Kind kind = Integer;
    Source source = Fixed;
};

/// Where an operator wants an input.
enum class InputPlace : std::uint8_t {
    WithOperator,  ///< On the GPU for an operator there, and otherwise on the host.
    Host,
    Anywhere,  ///< It reads no elements, so they are never copied for it.
};

/// A kind of operator. A pipeline refuses, by name, whatever this does not allow.
struct OperatorType {
    struct Count {
        std::size_t least = 1;
        std::size_t most = 1;
    };

    std::string name;
    /// Called with the pipeline's GPU current, unless the operator is on the CPU.
    std::function<std::unique_ptr<BatchOperator>(const OperatorSetup&)> make;
    /// Every operator also takes `seed`, `preserve`, `preserve_name`, `bytes_per_sample_hint` and any name that starts
    /// with an underscore.
    std::vector<Parameter> parameters;
    Count inputs;
    Count outputs;
    std::vector<Backend> backends{Backend::Cpu, Backend::Gpu};
    std::vector<InputPlace> inputPlaces;  ///< For its first inputs. The rest are with the operator.

    InputPlace placeOf(std::size_t input) const noexcept {
        return input < inputPlaces.size() ? inputPlaces[input] : InputPlace::WithOperator;
    }
};

/// The `make` of an operator that is constructed from its set-up.
template <class Operator>
std::unique_ptr<BatchOperator> makeOperator(const OperatorSetup& setup) {
    return std::make_unique<Operator>(setup);
}

}  // namespace keel
