#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "CApi/Model.h"

using namespace keel;
using namespace keel::capi;

namespace {

std::vector<std::string> textsOf(const char* const* texts, const std::size_t* sizes, std::size_t count,
                                 std::string_view what) {
    std::vector<std::string> list;
    for (const char* const text : arrayOf(texts, count, what)) {
        const std::string name = formatted("{}[{}]", what, list.size());
        list.emplace_back(sizes != nullptr ? bytesOf(text, sizes[list.size()], name) : required(text, name));
    }
    return list;
}

TextOptions textOptionsOf(KeelFlags flags) {
    return {.truncate = (flags & KEEL_TRUNCATE) != 0};
}

TextOptions textOptionsOf(const KeelTextOptions* given) {
    const KeelTextOptions known = readStruct(given, "options");
    TextOptions options{.truncate = known.truncate != 0, .unitLength = known.unitLength != 0};
    if (known.prompt != nullptr) options.prompt = known.prompt;
    if (known.promptName != nullptr) options.promptName = known.promptName;
    options.dimensions = unlessZero(known.dimensions);
    return options;
}

/// An entity's label is the end of one of the model's, which outlasts it.
const char* lastingCopyOf(const std::string& label, const ModelConfig& model) {
    const auto whole =
        std::ranges::find_if(model.labels, [&](const std::string& name) { return name.ends_with(label); });
    return whole->c_str() + (whole->size() - label.size());
}

template <class Row, class Numbers = std::identity>
std::vector<float> joined(const std::vector<Row>& rows, Numbers numbersOf = {}) {
    std::vector<float> all;
    for (const Row& row : rows) {
        const std::vector<float>& numbers = std::invoke(numbersOf, row);
        all.insert(all.end(), numbers.begin(), numbers.end());
    }
    return all;
}

std::vector<float> Classification::* numbersFor(KeelFlags flags) {
    return (flags & KEEL_LOGITS) != 0 ? &Classification::logits : &Classification::probabilities;
}

std::vector<float> joined(const std::vector<Classification>& answers, KeelFlags flags) {
    return joined(answers, numbersFor(flags));
}

}  // namespace

KeelStatus keelModelEmbed(KeelModel* model, const char* const* texts, const size_t* sizes, size_t count,
                          KeelFlags flags, float** vectors, size_t* size) {
    return guarded([&] {
        const ArraySlot result{vectors, size, "vectors"};
        checkFlags(flags, KEEL_TRUNCATE);
        auto& encoder = runnerOf<TextEncoder>(model, "embed text");
        result.fill(joined(encoder.embed(textsOf(texts, sizes, count, "texts"), textOptionsOf(flags))));
    });
}

KeelStatus keelModelEmbedTexts(KeelModel* model, const char* const* texts, const size_t* sizes, size_t count,
                               const KeelTextOptions* options, float** vectors, size_t* size) {
    return guarded([&] {
        const ArraySlot result{vectors, size, "vectors"};
        auto& encoder = runnerOf<TextEncoder>(model, "embed text");
        result.fill(joined(encoder.embed(textsOf(texts, sizes, count, "texts"), textOptionsOf(options))));
    });
}

KeelStatus keelModelEmbedTokens(KeelModel* model, const char* const* texts, const size_t* sizes, size_t count,
                                const KeelTextOptions* options, float** vectors, size_t* size, KeelTextToken** tokens,
                                size_t* tokenCount) {
    return guarded([&] {
        const ArraySlot ofVectors{vectors, size, "vectors"};
        const ArraySlot ofTokens{tokens, tokenCount, "tokens"};
        auto& encoder = runnerOf<TextEncoder>(model, "embed text");
        const auto found = encoder.embedTokens(textsOf(texts, sizes, count, "texts"), textOptionsOf(options));
        std::vector<float> numbers;
        std::vector<KeelTextToken> list;
        for (std::size_t text = 0; text < found.size(); ++text) {
            for (const TokenVector& token : found[text]) {
                numbers.insert(numbers.end(), token.vector.begin(), token.vector.end());
                list.push_back({{text, token.place.bytes.begin, token.place.bytes.end}, token.id});
            }
        }
        auto placed = resultOf(list);  // First, so that a failure leaves both results null.
        ofVectors.fill(numbers);
        *tokens = placed.release();
        *tokenCount = list.size();
    });
}

KeelStatus keelModelFindEntities(KeelModel* model, const char* const* texts, const size_t* sizes, size_t count,
                                 const KeelTextOptions* options, const char* aggregation, KeelEntity** entities,
                                 size_t* entityCount) {
    return guarded([&] {
        const ArraySlot result{entities, entityCount, "entities"};
        auto& encoder = runnerOf<TextEncoder>(model, "find entities");
        const auto found = encoder.findEntities(textsOf(texts, sizes, count, "texts"),
                                                aggregationNamed(aggregation != nullptr ? aggregation : "simple"),
                                                textOptionsOf(options));
        std::vector<KeelEntity> list;
        for (std::size_t text = 0; text < found.size(); ++text) {
            for (const auto& [label, score, place] : found[text])
                list.push_back(
                    {{text, place.bytes.begin, place.bytes.end}, lastingCopyOf(label, encoder.config()), score});
        }
        result.fill(list);
    });
}

size_t keelModelGetLabelCount(const KeelModel* model) {
    return model != nullptr ? model->config().labels.size() : 0;
}

KeelStatus keelModelGetLabel(const KeelModel* model, size_t index, const char** name) {
    return guarded([&] {
        const char*& result = handleSlot(name, "name");
        result = entryOf(required(model, "model")->config().labels, index, "label").c_str();
    });
}

KeelStatus keelModelClassifyTexts(KeelModel* model, const char* const* texts, const size_t* sizes,
                                  const char* const* seconds, const size_t* secondSizes, size_t count, KeelFlags flags,
                                  float** results, size_t* size) {
    return guarded([&] {
        const ArraySlot result{results, size, "results"};
        checkFlags(flags, KEEL_TRUNCATE | KEEL_LOGITS);
        auto& encoder = runnerOf<TextEncoder>(model, "classify text");
        std::vector<std::string> firsts = textsOf(texts, sizes, count, "texts");
        if (seconds == nullptr) return result.fill(joined(encoder.classify(firsts, textOptionsOf(flags)), flags));

        std::vector<TextPair> pairs;
        for (std::string& second : textsOf(seconds, secondSizes, count, "seconds")) {
            pairs.push_back({std::move(firsts[pairs.size()]), std::move(second)});
        }
        result.fill(joined(encoder.classify(pairs, textOptionsOf(flags)), flags));
    });
}

namespace {

std::vector<std::filesystem::path> pathsOf(const char* const* paths, std::size_t count) {
    const std::vector<std::string> names = textsOf(paths, nullptr, count, "paths");
    return {names.begin(), names.end()};
}

std::vector<std::span<const std::byte>> imagesOf(const void* const* images, const std::size_t* sizes,
                                                 std::size_t count) {
    const std::span lengths = arrayOf(sizes, count, "sizes");
    std::vector<std::span<const std::byte>> encoded;
    for (const void* const image : arrayOf(images, count, "images")) {
        const std::size_t index = encoded.size();
        encoded.push_back(
            arrayOf(static_cast<const std::byte*>(image), lengths[index], formatted("images[{}]", index)));
    }
    return encoded;
}

/// `run` is given a source of the files, and what to call with their results.
void reportEach(const char* const* paths, std::size_t count, KeelFlags flags, KeelImageCallback onResult, void* user,
                const std::function<void(const FileSource&, const ImageCallback&)>& run) {
    struct Ended {};
    required(onResult, "onResult");
    const std::span names = arrayOf(paths, count, "paths");
    const auto nextFile = [&, next = std::size_t{0}]() mutable -> std::optional<std::filesystem::path> {
        if (next == names.size()) return std::nullopt;
        const std::size_t index = next++;
        return required(names[index], formatted("paths[{}]", index));
    };
    const auto report = [&](const ImageResult& result) {
        std::span<const float> row = result.embedding;
        if (result.classification) row = (*result.classification).*numbersFor(flags);
        const char* const error = result.error.empty() ? nullptr : result.error.c_str();
        if (onResult(user, result.index, row.data(), row.size(), error) == 0) throw Ended{};
    };
    try {
        run(nextFile, report);
    } catch (const Ended&) {  // NOLINT(bugprone-empty-catch): the caller has all that it wants.
    }
}

}  // namespace

KeelStatus keelModelClassifyFiles(KeelModel* model, const char* const* paths, size_t count, KeelFlags flags,
                                  float** results, size_t* size) {
    return guarded([&] {
        const ArraySlot result{results, size, "results"};
        checkFlags(flags, KEEL_LOGITS);
        const std::vector files = pathsOf(paths, count);
        result.fill(joined(runnerOf<ImageClassifier>(model, "classify images").classify(files), flags));
    });
}

KeelStatus keelModelClassifyImages(KeelModel* model, const void* const* images, const size_t* sizes, size_t count,
                                   KeelFlags flags, float** results, size_t* size) {
    return guarded([&] {
        const ArraySlot result{results, size, "results"};
        checkFlags(flags, KEEL_LOGITS);
        const std::vector encoded = imagesOf(images, sizes, count);
        result.fill(joined(runnerOf<ImageClassifier>(model, "classify images").classify(encoded), flags));
    });
}

KeelStatus keelModelClassifyEachFile(KeelModel* model, const char* const* paths, size_t count, KeelFlags flags,
                                     KeelImageCallback onResult, void* user) {
    return guarded([&] {
        checkFlags(flags, KEEL_LOGITS);
        reportEach(paths, count, flags, onResult, user, [&](const FileSource& files, const ImageCallback& report) {
            runnerOf<ImageClassifier>(model, "classify images").classify(files, report);
        });
    });
}

KeelStatus keelModelEmbedFiles(KeelModel* model, const char* const* paths, size_t count, KeelFlags flags,
                               float** vectors, size_t* size) {
    return guarded([&] {
        const ArraySlot result{vectors, size, "vectors"};
        checkFlags(flags, 0);
        result.fill(joined(runnerOf<ImageClassifier>(model, "embed images").embed(pathsOf(paths, count))));
    });
}

KeelStatus keelModelEmbedImages(KeelModel* model, const void* const* images, const size_t* sizes, size_t count,
                                KeelFlags flags, float** vectors, size_t* size) {
    return guarded([&] {
        const ArraySlot result{vectors, size, "vectors"};
        checkFlags(flags, 0);
        result.fill(joined(runnerOf<ImageClassifier>(model, "embed images").embed(imagesOf(images, sizes, count))));
    });
}

KeelStatus keelModelEmbedEachFile(KeelModel* model, const char* const* paths, size_t count, KeelFlags flags,
                                  KeelImageCallback onResult, void* user) {
    return guarded([&] {
        checkFlags(flags, 0);
        reportEach(paths, count, flags, onResult, user, [&](const FileSource& files, const ImageCallback& report) {
            runnerOf<ImageClassifier>(model, "embed images").embed(files, report);
        });
    });
}
