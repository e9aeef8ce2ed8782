// An application with its own stream, memory and CUDA graph, and a Keel network in the middle of that graph.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <iostream>
#include <span>
#include <vector>

#include "../Check.h"
#include "Kernels.h"

import Keel;

using namespace keel;

namespace {

template <class T>
T* allocate(std::size_t count) {
    void* data = nullptr;
    check(cudaMalloc(&data, count * sizeof(T)));
    return static_cast<T*>(data);
}

Plan planFor(const DeviceSpec& target) {
    Graph graph{target};
    const Value x = graph.input("x", DType::F32, {1, width});
    graph.output("y", activate(linear(x, "fc", {.features = width}), Activation::Relu));
    return Plan{graph};
}

}  // namespace

int main() try {
    if (const DeviceList list = listDevices(); !list.whyNoGpu.empty()) {
        std::cout << "this sample needs a GPU, but " << list.whyNoGpu << '\n';
        return 0;
    }
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    auto* const x = allocate<float>(width);
    auto* const y = allocate<float>(width);
    auto* const tally = allocate<Tally>(1);
    check(cudaMemsetAsync(tally, 0, sizeof *tally, stream));

    CudaExecutionContext context{DeviceId::cuda(0), stream};
    const Plan plan = planFor(context.getSpec());
    const std::size_t bytes = plan.footprint().networkBytes();
    Network network{context, plan, RandomWeights{}, {.replay = false, .memory = {allocate<std::byte>(bytes), bytes}}};
    std::vector<float> twice(width * width);
    for (int i = 0; i < width; ++i) twice[i * width + i] = 2;
    network.write("fc.weight", twice);
    network.write("fc.bias", std::vector<float>(width, 1));
    network.warmUp();
    network.bind("x", x);
    network.bind("y", y);
    const std::size_t allocations = context.getMemoryUse().allocations;

    cudaGraph_t graph = nullptr;
    cudaGraphExec_t frame = nullptr;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    produce(stream, tally, x);
    network.run();
    consume(stream, tally, y);
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiate(&frame, graph));

    for (int i = 0; i < 10'000; ++i) check(cudaGraphLaunch(frame, stream));
    Tally result{};
    context.download(std::as_writable_bytes(std::span{&result, 1}), tally);
    std::cout << result.frames << " frames, " << result.wrong << " wrong values, "
              << context.getMemoryUse().allocations - allocations << " allocations\n";
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
