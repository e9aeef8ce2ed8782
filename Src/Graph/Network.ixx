module;

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <vector>

export module Keel.Graph:Network;

import Keel.Compute;
import :Footprint;
import :HostElement;
import :Plan;
import :Weights;

namespace keel {
struct Binding;
}

export namespace keel {

using LoadProgress = std::function<void(std::size_t doneBytes, std::size_t totalBytes)>;

struct NetworkOptions {
    bool replay = true;  ///< Whether to record each graph once and replay it, where the device can.
    LoadProgress onProgress;
    /// Device memory to live in, instead of allocating: Footprint::networkBytes(), less any shared weights, aligned to
    /// bufferAlignment. It must outlive the network, and whatever shares its weights.
    std::span<std::byte> memory;
};

struct NodeProfile {
    std::string name;
    double seconds = 0;
    std::size_t bytes = 0;  ///< Of the operands and results that it moves. State, such as a cache, is left out.
};

/// A plan bound to a context, which must outlive it. All its memory is allocated by the constructor.
class Network {
public:
    /// Allocates, loads the weights and waits for them. Throws std::runtime_error if a stored tensor is missing or
    /// has the wrong shape, and OutOfMemory if the plan does not fit; the context stays usable.
    Network(IExecutionContext& context, const Plan& plan, const WeightsView& weights = {},
            const NetworkOptions& options = {});
    Network(Network&&) noexcept;
    Network& operator=(Network&&) noexcept;
    /// Waits for the context.
    ~Network();

    IExecutionContext& context() const noexcept;
    const Plan& plan() const noexcept;

    /// For another network on this device to share, on any context and thread. Its plan may have other shapes. The
    /// weights last as long as the result, or any network that uses them.
    Weights weights() const noexcept;
    /// The weights under their stored names and in their stored layout, as SafeTensors::write takes them. Quantized
    /// ones are unpacked to fp32, derived ones stay derived, and what no slice took is zero. Reading them needs the
    /// context, and waits for it.
    std::unique_ptr<WeightSource> storedWeights() const;

    /// The device memory of an input, output, state or weight, with its shape in one of the plan's graphs.
    TensorView view(std::string_view name, std::size_t graph = 0) const;

    /// Enqueues an upload of the tensor's bytes, as many as it has in one of the graphs. The data may be reused at
    /// once. Nothing is converted, so numbers of another type throw std::invalid_argument. An integer's sign does not
    /// count, 16-bit integers may hold the bits of fp16 or bf16, and bytes may hold anything.
    template <std::ranges::contiguous_range Range>
    void write(std::string_view name, const Range& data) {
        writeBytes(name, std::as_bytes(std::span{data}),
                   detail::typeOfHostElement<std::ranges::range_value_t<Range>>());
    }

    /// Keeps an input or an output in the caller's device memory from now on, or with null in the network's own again.
    /// The memory must be aligned to 16 bytes, hold the tensor at its largest, and overlap no other bound tensor. A
    /// graph that uses it is recorded again at its next run, so turn replay off if addresses change with every run.
    void bind(std::string_view name, void* memory);
    /// The same, with the type and the shape checked.
    void bind(std::string_view name, const TensorView& memory);

    /// Enqueues one of the plan's graphs. It allocates nothing and waits for nothing. If the caller is capturing the
    /// context's stream, the graph's kernels join that capture.
    void run(std::size_t graph = 0);

    /// Runs every graph on the present inputs, zeroes the state again and waits, so that the next run pays for nothing
    /// that happens only once. It leaves out a graph that changes weights, and `profile` refuses one.
    void warmUp();
    /// Runs a graph a few times, state updates included, and gives each node's median time. Nodes that would overlap
    /// do not while they are timed, so the times add up to more than a run takes.
    std::vector<NodeProfile> profile(std::size_t graph = 0);

    /// Waits, and returns a copy of the tensor. T must suit it, as for write().
    template <class T>
    std::vector<T> read(std::string_view name, std::size_t graph = 0) const {
        std::vector<T> data(countOf(name, graph, sizeof(T), detail::typeOfHostElement<T>()));
        readBytes(name, graph, std::as_writable_bytes(std::span{data}));
        return data;
    }

private:
    void writeBytes(std::string_view name, std::span<const std::byte> bytes, std::optional<DType> type);
    void readBytes(std::string_view name, std::size_t graph, std::span<std::byte> bytes) const;
    std::size_t countOf(std::string_view name, std::size_t graph, std::size_t elementBytes,
                        std::optional<DType> type) const;

    Weights weights_;
    std::unique_ptr<Binding> binding_;
};

}  // namespace keel
