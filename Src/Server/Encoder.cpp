// Embedding, reranking and classifying texts.

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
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
#include "Server/QueuedModel.h"
#include "Server/Tokens.h"

namespace keel::server {
namespace {

constexpr std::size_t mostTokenVectorBytes = std::size_t{40} << 20;
constexpr std::size_t bytesBesideVector = 64;  // For a token's id and place.

class Encoder final : public QueuedModel {
public:
    Encoder(ModelName itsName, std::shared_ptr<IExecutionContext> itsContext, const ModelFiles& files,
            const EncoderOptions& options)
        : QueuedModel(std::move(itsName), std::move(itsContext), options.queue),
          encoder_(context(), files, options.encoder),
          sizes_(TextEncoder::resolve(context().getSpec(), encoder_.config(), options.encoder)),
          spec_(encoder_.config().spec().textEncoder.value()),
          tokenizer_(files.tokenizer()) {
        if (options.warmsUp) encoder_.warmUp();
    }

    bool does(Task task) const noexcept override {
        const std::size_t labels = spec_.labels.names.size();
        if (task == Task::Tokenize) return true;
        if (task == Task::Rerank) return labels == 1 && !spec_.labels.areOfTokens;
        return task == (labels == 0 ? Task::Embed : Task::Classify);
    }
    std::int64_t contextTokens() const noexcept override { return *sizes_.context; }

    Answer answer(Task task, Fields request, const Call& call) override {
        if (task == Task::Tokenize) return {tokenize(request, name.id, tokenizer_, spec_.sentence.lowercase)};
        if (task == Task::Embed) return {embed(request, call)};
        if (task == Task::Rerank) return {rerank(request, call)};
        return {spec_.labels.areOfTokens ? findEntities(request, call) : classify(request, call)};
    }

private:
    std::size_t plannedBytes() const noexcept override { return encoder_.footprint().total(); }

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
        const bool inBase64 = wantsBase64(request);
        const bool ofTokens = request.flag("tokens");
        Batch batch = ofTokens ? textsOf(request) : batchOf(request);
        TextOptions& options = batch.options;
        options.dimensions = request.integer("dimensions", 1, anyCount);
        // As OpenAI's do, a vector that was of unit length stays so when it is cut.
        options.unitLength = options.dimensions && spec_.sentence.unitLength;

        if (ofTokens) {
            const auto tokens = run(batch, call, [&](std::size_t first, std::size_t count) {
                requireFewVectors(batch.tokens());
                return encoder_.embedTokens(batch.textsFrom(first, count), options);
            });
            return listFor(batch, "embedding", [&](std::size_t i) { return describe(tokens[i], inBase64); });
        }
        const auto vectors = run(batch, call, [&](std::size_t first, std::size_t count) {
            return batch.encodings.empty() ? encoder_.embed(batch.textsFrom(first, count), options)
                                           : encoder_.embed(std::span{batch.encodings}.subspan(first, count), options);
        });
        return listFor(batch, "embedding", [&](std::size_t i) { return describe(vectors[i], inBase64); });
    }

    std::string classify(const Fields& request, const Call& call) {
        require(!request.has("aggregation"), "'aggregation' is for a model that finds entities");
        const std::size_t top = topOf(request);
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
        const std::size_t top = topOf(request);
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
        return formatted(R"({{"id":"{}","results":[{}],{}}})", newId("rerank"), results,
                         modelAndUsage(name.id, work.tokens()));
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

    /// Call it during a turn, since only a pass can tell how wide a token's vector is.
    void requireFewVectors(std::int64_t tokens) {
        if (!tokenWidth_) {
            const auto probe = encoder_.embedTokens(std::array{std::string{"a"}}, {.truncate = true, .prompt = ""});
            tokenWidth_ = probe.at(0).at(0).vector.size();
        }
        const std::size_t most = mostTokenVectorBytes / (*tokenWidth_ * sizeof(float) + bytesBesideVector);
        require(std::cmp_less_equal(tokens, most),
                "'tokens' gives at most {}, which is {} of this model's vectors, and the input has {} tokens",
                formatBytes(mostTokenVectorBytes), most, tokens);
    }

    /// A turn is a few passes.
    template <class Encode>
    auto run(const Work& work, const Call& call, const Encode& encode) -> decltype(encode(0, 0)) {
        decltype(encode(0, 0)) results;
        try {
            runInTurns(work.lengths.size(), call, [&](std::size_t first) {
                std::size_t end = first;
                std::int64_t tokens = 0;
                while (end < work.lengths.size() && tokens < 4 * *sizes_.chunk) tokens += work.lengths[end++];
                std::ranges::move(encode(first, end - first), std::back_inserter(results));
                countTokens(tokens);
                return end - first;
            });
        } catch (const TextError& error) {
            refuse("the input at index {} {}", results.size() + error.index(), error.problem());
        }
        return results;
    }

    std::string listFor(const Work& work, std::string_view object,
                        const std::function<std::string(std::size_t)>& membersOf) const {
        return listAnswer(object, work.lengths.size(), membersOf, modelAndUsage(name.id, work.tokens()));
    }

    TextEncoder encoder_;
    TextEncoderOptions sizes_;
    TextEncoderSpec spec_;
    Tokenizer tokenizer_;  ///< To count tokens, and refuse a text, without waiting for the encoder.
    std::optional<std::size_t> tokenWidth_;
};

}  // namespace

std::unique_ptr<Model> loadEncoder(ModelName name, std::shared_ptr<IExecutionContext> context, const ModelFiles& files,
                                   const EncoderOptions& options) {
    return std::make_unique<Encoder>(std::move(name), std::move(context), files, options);
}

}  // namespace keel::server
