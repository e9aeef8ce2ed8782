// A program that returns from main with a model still alive, which must end quietly.

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

import Keel;

namespace {

std::unique_ptr<keel::IExecutionContext> context;
std::optional<keel::Generator> generator;

}  // namespace

int main(int /*argc*/, char** argv) try {
    context = keel::makeContext(keel::DeviceId::cuda(0));
    generator.emplace(*context, argv[1]);
    generator->generate({.prompt = {1, 2, 3}}, [](int) { return false; });
    return 0;
} catch (...) {
    return 1;
}
