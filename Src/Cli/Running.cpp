#include <format>
#include <functional>
#include <stdexcept>

#include "Cli/Running.h"

namespace keel::cli {

void printJson(const Json& result) {
    printResult(result.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
}

GeneratorOptions generatorOptionsOf(const Arguments& arguments) {
    GeneratorOptions options{.context = arguments.context,
                             .sequences = arguments.sequences.value_or(1),
                             .chunk = arguments.chunk,
                             .replay = !arguments.noReplay};
    if (arguments.weights) options.setWeights(*arguments.weights);
    return options;
}

TextEncoderOptions textOptionsOf(const Arguments& arguments, const DeviceSpec& target, const ModelConfig& model) {
    TextEncoderOptions options{.context = arguments.context, .chunk = arguments.chunk, .replay = !arguments.noReplay};
    if (arguments.weights) options.setWeights(*arguments.weights);
    options = TextEncoder::resolve(target, model, options);
    if (arguments.sequences && !arguments.chunk) options.chunk = *arguments.sequences * options.context.value();
    return options;
}

ImageEncoderOptions imageOptionsOf(const Arguments& arguments) {
    if (arguments.context || arguments.chunk || arguments.truncate) {
        throw std::runtime_error(
            "--context, --chunk and --truncate are for text; --sequences says how many images run together");
    }
    ImageEncoderOptions options{.batch = arguments.sequences, .replay = !arguments.noReplay};
    if (arguments.weights) options.setWeights(*arguments.weights);
    return options;
}

ChosenDevice::ChosenDevice(const Arguments& arguments)
    : context(arguments.device == "auto" ? makeBestContext(&whyNoGpu)
                                         : makeContext(DeviceId::parse(arguments.device))) {}

std::string ChosenDevice::describe() const {
    return std::format("{} ({}){}", name(), context->getSpec().name, whyNoGpu.empty() ? "" : ", since " + whyNoGpu);
}

}  // namespace keel::cli
