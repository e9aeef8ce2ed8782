// A layer made of general operations alone.

#include <cstdint>
#include <exception>
#include <iostream>
#include <vector>

import Keel;

using namespace keel;

namespace {

/// For each query, the three most similar of the passages, by the cosine of their vectors.
TopK nearest(const Value& queries, const Value& passages) {
    const auto unit = [](const Value& x) {
        const Value squares = reduce(x * x, Reduction::Sum, {.axes = {-1}, .keepAxes = true});
        return x * unary(squares + 1e-12, Unary::Rsqrt);
    };
    return topK(batchedMatmul(unit(queries), unit(passages), {.transposeB = true}), 3);
}

}  // namespace

int main() try {
    const auto context = makeBestContext();
    Graph graph{context->getSpec()};
    const TopK top = nearest(graph.input("queries", DType::F32, {1, 2}), graph.input("passages", DType::F32, {4, 2}));
    graph.output("indices", top.indices);

    Network network{*context, Plan{graph}};
    network.write("queries", std::vector<float>{1, 1});
    network.write("passages", std::vector<float>{9, 0, -1, -1, 1, 2, 3, 3});
    network.run();
    std::cout << "nearest:";
    for (const std::int32_t index : network.read<std::int32_t>("indices")) std::cout << ' ' << index;
    std::cout << '\n';
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
