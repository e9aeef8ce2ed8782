// The commands that classify and embed images.

#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "Common/Format.h"

#include "Cli/Commands.h"
#include "Cli/EncoderRun.h"

namespace keel::cli {
namespace {

/// Gives each named file, and the images in each named folder.
void forEachFile(const std::vector<std::string>& names, const std::function<void(const std::filesystem::path&)>& use) {
    for (const std::string& name : names) {
        std::error_code ignored;
        std::filesystem::is_directory(name, ignored) ? listImages(name, use) : use(name);
    }
}

void addEmbedding(EncoderRun& run, const ImageResult& result) {
    run.results.add(
        run.results.isJson()
            ? formatted(R"({{"file":{},"embedding":[{}]}})", toText(result.name), join(result.embedding, ','))
            : formatted("{}\t{}\n", escapeControls(result.name), join(result.embedding, ' ')));
}

void runOnImages(EncoderRun& run, bool embeds) {
    std::size_t total = 0;
    forEachFile(run.arguments.images, [&](const std::filesystem::path&) { ++total; });
    if (total == 0) throw std::runtime_error(run.arguments.images.front() + ": has no images");
    ImageClassifier classifier = withProgress([&](const LoadProgress& show) {
        ImageClassifierOptions options = imageOptionsOf(run.arguments);
        options.model.onProgress = show;
        return ImageClassifier{*run.device.context, run.files, options};
    });

    ProgressBar progress{embeds ? "embedding" : "classifying"};
    std::size_t done = 0;
    std::size_t failures = 0;
    const auto onResult = [&](const ImageResult& result) {
        if (result.error.empty()) {
            embeds ? addEmbedding(run, result) : run.add("file", result.name, result.classification.value());
        } else {
            ++failures;
            printMessage(formatted("keel: {}{}", result.error, result.isTooLarge ? " (see --image-memory)" : ""));
            if (run.results.isJson()) run.results.add(toText({{"file", result.name}, {"error", result.error}}));
        }
        run.results.flush();
        progress.show(++done, total);
    };
    run.measure(classifier.footprint().total(), [&] {
        constexpr std::size_t filesPerCall = 8192;  // Enough to hide the pause between two calls.
        std::vector<std::filesystem::path> files;
        const auto flush = [&] {
            embeds ? classifier.embed(files, onResult) : classifier.classify(files, onResult);
            files.clear();
        };
        forEachFile(run.arguments.images, [&](const std::filesystem::path& file) {
            files.push_back(file);
            if (files.size() == filesPerCall) flush();
        });
        flush();
    });
    if (!run.arguments.json && failures < done) printMessage("on " + run.device.describe());
    if (failures > 0 && done > 1)
        printMessage(
            formatted("keel: {} of {} images could not be {}", failures, done, embeds ? "embedded" : "classified"));
    if (failures > 0) throw ReportedFailure{};
}

}  // namespace

void classifyImages(EncoderRun& run) {
    runOnImages(run, false);
}

void embedImages(EncoderRun& run) {
    runOnImages(run, true);
}

}  // namespace keel::cli
