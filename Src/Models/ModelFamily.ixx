/// A model family is a value: how to read its settings, what its tensors are called, and its graph.
module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

export module Keel.Models:ModelFamily;

import Keel.Formats;
import Keel.Operations;

export namespace keel {

/// How the names in a checkpoint differ from those in the graph of one part of a model.
struct CheckpointNames {
    /// What the names in the repeated blocks start with, such as "layers.". The linear layers there are the ones that
    /// get quantized, and a stored tensor there that the graph does not use is an error.
    std::string blocks;
    /// What classes with a head put ahead of the other names, such as "model.". A checkpoint may have one, or none.
    std::vector<std::string> prefixes;
    std::string head;  ///< The last layer, such as "lm_head", which has no prefix.
    /// The embedding that the graph uses in the head's place. A checkpoint may then have either. If a folder's two
    /// differ, the family reads its configuration again with tie_word_embeddings set to false.
    std::optional<std::string> tiedTo;
    /// Parts of a stored name, each with what the graph has in its place. They apply in turn.
    std::vector<std::pair<std::string, std::string>> spellings;
    std::vector<std::string> ignored;     ///< The endings of stored names that are not weights, such as saved masks.
    std::vector<std::string> headLayers;  ///< Any other layers that have no prefix, such as "pre_classifier".
    /// Whether experts' matrices are stored as gpt-oss has them: transposed, and with gate and up taking turns.
    bool interleavesExperts = false;
};

/// The rows of one pass. They may be a chunk of a prompt, or the latest token of several sequences.
struct DecoderInputs {
    DType type = DType::F32;  ///< To compute in.
    Value tokens;             ///< An int32 for each row, and -1 for padding. Likewise the positions.
    Value positions;
    /// Causal attention over the generator's KV cache. Each layer needs a name of its own.
    std::function<Value(const Value& qkv, std::string_view name, const AttentionOptions& options)> attention;
    std::optional<Value> picks;  ///< The rows whose logits are wanted, if they are not all.
    /// Gated DeltaNet over the generator's recurrent states. Each layer needs a name of its own.
    std::function<Value(const Value& qkvz, const Value& rates, std::string_view name, const DeltaNetOptions& options)>
        deltaNet;

    /// Drops the other rows. Nothing needs them after the last layer that stores keys or a state, so a family can spare
    /// them that work. Later layers with a `cacheOf` may attend from the wanted rows alone.
    Value wanted(const Value& rows) const { return picks ? pickRows(rows, *picks) : rows; }
};

/// The linear layer that makes logits. A family describes it, so that a trainer can fuse it with its loss.
struct DecoderHead {
    /// Applied first. Given one, the decoder also runs as a text encoder if its folder is an embedder's or a
    /// classifier's.
    std::optional<Norm> norm;
    bool bias = false;
    bool mayQuantize = true;
    std::optional<float> softCap;   ///< Of the logits.
    bool splitsVocabulary = false;  ///< Across ranks. An embedding that is tied to it must say the same.
};

/// What a Generator runs.
struct DecoderSpec {
    CheckpointNames names;
    std::int64_t vocabulary = 0;
    std::int64_t contextLimit = 0;
    /// Layers with a sliding window no longer than this get a KV cache that does not grow with the context.
    std::optional<std::int64_t> window;
    std::vector<std::int32_t> stopIds;  ///< Unless the folder names its own.
    /// A row for each token, or only those that are wanted.
    std::function<Value(const DecoderInputs&)> hidden;
    DecoderHead head;
    bool isRecurrent = false;  ///< Whether any layer calls `deltaNet`.
    /// LongRoPE's original context. A longer sequence has other keys from its start, so one that grows past this is
    /// computed again.
    std::optional<std::int64_t> shortContext;

    /// The head, as `linear` takes it.
    std::string headName() const { return names.tiedTo.value_or(names.head); }
    LinearOptions headLayer() const {
        return {.features = vocabulary,
                .bias = head.bias,
                .norm = head.norm,
                .fp32Output = true,
                .quantization = head.mayQuantize ? std::nullopt : std::optional{Quantization::None},
                .softCap = head.softCap,
                .splitsVocabulary = head.splitsVocabulary};
    }
};

/// What a classifier's logits mean, as config.json's problem_type says.
enum class ProblemType : std::uint8_t {
    SingleLabel,  ///< One label is right.
    MultiLabel,   ///< Each has a probability of its own, and they need not add up to one.
    Regression,   ///< They are the answers themselves.
};

/// As config.json spells it.
std::string_view toString(ProblemType problem) noexcept;

/// A classifier's labels. A model with no such head has none.
struct ClassLabels {
    std::vector<std::string> names;
    ProblemType problem = ProblemType::SingleLabel;
    bool areOfTokens = false;  ///< Whether each token of a text is classified.
};

/// Texts packed end to end. All are int32, and a token or a position of -1 marks padding.
struct TextInputs {
    DType type = DType::F32;  ///< To compute in.
    Value tokens;
    Value positions;
    Value segments;  ///< Which text of a pair each token belongs to.
    Value offsets;   ///< Text t has the rows from offsets[t] to offsets[t + 1].
};

/// What a TextEncoder runs.
struct TextEncoderSpec {
    CheckpointNames names;
    std::int64_t vocabulary = 0;
    std::int64_t contextLimit = 0;
    std::optional<int> segments;  ///< How many the model has embeddings for, if it uses them.
    SentenceConfig sentence;      ///< Unless the folder has its own.
    /// A row for each token.
    std::function<Value(const TextInputs&)> hidden;
    ClassLabels labels;
    /// From those rows, a row of fp32 logits for each text, or for each token if the labels are of tokens. It is called
    /// only if there are labels.
    std::function<Value(const Value& hidden, const TextInputs&)> classify;
    /// RoBERTa's way to count: positions start just after this id, and a token that has it takes it as its position.
    std::optional<std::int32_t> positionsAfterId;
    std::optional<std::int32_t> trailingPadId;  ///< It is dropped from the end of a text that is classified whole.
};

struct ImageShape {
    int channels = 3;
    int height = 224;
    int width = 224;
};

/// What an ImageEncoder or an ImageClassifier runs.
struct ImageEncoderSpec {
    CheckpointNames names;
    ImageShape image;
    std::int64_t tokens = 1;  ///< The rows that an image becomes. A batch may have 2^24.
    ClassLabels labels;
    /// A row of fp32 logits for each image. It is called only if there are labels.
    std::function<Value(const Value& hidden)> classify;
    std::function<Value(const Value& hidden)> embed;  ///< A row for each image, if the model has embeddings.
    /// What those two start from. Without it they get the pixels themselves, as [images, channels, height, width].
    std::function<Value(const Value& pixels)> hidden;
    /// Whether the size of an image is the preprocessor's to choose. If a folder's chooses one, the family reads its
    /// configuration again with input_size set to that height and width.
    bool takesAnySize = false;
    std::string processor = "ViT";  ///< Whose image processor a folder has, if it does not say.
};

/// One model, by the parts that it has. Their functions add nodes to a graph, once for each size that is planned.
struct ModelSpec {
    int layers = 0;
    std::optional<DecoderSpec> decoder;
    std::optional<TextEncoderSpec> textEncoder;
    std::optional<ImageEncoderSpec> imageEncoder;
    std::vector<std::string> omitted;  ///< The folder's other parts, which are not loaded, such as "vision".
};

/// Models that differ only by the settings in config.json.
struct ModelFamily {
    std::vector<std::string> modelTypes;
    /// What its classes in transformers start with, such as "Llama". If there are any, a folder that names a class of
    /// some other make is refused.
    std::vector<std::string> classPrefixes;
    /// It must fail on any setting that would change the result and that it does not follow.
    std::function<ModelSpec(const JsonValue& config)> read;
};

const std::vector<ModelFamily>& builtInFamilies();

}  // namespace keel
