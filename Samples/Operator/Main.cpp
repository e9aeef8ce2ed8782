// A network operator of one's own, with a gradient. Its kernel takes a temporary from a scratchpad.

#include <functional>
#include <iostream>
#include <vector>

#include "Polynomial.h"

import Keel;

using namespace keel;

std::vector<float> derivativeOf(std::vector<float> coefficients) {
    if (coefficients.size() < 2) return {0};
    coefficients.pop_back();
    auto power = static_cast<float>(coefficients.size());
    for (float& coefficient : coefficients) coefficient *= power--;
    return coefficients;
}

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
    Value y = x.graph().add("polynomial", setup).front();
    y.graph().defineGradient(y, [=](Backward& pass) {
        const Value slope = polynomial(x, derivativeOf(coefficients));
        pass.add(x, pass.of(y) * slope);
    });
    return y;
}

int main() try {
    const auto context = makeBestContext();
    Graph graph{context->getSpec()};
    const Value x = graph.input("x", DType::F32, {4});
    graph.requireGradient(x);
    const Value y = activate(polynomial(x, {1, 0, -4}), Activation::Relu);
    graph.output("y", y);
    graph.output("slopes", gradients(reduce(y, Reduction::Sum), {x}).front());

    Network network{*context, Plan{graph}};
    network.write("x", std::vector<float>{1, 2, 3, 4});
    network.run();
    std::cout << "relu(x^2 - 4):";
    for (const float value : network.read<float>("y")) std::cout << ' ' << value;
    std::cout << "\nits slopes:";
    for (const float slope : network.read<float>("slopes")) std::cout << ' ' << slope;
    std::cout << '\n';
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
