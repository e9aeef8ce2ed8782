module;

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

export module Keel.Formats:Tokenizer;

export namespace keel {

/// The bytes of a text from `begin` up to, and without, `end`.
struct TextRange {
    std::size_t begin = 0;
    std::size_t end = 0;

    bool operator==(const TextRange&) const = default;
};

struct EncodeOptions {
    /// Puts around the text what the tokenizer's template asks for, such as a beginning-of-text token.
    bool addSpecialTokens = true;
    /// Reads "<|endoftext|>" and its like as those tokens. Turn it off for text that must not steer the model.
    /// A folder that sets split_special_tokens has it off in any case.
    bool matchSpecialTokens = true;
    /// Cuts the text's tokens from the end until this many are left, the special ones included. A pair loses them from
    /// its longer text first.
    std::optional<std::size_t> truncateTo;
    /// Lowercases each character ahead of the normalizer. Tokens that are matched before it, such as "[SEP]", stay.
    bool lowercase = false;
};

/// A text or a pair of texts, as an encoder takes it.
struct Encoding {
    std::vector<std::int32_t> ids;
    std::vector<std::int32_t> segments;  ///< The token type of each id. None means that all are zero.

    bool operator==(const Encoding&) const = default;
};

/// A token, and where it came from.
struct PlacedToken {
    std::int32_t id = 0;
    /// Whole characters of the text as it was given, so tokens that share a character overlap. From 0 to 0 for a token
    /// that the template added.
    TextRange range;
    /// Counts the pieces that the pre-tokenizer cut, and the added tokens between them. The template's have none.
    std::optional<std::size_t> word;

    bool operator==(const PlacedToken&) const = default;
};

struct DecodeOptions {
    bool skipSpecialTokens = true;
    /// The ids follow other text, as a completion follows its prompt. The first then keeps its leading space, which
    /// Llama 2's and Mistral's tokenizers drop at the start of a text.
    bool continues = false;
};

/// Turns text into token ids and back. Copies share their tables, and any number of threads may use one at once.
class Tokenizer {
public:
    /// Reads a folder as transformers' AutoTokenizer does, or a lone tokenizer.json as the tokenizers library does.
    /// Refuses by name any class, setting or component it does not implement.
    explicit Tokenizer(const std::filesystem::path& folderOrFile);

    /// The file's own truncation and padding are ignored. Throws std::invalid_argument, giving the offset, if the text
    /// is not valid UTF-8.
    std::vector<std::int32_t> encode(std::string_view text, EncodeOptions options = {}) const;
    /// The same tokens, with the offsets and word ids that the tokenizers library gives them, but in bytes.
    std::vector<PlacedToken> encodeWithOffsets(std::string_view text, EncodeOptions options = {}) const;
    /// For a text that quotes others, as a chat's prompt does. No special token is matched that would overlap one of
    /// the `quoted` ranges, which are in order, and none is added.
    std::vector<std::int32_t> encodeQuoting(std::string_view text, std::span<const TextRange> quoted) const;
    /// Two texts in the tokenizer's template for a pair, such as a question and a passage.
    Encoding encodePair(std::string_view first, std::string_view second, EncodeOptions options = {}) const;
    /// Always valid UTF-8: bytes that make no character become U+FFFD. An unknown id decodes to nothing.
    std::string decode(std::span<const std::int32_t> ids, DecodeOptions options = {}) const;
    /// One more than the largest id, added tokens included. A model's vocabulary may be larger.
    std::int64_t size() const noexcept;

    /// The id of an added token or of one in the vocabulary, spelt as the tokenizer's file spells it.
    std::optional<std::int32_t> find(std::string_view token) const;
    bool isSpecial(std::int32_t id) const noexcept;
    /// What a token adds in the middle of a text, which may be only a part of a character. An unknown id adds nothing.
    std::string bytesOf(std::int32_t id) const;

private:
    friend class StreamingDecoder;
    struct Stages;
    std::shared_ptr<const Stages> stages_;
};

/// Decodes one token at a time. Each chunk is valid UTF-8, and together they are what Tokenizer::decode gives.
class StreamingDecoder {
public:
    explicit StreamingDecoder(Tokenizer tokenizer, DecodeOptions options = {});

    /// The text that this token completes. The start of a character is held back until the rest arrives, and a
    /// run of byte-fallback tokens until it ends, since one bad byte spoils the run.
    std::string push(std::int32_t id);
    /// Gives up on a character that was never completed, and readies the decoder for another sequence.
    std::string finish();

private:
    Tokenizer tokenizer_;
    DecodeOptions options_;
    std::string pending_;
    bool started_;
};

}  // namespace keel
