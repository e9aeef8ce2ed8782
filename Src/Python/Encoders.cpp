// Embedding, reranking, and classifying texts and images.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Python/Bindings.h"

namespace keel::python {
namespace {

using Matrix = nb::ndarray<nb::numpy, float>;
using ImageModel = Loaded<ImageClassifier>;

/// Rows of equal width, gathered without the GIL.
class Rows {
public:
    explicit Rows(std::size_t width = 0) : width_(width) {}

    void add(std::span<const float> row) {
        values_->insert(values_->end(), row.begin(), row.end());
        width_ = row.size();
        ++count_;
    }
    void add(const Classification& answer, bool wantsLogits) {
        add(wantsLogits ? answer.logits : answer.probabilities);
    }

    Matrix toNumpy() && {
        const nb::capsule owner{values_.get(), [](void* values) noexcept { delete static_cast<Values*>(values); }};
        return {values_.release()->data(), {count_, width_}, owner};
    }

private:
    using Values = std::vector<float>;

    std::unique_ptr<Values> values_ = std::make_unique<Values>();
    std::size_t width_;
    std::size_t count_ = 0;
};

std::size_t bytesOf(const std::string& text) {
    return text.size();
}

std::size_t bytesOf(const TextPair& pair) {
    return pair.first.size() + pair.second.size();
}

struct TextModel : Loaded<TextEncoder> {
    TextModel(const ModelSource& source, std::string_view device, const TextEncoderOptions& given)
        : Loaded(source, device, given), options(TextEncoder::resolve(context->getSpec(), runner.config(), given)) {}

    /// Gives `use` a few passes' worth of texts at a time, so that a long call can be interrupted.
    template <class Text, class Use>
    void forEachSlice(std::span<const Text> texts, const Use& use) const {
        constexpr std::size_t bytesPerToken = 4;
        const std::size_t passes = context->getSpec().type == DeviceType::Cpu ? 2 : 8;
        const auto tokensOf = [&](const Text& text) {
            return std::min<std::size_t>(bytesOf(text) / bytesPerToken + 4, options.context.value());
        };
        for (std::size_t begin = 0, end = 0; begin < texts.size(); begin = end) {
            checkInterrupts();
            for (std::size_t tokens = 0; end < texts.size() && tokens < passes * options.chunk.value(); ++end)
                tokens += tokensOf(texts[end]);
            try {
                use(texts.subspan(begin, end - begin));
            } catch (const TextTooLong& error) {
                throw TextTooLong(begin + error.index(), error.problem());
            } catch (const TextError& error) {
                throw TextError(begin + error.index(), error.problem());
            }
        }
    }

    template <class Text>
    Matrix classify(const std::vector<Text>& texts, bool truncate, bool wantsLogits) {
        Rows rows{runner.config().labels.size()};
        withoutGil([&] {
            forEachSlice(std::span{texts}, [&](std::span<const Text> slice) {
                for (const Classification& answer : runner.classify(slice, {truncate})) rows.add(answer, wantsLogits);
            });
        });
        return std::move(rows).toNumpy();
    }

    TextEncoderOptions options;
};

using Prompt = std::optional<std::string>;

Matrix embed(const Held<TextModel>& model, const nb::list& given, bool truncate, const Prompt& prompt,
             const Prompt& promptName, std::optional<std::int64_t> dimensions, bool normalize) {
    const TextOptions options{truncate, prompt, promptName, dimensions, normalize};
    const std::vector<std::string> texts = textsOf(given);
    Rows rows;
    withoutGil([&] {
        model->forEachSlice(std::span{texts}, [&](std::span<const std::string> slice) {
            for (const std::vector<float>& vector : model->runner.embed(slice, options)) rows.add(vector);
        });
    });
    return std::move(rows).toNumpy();
}

/// What `run` gives for each of the texts.
template <class Result, class Run>
std::vector<Result> gather(const TextModel& model, const std::vector<std::string>& texts, const Run& run) {
    std::vector<Result> results;
    withoutGil([&] {
        model.forEachSlice(std::span{texts}, [&](std::span<const std::string> slice) {
            std::ranges::move(run(slice), std::back_inserter(results));
        });
    });
    return results;
}

/// For each text: its ids, their offsets and their vectors.
nb::list embedTokens(const Held<TextModel>& model, const nb::list& texts, bool truncate, const Prompt& prompt,
                     const Prompt& promptName) {
    const auto run = [&](auto slice) { return model->runner.embedTokens(slice, {truncate, prompt, promptName}); };
    nb::list results;
    for (auto& tokens : gather<std::vector<TokenVector>>(*model, textsOf(texts), run)) {
        nb::list ids;
        nb::list offsets;
        Rows rows;
        for (const TokenVector& token : std::exchange(tokens, {})) {
            ids.append(token.id);
            offsets.append(nb::make_tuple(token.place.characters.begin, token.place.characters.end));
            rows.add(token.vector);
        }
        results.append(nb::make_tuple(ids, offsets, std::move(rows).toNumpy()));
    }
    return results;
}

/// For each text, a list of: a label, a score, a start and an end.
nb::list findEntities(const Held<TextModel>& model, const nb::list& texts, std::string_view aggregation,
                      bool truncate) {
    const auto run = [&, how = aggregationNamed(aggregation)](auto slice) {
        return model->runner.findEntities(slice, how, {truncate});
    };
    nb::list results;
    for (const auto& entities : gather<std::vector<Entity>>(*model, textsOf(texts), run)) {
        nb::list list;
        for (const auto& [label, score, place] : entities)
            list.append(nb::make_tuple(label, score, place.characters.begin, place.characters.end));
        results.append(list);
    }
    return results;
}

nb::dict promptsOf(const Held<TextModel>& model) {
    nb::dict prompts;
    for (const auto& [name, text] : model->runner.config().spec().textEncoder.value().sentence.prompts)
        prompts[nb::cast(name)] = text;
    return prompts;
}

Matrix classifyTexts(const Held<TextModel>& model, const nb::list& texts, bool truncate, bool wantsLogits) {
    return model->classify(textsOf(texts), truncate, wantsLogits);
}

Matrix classifyPairs(const Held<TextModel>& model, const nb::list& given, bool truncate, bool wantsLogits) {
    std::vector<TextPair> pairs;
    for (const nb::handle pair : given) pairs.push_back({textOf(pair[0]), textOf(pair[1])});
    return model->classify(pairs, truncate, wantsLogits);
}

/// The first image that fails ends the call.
void requireSuccess(const ImageResult& result) {
    if (result.isTooLarge) throw OutOfMemory(result.error + " (see the option image_memory)");
    if (!result.error.empty()) throw BatchError(result.error, result.index);
    checkInterrupts();
}

std::span<const std::filesystem::path> imagesOf(const std::vector<std::filesystem::path>& files) {
    return files;
}

std::vector<std::span<const std::byte>> imagesOf(const std::vector<nb::bytes>& given) {
    std::vector<std::span<const std::byte>> images;
    for (const nb::bytes& image : given) images.emplace_back(static_cast<const std::byte*>(image.data()), image.size());
    return images;
}

template <class Image>
Matrix classifyImages(const Held<ImageModel>& model, const std::vector<Image>& given, bool wantsLogits) {
    const auto images = imagesOf(given);
    Rows rows{model->runner.config().labels.size()};
    withoutGil([&] {
        model->runner.classify(images, [&](const ImageResult& result) {
            requireSuccess(result);
            rows.add(result.classification.value(), wantsLogits);
        });
    });
    return std::move(rows).toNumpy();
}

template <class Image>
Matrix embedImages(const Held<ImageModel>& model, const std::vector<Image>& given) {
    const auto images = imagesOf(given);
    Rows rows{model->runner.embeddingSize()};
    withoutGil([&] {
        model->runner.embed(images, [&](const ImageResult& result) {
            requireSuccess(result);
            rows.add(result.embedding);
        });
    });
    return std::move(rows).toNumpy();
}

template <class Model>
std::vector<std::string> labelsOf(const Held<Model>& model) {
    return model->runner.config().labels;
}

}  // namespace

void bindEncoders(nb::module_& module) {
    bindModel<TextModel>(module, "TextEncoder", textOptionsOf)
        .def("embed", embed, "texts"_a, "truncate"_a, "prompt"_a.none(), "prompt_name"_a.none(), "dimensions"_a.none(),
             "normalize"_a)
        .def("embed_tokens", embedTokens, "texts"_a, "truncate"_a, "prompt"_a.none(), "prompt_name"_a.none())
        .def("find_entities", findEntities, "texts"_a, "aggregation"_a, "truncate"_a)
        .def_prop_ro("prompts", promptsOf)
        .def("classify", classifyTexts, "texts"_a, "truncate"_a, "logits"_a)
        .def("classify_pairs", classifyPairs, "pairs"_a, "truncate"_a, "logits"_a)
        .def_prop_ro("labels", labelsOf<TextModel>)
        .def_prop_ro("context", [](const Held<TextModel>& self) { return self->options.context; });

    bindModel<ImageModel>(module, "ImageClassifier", imageOptionsOf)
        .def("classify_files", classifyImages<std::filesystem::path>, "files"_a, "logits"_a)
        .def("classify_encoded", classifyImages<nb::bytes>, "images"_a, "logits"_a)
        .def("embed_files", embedImages<std::filesystem::path>, "files"_a)
        .def("embed_encoded", embedImages<nb::bytes>, "images"_a)
        .def_prop_ro("labels", labelsOf<ImageModel>);
}

}  // namespace keel::python
