// From an image file to its labels. Usage: sample-classify [MODEL IMAGE], such as google/vit-base-patch16-224 cat.jpg

#include <cstddef>
#include <exception>
#include <filesystem>
#include <iostream>
#include <vector>

import Keel;

int main(int argc, char** argv) try {
    const auto folder = keel::findModelFolder(argc > 2 ? argv[1] : "Tests/Data/Models/vit");
    const std::vector<std::filesystem::path> files{argc > 2 ? argv[2] : "Tests/Data/Vision/wide.jpg"};
    const auto context = keel::makeBestContext();
    keel::ImageClassifier classifier{*context, folder, {.model = {.type = keel::DType::F16}}};

    for (const keel::Classification& answer : classifier.classify(files)) {
        for (const std::size_t label : answer.top(3)) {
            std::cout << answer.probabilities[label] << "  " << classifier.config().labels[label] << '\n';
        }
    }
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
