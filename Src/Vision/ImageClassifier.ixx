/// From image files, through a pipeline, into a model.
module;

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

export module Keel.Vision;

export import Keel.Models;
export import Keel.Pipeline;

export namespace keel {

struct ImageClassifierOptions {
    ImageEncoderOptions model;
    int threads = 0;  ///< For decoding. Zero is one for each core, or fewer if memory is scarce.

    // Each of these takes the place of `imageMemory` on its own side.

    std::optional<std::size_t> deviceBytesCap;
    std::optional<std::size_t> hostBytesCap;

    /// The most bytes for reading, decoding and preparing images: on the host, and as many again on a GPU. Large
    /// pictures go fewer at a time. The default holds a photograph of 100 megapixels.
    std::size_t imageMemory = std::size_t{1} << 30;
};

/// What became of one image: a classification or an embedding, or else an error.
struct ImageResult {
    std::size_t index = 0;
    std::string name;  ///< The file's path, or "image INDEX".
    std::optional<Classification> classification;
    std::string error;        ///< "NAME: PROBLEM".
    bool isTooLarge = false;  ///< Whether the problem is that it needs more memory.
    std::vector<float> embedding;
};

/// Called on the caller's thread. It may not use the classifier. What it throws ends the call, and does no harm.
using ImageCallback = std::function<void(ImageResult)>;
/// Gives the next file, or nothing at the end. It is asked a few batches ahead of the results.
using FileSource = std::function<std::optional<std::filesystem::path>()>;

/// Decodes JPEG, PNG, WebP, BMP, GIF and TIFF images, prepares them as the folder's preprocessor_config.json says, and
/// classifies or embeds them. A call takes any number of images, and waits for the results. The context must outlive
/// it. A call that overlaps another, on it or on its context, throws std::logic_error.
class ImageClassifier {
public:
    /// Loads a Hugging Face folder.
    ImageClassifier(IExecutionContext& context, const ModelFiles& files, const ImageClassifierOptions& options = {},
                    const std::vector<ModelFamily>& families = builtInFamilies());
    ImageClassifier(ImageClassifier&&) noexcept;
    ImageClassifier& operator=(ImageClassifier&&) noexcept;
    ~ImageClassifier();

    /// The memory that a classifier would take. It needs no device and no weights.
    static Footprint footprint(const DeviceSpec& target, const ModelConfig& model,
                               const ImageClassifierOptions& options = {});

    const ModelConfig& config() const noexcept;
    const Footprint& footprint() const noexcept;
    /// What it holds for images now.
    PipelineMemory pipelineMemory() const;
    /// The numbers in an image's embedding. Zero if the model has none.
    std::size_t embeddingSize() const;

    /// The first image that cannot be read throws BatchError, whose sample() is its index in the call, or OutOfMemory
    /// if it is too large. The classifier is then as good as new.
    std::vector<Classification> classify(std::span<const std::filesystem::path> files);
    /// From the bytes of such files.
    std::vector<Classification> classify(std::span<const std::span<const std::byte>> encoded);

    // These give every image's result or error in order, as it comes, and their memory does not grow with the count.

    void classify(std::span<const std::filesystem::path> files, const ImageCallback& onResult);
    void classify(std::span<const std::span<const std::byte>> encoded, const ImageCallback& onResult);
    void classify(const FileSource& nextFile, const ImageCallback& onResult);

    // The same for a vector of each image, which needs no labels. It is not scaled to a length of one.

    std::vector<std::vector<float>> embed(std::span<const std::filesystem::path> files);
    std::vector<std::vector<float>> embed(std::span<const std::span<const std::byte>> encoded);
    void embed(std::span<const std::filesystem::path> files, const ImageCallback& onResult);
    void embed(std::span<const std::span<const std::byte>> encoded, const ImageCallback& onResult);
    void embed(const FileSource& nextFile, const ImageCallback& onResult);

private:
    struct State;
    std::unique_ptr<State> state_;
};

/// The files in a folder and its subfolders that are named like images or start like them, in the order of their names'
/// bytes. Hidden entries are skipped, as by the file reader. Throws std::runtime_error if a folder cannot be listed.
std::vector<std::filesystem::path> listImages(const std::filesystem::path& folder);
/// The same, one at a time.
void listImages(const std::filesystem::path& folder, const std::function<void(const std::filesystem::path&)>& onFile);

}  // namespace keel
