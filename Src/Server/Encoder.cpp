// Embeddings and reranking.

#include <simdutf.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <charconv>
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

namespace keel::server {
namespace {

constexpr std::size_t mostInputs = 2048;
constexpr std::int64_t anyCount = std::numeric_limits<std::int32_t>::max();

std::string asNumbers(std::span<const float> vector) {
    const std::string numbers = listOf(vector, [digits = std::string(32, ' ')](float number) mutable {
        return std::string_view{digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr};
    });
    return '[' + numbers + ']';
}

std::string asBase64(std::span<const float> vector) {
    static_assert(std::endian::native == std::endian::little);
    std::string text(simdutf::base64_length_from_binary(vector.size_bytes()), ' ');
    simdutf::binary_to_base64(reinterpret_cast<const char*>(vector.data()), vector.size_bytes(), text.data());
    return '"' + text + '"';
}

class Encoder final : public Model {
public:
    Encoder(ModelName itsName, std::unique_ptr<IExecutionContext> context, const ModelFiles& files,
            const EncoderOptions& options)
        : Model(std::move(itsName)),
          context_(std::move(context)),
          encoder_(*context_, files, options.encoder),
          sizes_(TextEncoder::resolve(context_->getSpec(), encoder_.config(), options.encoder)),
          sentence_(encoder_.config().spec().textEncoder.value().sentence),
          tokenizer_(files.tokenizer()),
          line_(options.queue) {
        if (options.warmsUp) encoder_.warmUp();
    }

    bool does(Task task) const noexcept override {
        return task == (encoder_.config().labels.empty() ? Task::Embed : Task::Rerank);
    }
    std::int64_t contextTokens() const noexcept override { return *sizes_.context; }

    Answer answer(Task task, Fields request, const Call& call) override {
        return {task == Task::Embed ? embed(request, call) : rerank(request, call)};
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

    std::string embed(const Fields& request, const Call& call) {
        const std::string format = request.text("encoding_format").value_or("float");
        require(format == "float" || format == "base64", "'encoding_format' must be 'float' or 'base64'");
        const std::optional<std::int64_t> dimensions = request.integer("dimensions", 1, anyCount);
        Inputs inputs = request.inputs("input", mostInputs);

        Work work{{request.flag("truncate")}};
        std::vector<Encoding> encodings;
        for (const std::string& text : inputs.texts)
            add(work, tokenizer_.encode(sentence_.prompt + text, {.lowercase = sentence_.lowercase}).size());
        for (std::vector<std::int32_t>& ids : inputs.ids) {
            ids.resize(add(work, ids.size()));
            encodings.push_back({std::move(ids)});
        }
        const auto vectors = run(work, call, [&](std::size_t first, std::size_t count) {
            auto some = encodings.empty() ? encoder_.embed(std::span{inputs.texts}.subspan(first, count), work.options)
                                          : encoder_.embed(std::span{encodings}.subspan(first, count));
            const std::int64_t width = std::ssize(some.front());
            require(dimensions.value_or(width) == width, "'dimensions' must be this model's own, {}", width);
            return some;
        });

        const std::string data = listOf(vectors, [&](const std::vector<float>& vector) {
            return formatted(R"({{"object":"embedding","index":{},"embedding":{}}})", &vector - vectors.data(),
                             format == "float" ? asNumbers(vector) : asBase64(vector));
        });
        return formatted(R"({{"object":"list","data":[{}],{}}})", data, modelAndUsage(work));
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
            add(work, tokenizer_.encodePair(sentence_.prompt + *query, document, {.lowercase = sentence_.lowercase})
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

    std::string modelAndUsage(const Work& work) const {
        return formatted(R"("model":{0},"usage":{{"prompt_tokens":{1},"total_tokens":{1}}})", quote(name.id),
                         work.tokens());
    }

    std::unique_ptr<IExecutionContext> context_;
    TextEncoder encoder_;
    TextEncoderOptions sizes_;
    SentenceConfig sentence_;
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
