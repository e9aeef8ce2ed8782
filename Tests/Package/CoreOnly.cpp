// Uses Keel without its pipelines.

#include <exception>
#include <iostream>

import Keel.Devices;
import Keel.Models;

int main() try {
    const auto model = keel::ModelConfig::fromJson(R"({"model_type": "gpt2"})");
    std::cout << keel::Generator::footprint(keel::DeviceSpec::named("h100"), model).weights / sizeof(float) << '\n';
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
