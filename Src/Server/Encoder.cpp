// Embedding, reranking and classifying texts.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <limits>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Server/JsonText.h"
#include "Server/Line.h"

#include "Server/Loading.h"

#include "Server/EncoderShapes.h"

namespace keel::server {
namespace {

constexpr std::size_t mostInputs = 2048;
constexpr std::int64_t mostTokenVectors = 8192;
constexpr std::int64_t anyCount = std::numeric_limits<std::int32_t>::max();

class Encoder final : public Model {
public:
    Encoder(ModelName itsName, std::unique_ptr<IExecutionContext> context, const ModelFiles& files,
            const EncoderOptions& options)
        : Model(std::move(itsName)),
          context_(std::move(context)),
          encoder_(*context_, files, options.encoder),
          sizes_(TextEncoder::resolve(context_->getSpec(), encoder_.config(), options.encoder)),
          spec_(encoder_.config().spec().textEncoder.value()),
          tokenizer_(files.tokenizer()),
          line_(options.queue) {
        if (options.warmsUp) encoder_.warmUp();
    }

    bool does(Task task) const noexcept override {
        const std::size_t labels = spec_.labels.names.size();
        if (task == Task::Rerank) return labels == 1 && !spec_.labels.areOfTokens;
        return task == (labels == 0 ? Task::Embed : Task::Classify);
    }
    std::int64_t contextTokens() const noexcept override { return *sizes_.context; }

    Answer answer(Task task, Fields request, const Call& call) override {
        if (task == Task::Embed) return {embed(request, call)};
        if (task == Task::Rerank) return {rerank(request, call)};
        return {spec_.labels.areOfTokens ? findEntities(request, call) : classify(request, call)};
    }

    ModelStats stats() const override {
        const auto requests = static_cast<std::int64_t>(line_.length());
        const std::int64_t running = std::min<std::int64_t>(requests, 1);
        return {.waiting = requests - running,
                .running = running,
                .promptTokens = totalTokens_,
                .plannedBytes = static_cast<std::int64_t>(encoder_.footprint().total()),
                .allocatedBytes = static_cast<std::int64_t>(context_->getMemoryUse().deviceBytes),
                .isBroken = isBroken_};
    }

private:
    /// What is known of a request's inputs before they run.
    struct Work {
        std::int64_t tokens() const { return std::reduce(lengths.begin(), lengths.end()); }

        TextOptions options;
        std::vector<std::int64_t> lengths;
    };

    /// A request's `input`, and what it takes.
    struct Batch : Work {
        std::span<const std::string> textsFrom(std::size_t first, std::size_t count) const {
            return std::span{texts}.subspan(first, count);
        }

        std::vector<std::string> texts;
        std::vector<Encoding> encodings;  ///< If there are no texts.
    };

    Batch batchOf(const Fields& request) const {
        Inputs inputs = request.inputs("input", mostInputs);
        Batch batch{{{request.flag("truncate"), request.text("prompt"), request.text("prompt_name")}},
                    std::move(inputs.texts)};
        const std::string prompt = batch.options.promptFor(spec_.sentence);
        require(prompt.size() * batch.texts.size() <= Body::mostBytes,
                "'prompt' is repeated for each input, which would take more than {} bytes", Body::mostBytes);
        for (const std::string& text : batch.texts)
            add(batch, tokenizer_.encode(prompt + text, {.lowercase = spec_.sentence.lowercase}).size());
        for (std::vector<std::int32_t>& ids : inputs.ids) {
            ids.resize(add(batch, ids.size()));
            batch.encodings.push_back({std::move(ids)});
        }
        return batch;
    }

    Batch textsOf(const Fields& request) const {
        Batch batch = batchOf(request);
        require(batch.encodings.empty(), "'input' must be texts here, and not token ids");
        return batch;
    }

    std::string embed(const Fields& request, const Call& call) {
        const std::string format = request.text("encoding_format").value_or("float");
        require(format == "float" || format == "base64", "'encoding_format' must be 'float' or 'base64'");
        const bool ofTokens = request.flag("tokens");
        Batch batch = ofTokens ? textsOf(request) : batchOf(request);
        TextOptions& options = batch.options;
        options.dimensions = request.integer("dimensions", 1, anyCount);
        // As OpenAI's do, a vector that was of unit length stays so when it is cut.
        options.unitLength = options.dimensions && spec_.sentence.unitLength;

        if (ofTokens) {
            require(batch.tokens() <= mostTokenVectors,
                    "'tokens' gives at most {} vectors, and the input has {} tokens", mostTokenVectors, batch.tokens());
            const auto tokens = run(batch, call, [&](std::size_t first, std::size_t count) {
                return encoder_.embedTokens(batch.textsFrom(first, count), options);
            });
            return listFor(batch, "embedding", [&](std::size_t i) { return describe(tokens[i], format == "base64"); });
        }
        const auto vectors = run(batch, call, [&](std::size_t first, std::size_t count) {
            return batch.encodings.empty() ? encoder_.embed(batch.textsFrom(first, count), options)
                                           : encoder_.embed(std::span{batch.encodings}.subspan(first, count), options);
        });
        return listFor(batch, "embedding", [&](std::size_t i) { return describe(vectors[i], format == "base64"); });
    }

    std::string classify(const Fields& request, const Call& call) {
        require(!request.has("aggregation"), "'aggregation' is for a model that finds entities");
        const auto top = static_cast<std::size_t>(request.integer("top_n", 1, anyCount).value_or(anyCount));
        const Batch batch = textsOf(request);
        const auto answers = run(batch, call, [&](std::size_t first, std::size_t count) {
            return encoder_.classify(batch.textsFrom(first, count), batch.options);
        });
        return listFor(batch, "classification", [&](std::size_t i) { return describe(answers[i], spec_.labels, top); });
    }

    std::string findEntities(const Fields& request, const Call& call) {
        require(!request.has("top_n"), "'top_n' is for a model that classifies whole texts");
        const Aggregation aggregation = aggregationNamed(request.text("aggregation").value_or("simple"));
        const Batch batch = textsOf(request);
        const auto entities = run(batch, call, [&](std::size_t first, std::size_t count) {
            return encoder_.findEntities(batch.textsFrom(first, count), aggregation, batch.options);
        });
        return listFor(batch, "classification", [&](std::size_t i) { return describe(entities[i], batch.texts[i]); });
    }

    std::string rerank(const Fields& request, const Call& call) {
        const std::optional<std::string> query = request.text("query");
        require(query.has_value(), "'query' is missing");
        const std::vector<std::string> documents = request.documents("documents", mostInputs);
        require(query->size() * documents.size() <= Body::mostBytes,
                "'query' is repeated for each document, which would take more than {} bytes", Body::mostBytes);
        const auto top = static_cast<std::size_t>(request.integer("top_n", 1, anyCount).value_or(anyCount));
        const bool returnsDocuments = request.flag("return_documents", true);

        Work work{{request.flag("truncate")}};
        std::vector<TextPair> pairs;
        for (const std::string& document : documents) {
            add(work,
                tokenizer_.encodePair(spec_.sentence.prompt + *query, document, {.lowercase = spec_.sentence.lowercase})
                    .ids.size());
            pairs.push_back({*query, document});
        }
        const auto scores = run(work, call, [&](std::size_t first, std::size_t count) {
            return encoder_.classify(std::span{pairs}.subspan(first, count), work.options);
        });

        std::vector<std::size_t> order(scores.size());
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(order, std::greater{},
                                 [&](std::size_t index) { return scores[index].logits.front(); });
        order.resize(std::min(top, order.size()));
        const std::string results = listOf(order, [&](std::size_t index) {
            const float logit = scores[index].logits.front();
            return formatted(
                R"({{"index":{},"relevance_score":{},"logit":{}{}}})", index, 1 / (1 + std::exp(-logit)), logit,
                returnsDocuments ? formatted(R"(,"document":{{"text":{}}})", quote(documents[index])) : "");
        });
        return formatted(R"({{"id":"{}","results":[{}],{}}})", newId("rerank"), results, modelAndUsage(work));
    }

    /// Notes an input of so many tokens, and returns how many of them will run.
    std::int64_t add(Work& work, std::size_t tokens) const {
        const auto length = static_cast<std::int64_t>(tokens);
        if (length > contextTokens() && !work.options.truncate) {
            throw HttpError(400,
                            formatted("the input at index {} has {} tokens, past the context of {}; shorten it, or set "
                                      "'truncate' to true",
                                      work.lengths.size(), length, contextTokens()),
                            "context_length_exceeded");
        }
        return work.lengths.emplace_back(std::min(length, contextTokens()));
    }

    /// Runs a few passes at a time, so that a long request neither holds up the others nor outlasts its client.
    template <class Encode>
    auto run(const Work& work, const Call& call, const Encode& encode) -> decltype(encode(0, 0)) {
        decltype(encode(0, 0)) results;
        try {
            for (Line::Place place{line_}; results.size() < work.lengths.size(); place.goToBack()) {
                std::size_t end = results.size();
                std::int64_t tokens = 0;
                while (end < work.lengths.size() && tokens < 4 * *sizes_.chunk) tokens += work.lengths[end++];
                place.awaitTurn(call);
                std::ranges::move(encode(results.size(), end - results.size()), std::back_inserter(results));
                totalTokens_ += tokens;
            }
        } catch (const TextError& error) {
            refuse("the input at index {} {}", results.size() + error.index(), error.problem());
        } catch (const FatalDeviceError&) {
            isBroken_ = true;
            throw;
        }
        return results;
    }

    /// An object for each input, with the members that `membersOf` gives for its index.
    std::string listFor(const Work& work, std::string_view object,
                        const std::function<std::string(std::size_t)>& membersOf) const {
        std::string data;
        for (std::size_t index = 0; index < work.lengths.size(); ++index)
            addEntry(data, formatted(R"({{"object":"{}","index":{},{}}})", object, index, membersOf(index)));
        return formatted(R"({{"object":"list","data":[{}],{}}})", data, modelAndUsage(work));
    }

    std::string modelAndUsage(const Work& work) const {
        return formatted(R"("model":{0},"usage":{{"prompt_tokens":{1},"total_tokens":{1}}})", quote(name.id),
                         work.tokens());
    }

    std::unique_ptr<IExecutionContext> context_;
    TextEncoder encoder_;
    TextEncoderOptions sizes_;
    TextEncoderSpec spec_;
    Tokenizer tokenizer_;  ///< To count tokens, and refuse a text, without waiting for the encoder.
    Line line_;
    std::atomic<std::int64_t> totalTokens_ = 0;
    std::atomic<bool> isBroken_ = false;
};

}  // namespace

std::unique_ptr<Model> loadEncoder(ModelName name, std::unique_ptr<IExecutionContext> context, const ModelFiles& files,
                                   const EncoderOptions& options) {
    return std::make_unique<Encoder>(std::move(name), std::move(context), files, options);
}

}  // namespace keel::server
