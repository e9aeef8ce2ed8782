// The commands that run an encoder on the lines of a file.

#include <utf8proc.h>

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "Common/Format.h"

#include "Cli/Commands.h"
#include "Cli/EncoderRun.h"

namespace keel::cli {
namespace {

/// Some of a file's lines. Blank ones count, so that results keep their line numbers.
struct Batch {
    TextEncoder& encoder;
    TextOptions options;
    std::vector<std::string> lines;
    std::size_t firstNumber = 1;
};

/// A file that can be read twice is checked to its end before the model loads. That also tells how far along a run is.
std::optional<std::size_t> countLines(const Arguments& arguments) {
    if (std::error_code ignored;
        inputOf(arguments) == "/dev/stdin" || !std::filesystem::is_regular_file(arguments.file, ignored)) {
        return std::nullopt;
    }
    LineReader reader{arguments.file};
    std::size_t count = 0;
    while (const std::size_t more = reader.read(std::size_t{1} << 16).size()) count += more;
    return count;
}

TextOptions callOptionsOf(const Arguments& arguments) {
    return {arguments.truncate, arguments.prompt, arguments.promptName, arguments.dimensions, arguments.normalize};
}

void forEachBatch(EncoderRun& run, const char* doing, const std::function<void(Batch&)>& use,
                  const std::function<void()>& atEnd = {}) {
    const std::filesystem::path input = inputOf(run.arguments);
    LineReader reader{input};
    const std::optional<std::size_t> total = countLines(run.arguments);
    TextEncoderOptions options = textOptionsOf(run.arguments);
    TextEncoder encoder = withProgress([&](const LoadProgress& show) {
        options.onProgress = show;
        return TextEncoder{*run.device.context, run.files, options};
    });
    // About four passes, at four bytes for each token, so that few passes are part empty.
    const auto batchBytes = static_cast<std::size_t>(
        16 * TextEncoder::resolve(run.device.context->getSpec(), run.model, options).chunk.value());

    run.measure(encoder.footprint().total(), [&] {
        ProgressBar progress{doing};
        for (Batch batch{encoder, callOptionsOf(run.arguments)}; !(batch.lines = reader.read(batchBytes)).empty();) {
            try {
                use(batch);
            } catch (const TextError& error) {
                const bool isTooLong = dynamic_cast<const TextTooLong*>(&error) != nullptr;
                throw std::runtime_error(formatted("{}: line {} {}{}", input.string(),
                                                   batch.firstNumber + error.index(), error.problem(),
                                                   isTooLong ? " (see --truncate and --context)" : ""));
            }
            batch.firstNumber += batch.lines.size();
            run.results.flush();
            progress.show(batch.firstNumber - 1, total);
        }
        if (atEnd) atEnd();
    });
    if (!run.arguments.json) printMessage("on " + run.device.describe());
}

/// Whether it has only spaces, controls and invisible marks.
bool isBlank(std::string_view line) {
    const auto* const bytes = reinterpret_cast<const utf8proc_uint8_t*>(line.data());
    for (utf8proc_ssize_t at = 0; at < std::ssize(line);) {
        utf8proc_int32_t code = 0;
        at += utf8proc_iterate(bytes + at, std::ssize(line) - at, &code);
        const utf8proc_category_t category = utf8proc_category(code);
        if (category < UTF8PROC_CATEGORY_ZS || category > UTF8PROC_CATEGORY_CF) return false;
    }
    return true;
}

/// As text, a row for each token, and then a blank one.
std::string describe(const std::vector<TokenVector>& tokens, bool asJson) {
    std::string text;
    for (const auto& [id, place, vector] : tokens) {
        const auto [start, end] = place.characters;
        text += asJson ? formatted(R"({}{{"id":{},"start":{},"end":{},"embedding":[{}]}})", text.empty() ? "" : ",", id,
                                   start, end, join(vector, ','))
                       : formatted("{}\t{}\t{}\t{}\n", id, start, end, join(vector, ' '));
    }
    return asJson ? '[' + text + ']' : text + '\n';
}

std::string describe(const std::string& line, const std::vector<Entity>& entities, bool asJson) {
    Json entries = Json::array();
    std::string text = escapeControls(line) + '\n';
    for (const Entity& entity : entities) {
        const auto [start, end] = entity.place.characters;
        entries.push_back({{"label", entity.label},
                           {"score", entity.score},
                           {"text", entity.in(line)},
                           {"start", start},
                           {"end", end}});
        text += formatted("  {:.4f}  {}  {}\n", entity.score, escapeControls(entity.label),
                          escapeControls(entity.in(line)));
    }
    return asJson ? toText({{"text", line}, {"entities", entries}}) : text;
}

void findEntities(EncoderRun& run) {
    if (run.arguments.top)
        throw std::runtime_error("--top is for a model that classifies whole texts; this one finds entities");
    const Aggregation aggregation = aggregationNamed(run.arguments.aggregation.value_or("simple"));
    forEachBatch(run, "classifying", [&](Batch& batch) {
        const auto entities = batch.encoder.findEntities(batch.lines, aggregation, batch.options);
        for (std::size_t i = 0; i < entities.size(); ++i)
            run.results.add(describe(batch.lines[i], entities[i], run.arguments.json));
    });
}

struct RankedLine {
    float score = 0;
    std::size_t number = 0;
    std::string text;

    /// The best comes first.
    bool operator<(const RankedLine& other) const {
        return score != other.score ? score > other.score : number < other.number;
    }
};

}  // namespace

void embed(const Arguments& arguments) {
    EncoderRun run{arguments, "embeddings"};
    if (run.takesImages("embeds")) return embedImages(run);
    forEachBatch(run, "embedding", [&](Batch& batch) {
        if (arguments.tokens) {
            for (const auto& tokens : batch.encoder.embedTokens(batch.lines, batch.options))
                run.results.add(describe(tokens, arguments.json));
            return;
        }
        for (const std::vector<float>& vector : batch.encoder.embed(batch.lines, batch.options))
            run.results.add(arguments.json ? formatted("[{}]", join(vector, ',')) : join(vector, ' ') + '\n');
    });
}

void classify(const Arguments& arguments) {
    EncoderRun run{arguments, "results"};
    if (run.takesImages("classifies")) return classifyImages(run);
    if (const auto& encoder = run.model.spec().textEncoder;
        arguments.aggregation || (encoder && encoder->labels.areOfTokens))
        return findEntities(run);
    forEachBatch(run, "classifying", [&](Batch& batch) {
        const std::vector<Classification> answers = batch.encoder.classify(batch.lines, batch.options);
        for (std::size_t i = 0; i < answers.size(); ++i) run.add("text", batch.lines[i], answers[i]);
    });
}

void rerank(const Arguments& arguments) {
    EncoderRun run{arguments, "scores"};
    if (const ModelConfig& model = run.model; !model.spec().textEncoder || model.labels.size() != 1) {
        throw std::runtime_error(formatted("a reranker is a text encoder with one label; this is a {} model with {}",
                                           model.modelType, model.labels.size()));
    }
    std::vector<RankedLine> best;  // A heap, with the worst on top.
    const auto score = [&](Batch& batch) {
        std::vector<TextPair> pairs;
        for (const std::string& line : batch.lines) pairs.push_back({arguments.query, line});
        const std::vector<Classification> answers = batch.encoder.classify(pairs, batch.options);
        for (std::size_t i = 0; i < answers.size(); ++i) {
            if (arguments.json) run.results.add(toText(answers[i].logits.front()));
            if (isBlank(batch.lines[i])) continue;  // It answers nothing, whatever a model makes of it.
            best.push_back({answers[i].logits.front(), batch.firstNumber + i, std::move(batch.lines[i])});
            std::ranges::push_heap(best, std::less{});
            if (best.size() <= arguments.top.value_or(best.size())) continue;
            std::ranges::pop_heap(best, std::less{});
            best.pop_back();
        }
    };
    forEachBatch(run, "ranking", score, [&] {
        run.results.startList("results");
        std::ranges::sort_heap(best, std::less{});
        for (const RankedLine& line : best) {
            run.results.add(arguments.json
                                ? toText({{"line", line.number}, {"score", line.score}, {"text", line.text}})
                                : formatted("{:.4f}\t{}\t{}\n", line.score, line.number, escapeControls(line.text)));
        }
    });
}

}  // namespace keel::cli
