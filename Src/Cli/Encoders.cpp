// The commands that run an encoder.

#include <algorithm>
#include <filesystem>
#include <format>
#include <functional>
#include <iterator>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "Common/Format.h"

#include "Cli/Commands.h"
#include "Cli/Running.h"

namespace keel::cli {
namespace {

/// Blank lines count, so that results keep their line numbers.
std::vector<std::string> readLines(const std::string& file) {
    const std::string text = readTextFile(file);
    std::vector<std::string> lines;
    for (std::size_t start = 0; start < text.size();) {
        const std::size_t end = std::min(text.find_first_of("\r\n", start), text.size());
        lines.push_back(text.substr(start, end - start));
        start = end + (text.compare(end, 2, "\r\n") == 0 ? 2 : 1);
    }
    return lines;
}

/// A command's run of a model, and the memory that it took.
class Run {
public:
    explicit Run(const Arguments& arguments)
        : arguments_(arguments), folder_(findModelFolder(arguments.model)), device_(arguments) {}

    const ModelConfig& model() const { return model_; }

    /// What `work(encoder, options)` gives, where the texts are the file's lines.
    template <class Work>
    auto onLines(const Work& work) {
        TextEncoderOptions options = textOptionsOf(arguments_);
        TextEncoder encoder = withProgress([&](const LoadProgress& show) {
            options.onProgress = show;
            return TextEncoder{context(), folder_, options};
        });
        try {
            return measured(encoder.footprint(), [&] { return work(encoder, TextOptions{arguments_.truncate}); });
        } catch (const TextError& error) {
            const bool isTooLong = dynamic_cast<const TextTooLong*>(&error) != nullptr;
            throw std::runtime_error(formatted("{}: line {} {}{}", arguments_.file, error.index() + 1, error.problem(),
                                               isTooLong ? " (see --truncate and --context)" : ""));
        }
    }

    std::vector<Classification> onImages() {
        ImageClassifier classifier = withProgress([&](const LoadProgress& show) {
            ImageClassifierOptions options{imageOptionsOf(arguments_)};
            options.model.onProgress = show;
            return ImageClassifier{context(), folder_, options};
        });
        const std::vector<std::filesystem::path> files(arguments_.images.begin(), arguments_.images.end());
        return measured(classifier.footprint(), [&] { return classifier.classify(files); });
    }

    void print(Json result) const {
        result.update(memory_);
        printJson(result);
    }

    void print(const std::string& text) const {
        printResult(text);
        printMessage("on " + device_.describe());
    }

private:
    IExecutionContext& context() const { return *device_.context; }

    template <class Work>
    std::invoke_result_t<Work> measured(const Footprint& planned, const Work& work) {
        const std::size_t allocationsBefore = context().getMemoryUse().allocations;
        auto results = work();
        const MemoryUse use = context().getMemoryUse();
        memory_ = {{"device", device_.name()},
                   {"plannedBytes", planned.total()},
                   {"allocatedBytes", use.deviceBytes},
                   {"allocationsWhileRunning", use.allocations - allocationsBefore}};
        return results;
    }

    const Arguments& arguments_;
    std::filesystem::path folder_;
    ModelConfig model_ = ModelConfig::read(folder_);
    ChosenDevice device_;
    Json memory_;
};

}  // namespace

void embed(const Arguments& arguments) {
    Run run{arguments};
    const std::vector<std::string> lines = readLines(arguments.file);
    const auto vectors =
        run.onLines([&](TextEncoder& encoder, TextOptions options) { return encoder.embed(lines, options); });
    if (arguments.json) return run.print(Json{{"embeddings", vectors}});
    std::string text;
    for (const std::vector<float>& vector : vectors) {
        for (const float element : vector) std::format_to(std::back_inserter(text), "{} ", element);
        text.back() = '\n';
    }
    run.print(text);
}

void classify(const Arguments& arguments) {
    Run run{arguments};
    const bool takesImages = !arguments.images.empty();
    if (const ModelSpec& spec = run.model().spec();
        takesImages ? spec.textEncoder.has_value() : spec.imageEncoder.has_value()) {
        throw std::runtime_error(
            formatted("a {} model classifies {}", run.model().modelType,
                      takesImages ? "the lines of a text: give it with --file" : "images: name them without --file"));
    }
    const std::vector<std::string> inputs = takesImages ? arguments.images : readLines(arguments.file);
    const std::vector<Classification> answers =
        takesImages
            ? run.onImages()
            : run.onLines([&](TextEncoder& encoder, TextOptions options) { return encoder.classify(inputs, options); });

    Json results = Json::array();
    std::string text;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
        Json labels = Json::array();
        text += inputs[i] + "\n";
        for (const std::size_t label : answers[i].top(arguments.top.value_or(5))) {
            const std::string& name = run.model().labels[label];
            labels.push_back({{"label", name},
                              {"probability", answers[i].probabilities[label]},
                              {"index", label},
                              {"logit", answers[i].logits[label]}});
            text += formatted("  {:.4f}  {}\n", answers[i].probabilities[label], name);
        }
        results.push_back({{takesImages ? "file" : "text", inputs[i]}, {"labels", labels}});
    }
    arguments.json ? run.print(Json{{"results", results}}) : run.print(text);
}

void rerank(const Arguments& arguments) {
    Run run{arguments};
    if (const ModelConfig& model = run.model(); !model.spec().textEncoder || model.labels.size() != 1) {
        throw std::runtime_error(formatted("a reranker is a text encoder with one label; this is a {} model with {}",
                                           model.modelType, model.labels.size()));
    }
    std::vector<TextPair> pairs;
    for (std::string& line : readLines(arguments.file)) pairs.push_back({arguments.query, std::move(line)});
    const auto answers =
        run.onLines([&](TextEncoder& encoder, TextOptions options) { return encoder.classify(pairs, options); });

    std::vector<float> scores(answers.size());
    std::ranges::transform(answers, scores.begin(), [](const Classification& answer) { return answer.logits.front(); });
    Json results = Json::array();
    std::string text;
    for (const std::size_t i : Classification{scores}.top(arguments.top.value_or(scores.size()))) {
        results.push_back({{"line", i + 1}, {"score", scores[i]}, {"text", pairs[i].second}});
        text += formatted("{:.4f}\t{}\t{}\n", scores[i], i + 1, pairs[i].second);
    }
    arguments.json ? run.print(Json{{"scores", scores}, {"results", results}}) : run.print(text);
}

}  // namespace keel::cli
