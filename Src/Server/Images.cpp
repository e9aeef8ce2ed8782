// Embedding and classifying images. They come in the request itself: the server opens no file and no URL for a client.

#include <simdutf.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Server/JsonText.h"
#include "Server/Line.h"

#include "Server/EncoderShapes.h"
#include "Server/Loading.h"

namespace keel::server {
namespace {

constexpr std::size_t mostImages = 2048;
constexpr std::int64_t anyCount = std::numeric_limits<std::int32_t>::max();

/// From base64, bare or in a data URL.
std::vector<std::byte> decode(std::string_view text, std::size_t index) {
    constexpr std::string_view marker = ";base64,";
    if (const std::size_t place = text.find(marker); text.starts_with("data:") && place != std::string_view::npos)
        text.remove_prefix(place + marker.size());
    std::vector<std::byte> bytes(simdutf::maximal_binary_length_from_base64(text.data(), text.size()));
    const auto [error, size] =
        simdutf::base64_to_binary(text.data(), text.size(), reinterpret_cast<char*>(bytes.data()));
    require(error == simdutf::SUCCESS, "the input at index {} must be an image file in base64, bare or in a data URL",
            index);
    bytes.resize(size);
    return bytes;
}

class ImageModel final : public Model {
public:
    ImageModel(ModelName itsName, std::unique_ptr<IExecutionContext> context, const ModelFiles& files,
               const EncoderOptions& options)
        : Model(std::move(itsName)),
          context_(std::move(context)),
          classifier_(*context_, files, options.images),
          spec_(classifier_.config().spec().imageEncoder.value()),
          batch_(ImageEncoder::resolve(context_->getSpec(), classifier_.config(), options.images.model).batch.value()),
          line_(options.queue) {}

    bool does(Task task) const noexcept override {
        return task == Task::Embed ? spec_.embed != nullptr : task == Task::Classify && !spec_.labels.names.empty();
    }
    std::int64_t contextTokens() const noexcept override { return spec_.tokens; }

    Answer answer(Task task, Fields request, const Call& call) override {
        for (const char* const key : {"dimensions", "tokens", "prompt", "prompt_name", "aggregation"})
            require(!request.has(key), "'{}' is for texts, and this model takes images", key);
        const std::string format = request.text("encoding_format").value_or("float");
        require(format == "float" || format == "base64", "'encoding_format' must be 'float' or 'base64'");
        const auto top = static_cast<std::size_t>(request.integer("top_n", 1, anyCount).value_or(5));
        const Inputs inputs = request.inputs("input", mostImages);
        require(inputs.ids.empty(), "'input' must be images in base64, and not token ids");
        std::vector<std::vector<std::byte>> images;
        for (const std::string& text : inputs.texts) images.push_back(decode(text, images.size()));

        std::string data;
        run(task, {images.begin(), images.end()}, call, [&](std::size_t index, const ImageResult& result) {
            const auto& answer = result.classification;
            addEntry(data,
                     formatted(R"({{"object":"{}","index":{},{}}})", answer ? "classification" : "embedding", index,
                               answer ? describe(*answer, spec_.labels, top)
                                      : describe(result.embedding, format == "base64")));
        });
        return {
            formatted(R"({{"object":"list","data":[{}],"model":{},"usage":{{"prompt_tokens":0,"total_tokens":0}}}})",
                      data, quote(name.id))};
    }

    ModelStats stats() const override {
        const auto requests = static_cast<std::int64_t>(line_.length());
        const std::int64_t running = std::min<std::int64_t>(requests, 1);
        return {.waiting = requests - running,
                .running = running,
                .plannedBytes = static_cast<std::int64_t>(classifier_.footprint().total()),
                .allocatedBytes = static_cast<std::int64_t>(context_->getMemoryUse().deviceBytes),
                .isBroken = isBroken_};
    }

private:
    /// Runs a few batches at a time, so that a long request neither holds up the others nor outlasts its client.
    void run(Task task, const std::vector<std::span<const std::byte>>& images, const Call& call,
             const std::function<void(std::size_t index, const ImageResult&)>& use) try {
        std::size_t done = 0;
        const auto onResult = [&](const ImageResult& result) {
            // An error starts with the image's name, which counts only from the start of its turn.
            if (!result.error.empty())
                refuse("the input at index {}{}", done, std::string_view{result.error}.substr(result.name.size()));
            use(done++, result);
        };
        for (Line::Place place{line_}; done < images.size(); place.goToBack()) {
            const std::span some = std::span{images}.subspan(done, std::min(4 * batch_, images.size() - done));
            place.awaitTurn(call);
            task == Task::Embed ? classifier_.embed(some, onResult) : classifier_.classify(some, onResult);
        }
    } catch (const FatalDeviceError&) {
        isBroken_ = true;
        throw;
    }

    std::unique_ptr<IExecutionContext> context_;
    ImageClassifier classifier_;
    const ImageEncoderSpec& spec_;
    std::size_t batch_;
    Line line_;
    std::atomic<bool> isBroken_ = false;
};

}  // namespace

std::unique_ptr<Model> loadImageModel(ModelName name, std::unique_ptr<IExecutionContext> context,
                                      const ModelFiles& files, const EncoderOptions& options) {
    return std::make_unique<ImageModel>(std::move(name), std::move(context), files, options);
}

}  // namespace keel::server
