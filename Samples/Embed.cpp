// Semantic search. Usage: sample-embed [MODEL], such as sentence-transformers/all-MiniLM-L6-v2

#include <cmath>
#include <cstddef>
#include <exception>
#include <filesystem>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

import Keel;

namespace {

float cosine(const std::vector<float>& a, const std::vector<float>& b) {
    const auto dot = [](const auto& x, const auto& y) {
        return std::inner_product(x.begin(), x.end(), y.begin(), 0.0F);
    };
    return dot(a, b) / std::sqrt(dot(a, a) * dot(b, b));
}

}  // namespace

int main(int argc, char** argv) try {
    const auto folder = keel::findModelFolder(argc > 1 ? argv[1] : "Tests/Data/Models/bert");
    const auto context = keel::makeBestContext();
    keel::TextEncoder encoder{*context, folder, {.type = keel::DType::F16}};

    const std::vector<std::string> texts{"How do boats stay upright?", "A heavy keel stops a yacht from capsizing.",
                                         "The bakery opens at six."};
    const std::vector<std::vector<float>> vectors = encoder.embed(texts);
    for (std::size_t i = 0; i < texts.size(); ++i)
        std::cout << cosine(vectors[0], vectors[i]) << "  " << texts[i] << '\n';
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
