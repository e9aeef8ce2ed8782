// Splits a model over the devices of a list, or over the processes that mpirun starts.

#include <exception>
#include <iostream>
#include <memory>
#include <vector>

import Keel;

int main(int argc, char** argv) try {
    const char* const folder = argc > 1 ? argv[1] : "Models/keel-tiny";
    const char* const devices = argc > 2 ? argv[2] : "cpu,cpu";

    const auto context = keel::joinRanks(devices);
    if (!context->getSpec().rank.isFirst()) {
        keel::Generator::follow(*context, folder);
        return 0;
    }
    keel::Generator generator{*context, folder};

    const keel::Tokenizer tokenizer{folder};
    std::cout << tokenizer.decode(generator.generate({tokenizer.encode("It was a fine morning"), 20}).ids) << '\n';
    for (const keel::RankMemory& rank : generator.rankMemory())
        std::cout << keel::toString(rank.device) << " holds " << keel::formatBytes(rank.allocatedBytes) << '\n';
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
