/// From image files, through a pipeline, into a model.
module;

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

export module Keel.Vision;

export import Keel.Models;
export import Keel.Pipeline;

export namespace keel {

struct ImageClassifierOptions {
    ImageEncoderOptions model;

    // These are the pipeline's, whose memory depends on the images and so is no part of the footprint.

    int threads = 0;
    std::optional<std::size_t> deviceBytesCap;
    std::optional<std::size_t> hostBytesCap;
};

/// Decodes JPEG and PNG images, prepares them as the folder's preprocessor_config.json says, and classifies them. On a
/// GPU the pixels never return to the host. The context must outlive it.
///
/// A call takes any number of images, and waits for the results. An image that cannot be read throws BatchError, whose
/// sample() is its index in the call, and the classifier is then as good as new.
class ImageClassifier {
public:
    /// Loads a Hugging Face folder.
    ImageClassifier(IExecutionContext& context, const std::filesystem::path& folder,
                    const ImageClassifierOptions& options = {},
                    const std::vector<ModelFamily>& families = builtInFamilies());
    ImageClassifier(ImageClassifier&&) noexcept;
    ImageClassifier& operator=(ImageClassifier&&) noexcept;
    ~ImageClassifier();

    const ModelConfig& config() const noexcept;
    /// The model's.
    const Footprint& footprint() const noexcept;
    PipelineMemory pipelineMemory() const;

    std::vector<Classification> classify(std::span<const std::filesystem::path> files);
    /// From the bytes of such files.
    std::vector<Classification> classify(std::span<const std::span<const std::byte>> encoded);

private:
    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace keel
