// The formats on their own: a model's folder, a pair of texts, DLPack and a serialized pipeline.

#include <dlpack/dlpack.h>

#include <exception>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

import Keel;

namespace {

void readFolder(const char* nameOrPath) {
    const auto folder = keel::findModelFolder(nameOrPath);
    const auto config = keel::ModelConfig::read(folder);
    const keel::SafeTensors weights{folder};
    const keel::Tokenizer tokenizer{folder};
    const auto ids = tokenizer.encode(keel::readTextFile("README.md"));
    std::cout << config.layers << " layers, " << weights.names().size() << " tensors, " << ids.size() << " tokens\n";

    const keel::Encoding pair = tokenizer.encodePair("Who is there?", "Nobody at all.", {.truncateTo = 8});
    std::cout << "a pair of " << pair.ids.size() << " tokens, ending in segment " << pair.segments.back() << '\n';

    const std::string text = "Zoë is here";
    for (const auto& [id, range, word] : tokenizer.encodeWithOffsets(text)) {
        std::cout << id << " is '" << text.substr(range.begin, range.end - range.begin) << "'\n";
    }
}

void exchangeTensor() {
    std::vector<float> values(6);
    const keel::TensorView view{values.data(), keel::DType::F32, {2, 3}};
    DLManagedTensorVersioned* const described = keel::toDLPack(view, keel::DeviceId::cpu());
    const keel::TensorView borrowed = keel::fromDLPack(*described, keel::DeviceId::cpu());
    described->deleter(described);
    std::cout << "borrowed " << toString(borrowed.shape) << '\n';
}

void rewritePipeline(const char* path) {
    std::ifstream file{path, std::ios::binary};
    const std::string bytes{std::istreambuf_iterator{file}, {}};
    const auto [graph, options] = keel::parsePipeline(bytes);  // From DALI's Pipeline.serialize(), or from:
    const std::string same = keel::serializePipeline(graph, options);
    std::cout << "batches of " << keel::parsePipeline(same).options.batchSize << '\n';
}

}  // namespace

int main() try {
    readFolder("Tests/Data/Models/bert");
    exchangeTensor();
    rewritePipeline("Tests/Data/Dali/source_cast/pipeline.pb");
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
