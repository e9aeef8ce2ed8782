module;

#include <cstddef>
#include <functional>
#include <memory>
#include <ranges>
#include <span>
#include <string_view>
#include <vector>

export module Keel.Graph:Network;

import Keel.Compute;
import :Footprint;
import :Plan;

export namespace keel {

/// Weights drawn by the context's random fills.
struct RandomWeights {};

/// Where a network's weights come from. It refers to its source, which is needed only during the load.
class Weights {
public:
    /// For a plan that has none.
    Weights() = default;
    Weights(const WeightSource& source) noexcept : source_(&source) {}  // NOLINT(google-explicit-constructor)
    Weights(RandomWeights /*tag*/) noexcept : random_(true) {}          // NOLINT(google-explicit-constructor)

    const WeightSource* source() const noexcept { return source_; }
    bool isRandom() const noexcept { return random_; }

private:
    const WeightSource* source_ = nullptr;
    bool random_ = false;
};

using LoadProgress = std::function<void(std::size_t doneBytes, std::size_t totalBytes)>;

struct NetworkOptions {
    bool replay = true;  ///< Whether to record each graph once and replay it, where the device can.
    LoadProgress onProgress;
};

/// A plan bound to a context, which must outlive it. All its memory is allocated by the constructor.
class Network {
public:
    /// Allocates, loads the weights and waits for them. Throws std::runtime_error if a stored tensor is missing or
    /// has the wrong shape, and OutOfMemory if the plan does not fit; the context stays usable.
    Network(IExecutionContext& context, const Plan& plan, const Weights& weights = {},
            const NetworkOptions& options = {});
    Network(Network&&) noexcept;
    Network& operator=(Network&&) noexcept;
    /// Waits for the context.
    ~Network();

    IExecutionContext& context() const noexcept;
    const Plan& plan() const noexcept;

    /// The device memory of an input, output, state or weight, with its shape in one of the plan's graphs.
    TensorView view(std::string_view name, std::size_t graph = 0) const;

    /// Enqueues an upload of the tensor's bytes, as many as it has in one of the graphs. The data may be reused at
    /// once.
    template <std::ranges::contiguous_range Range>
    void write(std::string_view name, const Range& data) {
        writeBytes(name, std::as_bytes(std::span{data}));
    }

    /// Enqueues one of the plan's graphs. It allocates nothing and waits for nothing.
    void run(std::size_t graph = 0);

    /// Waits, and returns a copy of the tensor's bytes.
    template <class T>
    std::vector<T> read(std::string_view name, std::size_t graph = 0) const {
        std::vector<T> data(countOf(name, graph, sizeof(T)));
        context().download(std::as_writable_bytes(std::span{data}), view(name, graph).data);
        return data;
    }

private:
    void writeBytes(std::string_view name, std::span<const std::byte> bytes);
    std::size_t countOf(std::string_view name, std::size_t graph, std::size_t elementBytes) const;

    struct Binding;
    std::unique_ptr<Binding> binding_;
};

}  // namespace keel
