module;

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

export module Keel.Models:ImageEncoder;

import Keel.Graph;
import :ModelConfig;

export namespace keel {

struct ImageEncoderOptions {
    /// Of weights, pixels and activations. By default, the type that the model's configuration names.
    std::optional<DType> type;
    std::optional<int> batch;  ///< The most images in one pass. By default 64 on a GPU and 4 on a CPU.
    bool replay = true;
    LoadProgress onProgress;
    Quantization quantization = Quantization::None;  ///< As for a generator.
    std::span<std::byte> memory;                     ///< As for a network.

    /// As for a generator.
    void setWeights(std::string_view format);
};

/// An image model on a context, which must outlive it, for callers who prepare their own pixels.
///
/// Its network takes "pixels", normalized and shaped [images, channels, height, width]. It gives fp32 "logits" if the
/// model has labels, and fp32 "embeddings" if its family has those, as all of Keel's do. The graphs are for 1, 2, 4 and
/// so on up to `batch` images, so it can be a pipeline's networkStage.
class ImageEncoder {
public:
    ImageEncoder(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
                 const ImageEncoderOptions& options = {});

    /// The memory that an encoder would take. It needs no device and no weights.
    static Footprint footprint(const DeviceSpec& target, const ModelConfig& model,
                               const ImageEncoderOptions& options = {});
    /// The options with their defaults filled in. Throws std::invalid_argument if they do not suit the model.
    static ImageEncoderOptions resolve(const DeviceSpec& target, const ModelConfig& model, ImageEncoderOptions options);

    Network& network() noexcept { return network_; }
    const Footprint& footprint() const noexcept { return network_.plan().footprint(); }

private:
    Network network_;
};

}  // namespace keel
