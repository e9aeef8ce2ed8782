// A network operator of one's own, whose kernel takes a temporary from a scratchpad.

#include <functional>
#include <iostream>
#include <vector>

#include "Polynomial.h"

import Keel;

using namespace keel;

Value polynomial(const Value& x, const std::vector<float>& coefficients) {
    const auto terms = static_cast<int>(coefficients.size());
    const std::int64_t size = x.shape().elements();
    const Operator setup = [&](NodeSetup& node) -> Launch {
        node.require("the input", x, DType::F32, x.shape());
        const Slot in = node.read(x);
        const Slot out = node.output(DType::F32, x.shape());
        const Slot scratch = node.scratch(DType::F32, {terms});  // Now part of the footprint.

        return [=](const LaunchContext& at) {
            ReservedScratchpad scratchpad{at.context(), at.memory(scratch)};
            const KernelContext kernel = at.context().getKernelContext(scratchpad);
            const float* const onDevice = scratchpad.toGpu(coefficients);
#if KEEL_HAS_CUDA
            if (kernel.onGpu())
                return polynomialOnGpu(kernel, onDevice, terms, at.as<float>(in), at.as<float>(out), size);
#endif
            kernel.cpu.threads->forRows(size, terms, [&](std::int64_t i) {
                at.as<float>(out)[i] = evaluate(onDevice, terms, at.as<float>(in)[i]);
            });
        };
    };
    return x.graph().add("polynomial", setup).front();
}

int main() try {
    const auto context = makeBestContext();
    Graph graph{context->getSpec()};
    graph.output("y", activate(polynomial(graph.input("x", DType::F32, {4}), {1, 0, -4}), Activation::Relu));

    Network network{*context, Plan{graph}};
    network.write("x", std::vector<float>{1, 2, 3, 4});
    network.run();
    std::cout << "relu(x^2 - 4):";
    for (const float y : network.read<float>("y")) std::cout << ' ' << y;
    std::cout << '\n';
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
