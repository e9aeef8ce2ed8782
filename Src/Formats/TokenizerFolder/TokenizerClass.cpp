#include "Formats/TokenizerFolder/TokenizerClass.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string>

#include "Formats/TokenizerFolder/Steps.h"

namespace keel::formats {
namespace {

using nlohmann::json;
using Frame = TokenizerClass::Frame;
using Source = TokenizerClass::Source;

json gpt2Rules(const JsonValue& config, std::string_view /*unknown*/) {
    return {{"pre_tokenizer", steps::byteLevel(config["add_prefix_space"].isTruthy(), true)},
            {"model", steps::plain("BPE")},
            {"decoder", steps::plain("ByteLevel")}};
}

json neoxRules(const JsonValue& config, std::string_view unknown) {
    json rules = gpt2Rules(config, unknown);
    rules["normalizer"] = steps::plain("NFC");
    return rules;
}

json qwenRules(const JsonValue& config, std::string_view unknown, std::string_view pattern) {
    json rules = neoxRules(config, unknown);
    rules["pre_tokenizer"] = steps::sequence(
        "pretokenizers", {steps::isolate(pattern), steps::byteLevel(config["add_prefix_space"].isTruthy(), false)});
    return rules;
}

json qwen2Rules(const JsonValue& config, std::string_view unknown) {
    return qwenRules(config, unknown,
                     R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                     R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)");
}

/// Its words keep their marks, such as the vowels of Hindi and Thai.
json qwen35Rules(const JsonValue& config, std::string_view unknown) {
    return qwenRules(config, unknown,
                     R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
                     R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)");
}

json llamaRules(const JsonValue& config, std::string_view /*unknown*/) {
    const bool addsPrefix = config.optional("add_prefix_space").boolean(true);
    const char* const scheme = config["legacy"].isTruthy() ? "always" : "first";
    return {{"pre_tokenizer", steps::metaspace(addsPrefix ? scheme : "never")},
            {"model", steps::sentencePieceModel(nullptr, true)},
            {"decoder", steps::sentencePieceDecoder(true, addsPrefix)}};
}

json codeLlamaRules(const JsonValue& config, std::string_view unknown) {
    return {{"pre_tokenizer", steps::metaspace(config.optional("add_prefix_space").boolean(true) ? "first" : "never")},
            {"model", steps::sentencePieceModel(unknown, true)},
            {"decoder", steps::sentencePieceDecoder(true, true)}};
}

json gemmaRules(const JsonValue& /*config*/, std::string_view unknown) {
    return {{"normalizer", steps::replace("String", " ", "▁")},
            {"model", steps::sentencePieceModel(unknown, true)},
            {"decoder", steps::sentencePieceDecoder(true, false)}};
}

json bertRules(const JsonValue& config, std::string_view unknown) {
    const bool lowercases = config.optional("do_lower_case").boolean(true);
    return {{"normalizer",
             {{"type", "BertNormalizer"},
              {"clean_text", true},
              {"handle_chinese_chars", config.optional("tokenize_chinese_chars").boolean(true)},
              {"strip_accents", config.optional("strip_accents").boolean(lowercases)},
              {"lowercase", lowercases}}},
            {"pre_tokenizer", steps::plain("BertPreTokenizer")},
            {"model",
             {{"type", "WordPiece"},
              {"unk_token", unknown},
              {"continuing_subword_prefix", "##"},
              {"max_input_chars_per_word", 100}}},
            {"decoder", {{"type", "WordPiece"}, {"prefix", "##"}, {"cleanup", true}}}};
}

/// The folder's table of replacements, if it has one, is the normalizer of these.
json unigramRules(int unknown, bool addsPrefix) {
    const json metaspace = steps::metaspace(addsPrefix ? "always" : "never", true);
    return {{"pre_tokenizer", steps::sequence("pretokenizers", {steps::plain("WhitespaceSplit"), metaspace})},
            {"model", steps::unigramModel(unknown, false)},
            {"decoder", metaspace}};
}

json xlmRobertaRules(const JsonValue& config, std::string_view /*unknown*/) {
    return unigramRules(3, !config["add_prefix_space"].exists() || config["add_prefix_space"].isTruthy());
}

json t5Rules(const JsonValue& /*config*/, std::string_view /*unknown*/) {
    return unigramRules(2, true);
}

constexpr TokenizerClass generic{.name = "PreTrainedTokenizerFast"};

constexpr TokenizerClass gpt2{
    .name = "GPT2Tokenizer",
    .rules = gpt2Rules,
    .defaultTokens = R"({"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>",
                         "pad_token": null})",
    .source = Source::VocabAndMerges};

constexpr TokenizerClass neox{
    .name = "GPTNeoXTokenizer",
    .rules = neoxRules,
    .defaultTokens = R"({"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>",
                         "pad_token": "<|padding|>"})",
    .source = Source::VocabAndMerges,
    .frame = Frame::Flags};

constexpr TokenizerClass qwen2{
    .name = "Qwen2Tokenizer",
    .rules = qwen2Rules,
    .defaultTokens = R"({"eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>", "pad_token": "<|endoftext|>"})",
    .source = Source::VocabAndMerges,
    .resetsSpecialTokens = true};

constexpr TokenizerClass qwen35{.name = "Qwen3_5Tokenizer",
                                .rules = qwen35Rules,
                                .defaultTokens = qwen2.defaultTokens,
                                .source = Source::VocabAndMerges};

constexpr TokenizerClass roberta{
    .name = "RobertaTokenizer",
    .rules = gpt2Rules,
    .defaultTokens = R"({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "sep_token": "</s>",
                         "pad_token": "<pad>", "cls_token": "<s>", "mask_token": "<mask>"})",
    .source = Source::VocabAndMerges,
    .frame = Frame::Roberta};

constexpr TokenizerClass llama{.name = "LlamaTokenizer",
                               .rules = llamaRules,
                               .defaultTokens = R"({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"})"};

constexpr std::array<std::string_view, 5> infillRoles{"prefix_token", "middle_token", "suffix_token", "eot_token",
                                                      "fill_token"};

constexpr TokenizerClass codeLlama{
    .name = "CodeLlamaTokenizer",
    .rules = codeLlamaRules,
    .defaultTokens = R"({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "prefix_token": "▁<PRE>",
                         "middle_token": "▁<MID>", "suffix_token": "▁<SUF>", "eot_token": "▁<EOT>",
                         "fill_token": "<FILL_ME>"})",
    .ownRoles = infillRoles,
    .frame = Frame::Flags,
    .addsStart = true};

constexpr TokenizerClass gemma{
    .name = "GemmaTokenizer",
    .rules = gemmaRules,
    .defaultTokens = R"({"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>",
                         "mask_token": "<mask>"})"};

constexpr TokenizerClass bert{
    .name = "BertTokenizer",
    .rules = bertRules,
    .defaultTokens = R"({"unk_token": "[UNK]", "sep_token": "[SEP]", "pad_token": "[PAD]", "cls_token": "[CLS]",
                         "mask_token": "[MASK]"})",
    .source = Source::VocabLines,
    .frame = Frame::Bert,
    .sendsSegments = true};

constexpr TokenizerClass distilBert{.name = "DistilBertTokenizer",
                                    .rules = bertRules,
                                    .defaultTokens = bert.defaultTokens,
                                    .source = Source::VocabLines,
                                    .frame = Frame::Bert};

constexpr TokenizerClass mpnet{
    .name = "MPNetTokenizer",
    .rules = bertRules,
    .defaultTokens = R"({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "[UNK]", "sep_token": "</s>",
                         "pad_token": "<pad>", "cls_token": "<s>", "mask_token": "<mask>"})",
    .source = Source::VocabLines,
    .frame = Frame::Mpnet,
    .maskStripsLeft = true};

constexpr TokenizerClass xlmRoberta{.name = "XLMRobertaTokenizer",
                                    .rules = xlmRobertaRules,
                                    .defaultTokens = roberta.defaultTokens,
                                    .piecesFile = "sentencepiece.bpe.model",
                                    .frame = Frame::XlmRoberta};

constexpr TokenizerClass t5{.name = "T5Tokenizer",
                            .rules = t5Rules,
                            .defaultTokens = R"({"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"})",
                            .piecesFile = "spiece.model",
                            .frame = Frame::T5};

/// Each of the lists is of words with a space between them.
struct Entry {
    const TokenizerClass* kind;
    std::string_view names;         ///< In tokenizer_class, less "Tokenizer" and "Fast".
    std::string_view defaultFor{};  ///< Model types that have this class if the folder names none.
    std::string_view forcedOn{};    ///< Model types that have it whatever the folder names.
};

constexpr std::array entries{
    Entry{&generic, "PreTrained TokenizersBackend Bloom", "",
          "mistral ministral mistral3 ministral3 mixtral phi3 phimoe granite granitemoe olmo2 olmo3 glm glm4 "
          "gpt_bigcode stablelm nemotron internlm2 internlm3 modernbert"},
    Entry{&gpt2, "GPT2", "gpt2 gpt_neo gptj opt phi starcoder2"},
    Entry{&neox, "GPTNeoX", "gpt_neox"},
    Entry{&qwen2, "Qwen2", "qwen3 qwen2_moe qwen3_moe", "qwen2"},
    Entry{&qwen35, "Qwen3_5", "qwen3_5_text", "qwen3_5 qwen3_5_moe qwen3_5_moe_text"},
    Entry{&roberta, "Roberta Bart Longformer", "roberta bart"},
    Entry{&llama, "Llama Phi3"},
    Entry{&codeLlama, "CodeLlama"},
    Entry{&gemma, "Gemma", "gemma gemma2 gemma3 gemma3_text"},
    Entry{&bert, "Bert Electra MobileBert SqueezeBert", "bert distilbert electra nomic_bert"},
    Entry{&distilBert, "DistilBert"},
    Entry{&mpnet, "MPNet", "mpnet"},
    Entry{&xlmRoberta, "XLMRoberta", "xlm-roberta"},
    Entry{&t5, "T5", "t5 mt5"}};

const TokenizerClass* findIn(std::string_view Entry::* list, std::string_view word) {
    for (const Entry& entry : entries) {
        const std::string words = " " + std::string{entry.*list} + " ";
        if (!word.empty() && words.find(" " + std::string{word} + " ") != std::string::npos) return entry.kind;
    }
    return nullptr;
}

const TokenizerClass& named(const JsonValue& declared) {
    std::string_view name = declared.text();
    for (const std::string_view suffix : {"Fast", "Tokenizer"}) {
        if (name.ends_with(suffix)) name.remove_suffix(suffix.size());
    }
    if (const TokenizerClass* const kind = findIn(&Entry::names, name)) return *kind;
    declared.unsupported(R"(if tokenizer.json says all that this class does, name "PreTrainedTokenizerFast" instead)");
}

bool hasByteLevel(const JsonValue& step, std::string_view listKey) {
    if (!step[listKey].isArray()) return step["type"].text("") == "ByteLevel";
    return std::ranges::any_of(step[listKey].elements(), [&](const JsonValue& s) { return hasByteLevel(s, listKey); });
}

bool isByteLevel(const JsonValue& file) {
    return hasByteLevel(file.optional("pre_tokenizer"), "pretokenizers") ||
           hasByteLevel(file.optional("post_processor"), "processors") ||
           hasByteLevel(file.optional("decoder"), "decoders");
}

}  // namespace

const TokenizerClass& TokenizerClass::of(const FolderFiles& files) {
    const std::string_view type = files.model.optional("model_type").text("");
    const TokenizerClass* const forced = findIn(&Entry::forcedOn, type);
    const JsonValue declared = files.config.optional("tokenizer_class").orElse(files.model.optional("tokenizer_class"));
    if (!declared.isTruthy()) {
        if (forced != nullptr) return *forced;
        if (const TokenizerClass* const usual = findIn(&Entry::defaultFor, type)) return *usual;
        return !files.hasTokenizer && files.has("vocab.txt") ? bert : generic;
    }

    // transformers takes a folder that has code of its own at its word.
    const JsonValue code = files.config.optional("auto_map");
    if (code.isArray() || code.optional("AutoTokenizer").exists()) return named(declared);
    if (forced != nullptr) return *forced;
    const TokenizerClass& kind = named(declared);
    return &kind == &llama && isByteLevel(files.tokenizer) ? generic : kind;
}

}  // namespace keel::formats
