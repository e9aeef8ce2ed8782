#include <functional>
#include <stdexcept>

#include "Substitutes/Formatted.h"

#include "Cli/Running.h"

namespace keel::cli {

void printJson(const Json& result) {
    printResult(result.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
}

EncodeOptions encodeOptionsOf(const Arguments& arguments) {
    return {.addSpecialTokens = !arguments.noSpecialTokens};
}

GeneratorOptions generatorOptionsOf(const Arguments& arguments) {
    GeneratorOptions options{.context = arguments.context,
                             .sequences = arguments.sequences.value_or(1),
                             .chunk = arguments.chunk,
                             .replay = !arguments.noReplay};
    if (arguments.weights) options.setWeights(*arguments.weights);
    return options;
}

TextEncoderOptions textOptionsOf(const Arguments& arguments) {
    TextEncoderOptions options{.context = arguments.context,
                               .sequences = arguments.sequences,
                               .chunk = arguments.chunk,
                               .replay = !arguments.noReplay};
    if (arguments.weights) options.setWeights(*arguments.weights);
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
    return formatted("{} ({}){}", name(), context->getSpec().name, whyNoGpu.empty() ? "" : ", since " + whyNoGpu);
}

}  // namespace keel::cli
