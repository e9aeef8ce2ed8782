// Embedding and classifying images. They come in the request itself: the server opens no file and no URL for a client.

#include <simdutf.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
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

#include "Server/Loading.h"

#include "Server/EncoderShapes.h"
#include "Server/QueuedModel.h"

namespace keel::server {
namespace {

/// A grey square of 16 pixels a side.
constexpr std::string_view smallJpeg =
    "/9j/4AAQSkZJRgABAQAAAQABAAD/2wBDAP//////////////////////////////////////////////////////////////////"
    "////////////////////2wBDAf//////////////////////////////////////////////////////////////////////////"
    "////////////wAARCAAQABADASIAAhEBAxEB/8QAFAABAAAAAAAAAAAAAAAAAAAAAP/EABQQAQAAAAAAAAAAAAAAAAAAAAD/xAAU"
    "AQEAAAAAAAAAAAAAAAAAAAAA/8QAFBEBAAAAAAAAAAAAAAAAAAAAAP/aAAwDAQACEQMRAD8AAA//2Q==";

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

class ImageModel final : public QueuedModel {
public:
    ImageModel(ModelName itsName, std::shared_ptr<IExecutionContext> itsContext, const ModelFiles& files,
               const EncoderOptions& options)
        : QueuedModel(std::move(itsName), std::move(itsContext), options.queue),
          classifier_(context(), files, options.images),
          spec_(classifier_.config().spec().imageEncoder.value()),
          batch_(ImageEncoder::resolve(context().getSpec(), classifier_.config(), options.images.model).batch.value()) {
        if (options.warmsUp) warmUp();
    }

    bool does(Task task) const noexcept override {
        return task == Task::Embed ? spec_.embed != nullptr : task == Task::Classify && !spec_.labels.names.empty();
    }
    std::int64_t contextTokens() const noexcept override { return spec_.tokens; }

    Answer answer(Task task, Fields request, const Call& call) override {
        for (const char* const key : {"dimensions", "tokens", "prompt", "prompt_name", "aggregation"})
            require(!request.has(key), "'{}' is for texts, and this model takes images", key);
        const bool inBase64 = wantsBase64(request);
        const std::size_t top = topOf(request, 5);
        const Inputs inputs = request.inputs("input", mostInputs);
        require(inputs.ids.empty(), "'input' must be images in base64, and not token ids");
        std::vector<std::vector<std::byte>> files;
        for (const std::string& text : inputs.texts) files.push_back(decode(text, files.size()));
        const std::vector<Image> images{files.begin(), files.end()};

        std::vector<std::string> entries;
        const auto onResult = [&](const ImageResult& result) {
            // An error starts with the image's name, which counts only from the start of its turn.
            if (!result.error.empty())
                refuse("the input at index {}{}", entries.size(),
                       std::string_view{result.error}.substr(result.name.size()));
            entries.push_back(result.classification ? describe(*result.classification, spec_.labels, top)
                                                    : describe(result.embedding, inBase64));
        };
        runInTurns(images.size(), call, [&](std::size_t first) {
            const std::size_t count = std::min(4 * batch_, images.size() - first);
            run(task, std::span{images}.subspan(first, count), onResult);
            return count;
        });
        return {listAnswer(
            task == Task::Embed ? "embedding" : "classification", entries.size(),
            [&](std::size_t index) { return std::move(entries[index]); }, modelAndUsage(name.id, 0))};
    }

private:
    using Image = std::span<const std::byte>;

    std::size_t plannedBytes() const noexcept override { return classifier_.footprint().total(); }

    void run(Task task, std::span<const Image> images, const ImageCallback& onResult) {
        task == Task::Embed ? classifier_.embed(images, onResult) : classifier_.classify(images, onResult);
    }

    /// Sends a batch of each planned size the whole way, so that the decoder is ready as well as the network.
    void warmUp() {
        const std::vector<std::byte> file = decode(smallJpeg, 0);
        for (std::size_t count = 1; count < 2 * batch_; count *= 2) {
            run(does(Task::Embed) ? Task::Embed : Task::Classify, std::vector<Image>(std::min(count, batch_), file),
                [](const ImageResult&) {});
        }
    }

    ImageClassifier classifier_;
    const ImageEncoderSpec& spec_;
    std::size_t batch_;
};

}  // namespace

std::unique_ptr<Model> loadImageModel(ModelName name, std::shared_ptr<IExecutionContext> context,
                                      const ModelFiles& files, const EncoderOptions& options) {
    return std::make_unique<ImageModel>(std::move(name), std::move(context), files, options);
}

}  // namespace keel::server
