#include <algorithm>
#include <charconv>
#include <cstddef>
#include <exception>
#include <functional>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"

#include "Cli/EncoderRun.h"

namespace keel::cli {

EncoderRun::EncoderRun(const Arguments& given, std::string key)
    : arguments(given),
      files(filesOf(given)),
      model(readModel(files)),
      device(given),
      results(given.json, std::move(key)) {}

bool EncoderRun::takesImages(std::string_view does) const {
    const bool hasImages = !arguments.images.empty();
    if (hasImages ? model.spec().textEncoder.has_value() : model.spec().imageEncoder.has_value()) {
        throw std::runtime_error(
            formatted("a {} model {} {}", model.modelType, does,
                      hasImages ? "the lines of a text: give it with --file" : "images: name them without --file"));
    }
    return hasImages;
}

void EncoderRun::measure(std::size_t plannedBytes, const std::function<void()>& work) {
    const std::size_t allocationsBefore = device.context->getMemoryUse().allocations;
    try {
        work();
    } catch (const std::exception& error) {
        results.fail(error.what());
        throw;
    }
    const MemoryUse use = device.context->getMemoryUse();
    results.finish({{"device", device.name()},
                    {"plannedBytes", plannedBytes},
                    {"allocatedBytes", use.deviceBytes},
                    {"allocationsWhileRunning", use.allocations - allocationsBefore}});
}

void EncoderRun::add(const char* key, std::string_view input, const Classification& answer) {
    const ModelSpec& spec = model.spec();
    const ClassLabels& labels = spec.textEncoder ? spec.textEncoder->labels : spec.imageEncoder.value().labels;
    const bool isRegression = labels.problem == ProblemType::Regression;
    std::vector<std::size_t> shown = answer.top(arguments.top.value_or(isRegression ? labels.names.size() : 5));
    // A regression's values measure different things, so none is ahead of another.
    if (isRegression) std::iota(shown.begin(), shown.end(), 0);

    Json entries = Json::array();
    std::string text = escapeControls(input) + "\n";
    for (const std::size_t label : shown) {
        entries.push_back({{"label", labels.names[label]},
                           {isRegression ? "value" : "probability", answer.probabilities[label]},
                           {"index", label},
                           {"logit", answer.logits[label]}});
        text += formatted("  {:.4f}  {}\n", answer.probabilities[label], escapeControls(labels.names[label]));
    }
    results.add(results.isJson() ? toText({{key, input}, {"labels", entries}}) : text);
}

std::string join(std::span<const float> numbers, char separator) {
    constexpr std::size_t longestFloat = 16;
    std::string text(numbers.size() * (longestFloat + 1), separator);
    char* end = text.data();
    for (const float number : numbers) end = std::to_chars(end, end + longestFloat, number).ptr + 1;
    text.resize(end - text.data() - 1);
    return text;
}

}  // namespace keel::cli
