#include "Formats/Quantized/Scheme.h"

#include <algorithm>
#include <cctype>
#include <stdexcept>
#include <utility>

#include "Common/Format.h"
#include "Compute/QuantizedMatrix.h"
#include "Formats/Limits.h"
#include "Formats/Support/Choices.h"

namespace keel::formats {
namespace {

using enum LayerKind;
using Scheme = QuantizationScheme;

constexpr std::int64_t blockColumns = Int4Group::size;

std::string lowered(std::string_view text) {
    std::string lower{text};
    for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    return lower;
}

void refuseIfSet(const JsonValue& section, std::initializer_list<const char*> keys) {
    for (const char* const key : keys) {
        if (section[key].isTruthy()) section[key].unsupported();
    }
}

std::vector<JsonValue> listed(const JsonValue& list) {
    return list.exists() ? list.elements() : std::vector<JsonValue>{};
}

/// As Python's re.match, it need only match the start of a name.
void addPattern(LayerSet& layers, std::string_view pattern, const JsonValue& place) try {
    if (std::ssize(layers.patterns) == maxCount) place.fail(formatted("is past the limit of {} patterns", maxCount));
    layers.patterns.emplace_back(formatted(R"(\A(?:{}))", pattern));
} catch (const std::invalid_argument& error) {
    place.fail(formatted("is not a pattern that Keel can follow: {}", error.what()));
}

/// An entry of modules_to_not_convert is a part of a name, or else a pattern for a module and all within it.
Scheme::Rule leftAlone(const JsonValue& config) {
    Scheme::Rule rule;
    for (const char* const key : {"modules_to_not_convert", "ignored_layers"}) {
        for (const JsonValue& entry : listed(config.optional(key))) {
            std::string_view part = entry.text();
            if (part.find_first_of(R"(*+?[(\|^$)") != std::string_view::npos) {
                // Some are written as a shell's, and start with a star.
                addPattern(rule.layers,
                           formatted(R"((?:{}{})(?:(?<=\.)|\.|\z))", part.starts_with('*') ? "." : "", part), entry);
                continue;
            }
            if (part.starts_with('.')) part.remove_prefix(1);
            if (part.ends_with('.')) part.remove_suffix(1);
            rule.layers.parts.emplace(part);
        }
    }
    // GPTQModel writes these for every method.
    if (const JsonValue dynamic = config["dynamic"]; dynamic.isObject()) {
        for (const auto& [pattern, own] : dynamic.members()) {
            if (pattern.starts_with("-:")) addPattern(rule.layers, pattern.substr(2), own);
        }
    }
    return rule;
}

void requireFourBits(const JsonValue& bits) {
    if (bits.integer(1, 64, 4) != 4) bits.unsupported("it has integers of 4 bits");
}

/// A group of several blocks is held as its scale repeated.
MatrixEncoding int4Groups(Packing packing, const JsonValue& groupSize, std::optional<std::int64_t> usual) {
    const std::int64_t size = groupSize.integer(-1, maxWidth, usual);
    if (size != -1 && size != 32 && size != 64 && (size == 0 || size % blockColumns != 0))
        groupSize.unsupported("it has groups of 32, of 64, of any multiple of 128, and of a whole row");
    using enum Quantization;
    return {packing, size == 32 ? Int4Group32 : size == 64 ? Int4Group64 : Int4, std::max<std::int64_t>(size, 0)};
}

MatrixEncoding fp8Blocks(const JsonValue& block) {
    const std::vector<JsonValue> sides = block.elements();
    if (sides.size() != 2) block.expected("a height and a width");
    const std::int64_t width = sides[1].integer(1, maxWidth);
    if (width % blockColumns != 0) block.unsupported("it has blocks whose width is a multiple of 128");
    return {Packing::Fp8, Quantization::Fp8Block, width, sides[0].integer(1, maxWidth)};
}

constexpr MatrixEncoding fp8Rows{.blockRows = 0};

Scheme readFp8(const JsonValue& config) {
    if (config.optional("fmt").text("e4m3") != "e4m3") config["fmt"].unsupported("it has e4m3");
    if (config.optional("expert_dtype").text("fp8") != "fp8") config["expert_dtype"].unsupported("it has fp8");
    const JsonValue block = config.optional("weight_block_size");
    return {.rules = {leftAlone(config)},
            .usual = block.exists() ? fp8Blocks(block) : fp8Rows,
            .reach = {InBlock, Experts, Other}};
}

Scheme readMxfp4(const JsonValue& config) {
    return {.rules = {leftAlone(config)},
            .usual = MatrixEncoding{Packing::Mxfp4Blocks, Quantization::Mxfp4, 32},
            .reach = {Experts}};
}

Scheme readAwq(const JsonValue& config) {
    requireFourBits(config.optional("bits").orElse(config.optional("w_bit")));
    const JsonValue version = config.optional("version").orElse(config.optional("format"));
    if (lowered(version.text("gemm")) != "gemm") version.unsupported("it has gemm");
    if (config.optional("backend").text("") == "llm-awq") config["backend"].unsupported("it has AutoAWQ's gemm");
    if (!config.optional("zero_point").boolean(true)) config["zero_point"].unsupported();
    MatrixEncoding encoding =
        int4Groups(Packing::Awq, config.optional("group_size").orElse(config.optional("q_group_size")), 128);
    encoding.needsZeros = true;
    return {.rules = {leftAlone(config)}, .usual = encoding, .reach = {InBlock, Experts}};
}

/// Some layers may have settings of their own.
MatrixEncoding gptqEncoding(const JsonValue& own, const JsonValue& config) {
    const auto setting = [&](const char* key) { return own.optional(key).orElse(config.optional(key)); };
    requireFourBits(setting("bits"));
    refuseIfSet(own, {"is_marlin_format", "adapter", "rotation"});
    if (setting("pack_dtype").text("int32") != "int32") setting("pack_dtype").unsupported("it has int32");
    const JsonValue format = setting("checkpoint_format").orElse(setting("format"));
    const Packing packing =
        choose(format, "gptq", Choices<Packing, 2>{{{"gptq", Packing::Gptq}, {"gptq_v2", Packing::GptqV2}}});
    MatrixEncoding encoding = int4Groups(packing, setting("group_size"), 128);
    encoding.needsZeros = true;
    encoding.isReordered =
        encoding.groupSize > 0 && setting("desc_act").boolean(false) && !setting("static_groups").boolean(false);
    return encoding;
}

Scheme readGptq(const JsonValue& config) {
    Scheme scheme{.rules = {leftAlone(config)}, .usual = gptqEncoding(config, config), .reach = {InBlock, Experts}};
    if (config["lm_head"].isTruthy()) scheme.reach.insert(Head);
    if (const JsonValue dynamic = config.optional("dynamic"); dynamic.exists()) {
        for (const auto& [pattern, own] : dynamic.members()) {
            if (pattern.starts_with("-:")) continue;
            const MatrixEncoding encoding = gptqEncoding(own, config);
            auto rule = std::ranges::find(scheme.rules, encoding, &Scheme::Rule::encoding);
            if (rule == scheme.rules.end()) rule = scheme.rules.insert(rule, {.encoding = encoding});
            addPattern(rule->layers, pattern.substr(pattern.starts_with("+:") ? 2 : 0), own);
        }
    }
    if (const JsonValue only = config.optional("modules_in_block_to_quantize"); only.isTruthy()) {
        Scheme::Rule& rule = scheme.rules.emplace_back(LayerSet{}, scheme.usual);
        for (const JsonValue& group : only.elements()) {
            for (const JsonValue& name : group.isArray() ? group.elements() : std::vector{group})
                rule.layers.parts.emplace(name.text());
        }
        rule.layers.parts.emplace("lm_head");  // Another setting decides that.
        addPattern(scheme.rules.emplace_back().layers, ".", only);
    }
    return scheme;
}

MatrixEncoding compressedIntegers(const JsonValue& weights, std::string_view strategy) {
    requireFourBits(weights["num_bits"]);
    if (strategy != "group" && strategy != "channel") weights["strategy"].unsupported("it has group and channel");
    MatrixEncoding encoding = int4Groups(Packing::CompressedInt4, weights.optional("group_size"),
                                         strategy == "channel" ? std::optional{-1} : std::nullopt);
    encoding.needsZeros = !weights.optional("symmetric").boolean(true);
    if (const JsonValue order = weights["actorder"]; order.isText()) {
        const Choices<bool, 4> orders{{{"group", true}, {"dynamic", true}, {"weight", false}, {"static", false}}};
        encoding.isReordered = choose(order, {}, orders);
    } else {
        encoding.isReordered = order.isTruthy();
    }
    return encoding;
}

MatrixEncoding compressedFloats(const JsonValue& weights, std::string_view strategy) {
    if (!weights.optional("symmetric").boolean(true)) weights["symmetric"].unsupported();
    const std::int64_t bits = weights["num_bits"].integer(1, 64);
    const std::int64_t group = weights.optional("group_size").integer(-1, maxWidth, -1);
    if (bits == 4) {
        // Early folders call NVFP4's strategy "group" too.
        if (strategy.ends_with("group") && group == 16) return {Packing::CompressedFp4, Quantization::Nvfp4, group};
        if (strategy == "group" && group == 32) return {Packing::CompressedFp4, Quantization::Mxfp4, group};
        weights["group_size"].unsupported("for floats of 4 bits it has NVFP4's groups of 16 and MXFP4's of 32");
    }
    if (bits != 8) weights["num_bits"].unsupported("it has floats of 8 bits and of 4");
    if (strategy == "block") return fp8Blocks(weights["block_structure"]);
    if (strategy != "tensor" && strategy != "channel")
        weights["strategy"].unsupported("for FP8 it has tensor, channel and block");
    return fp8Rows;
}

MatrixEncoding compressedEncoding(const JsonValue& weights, const JsonValue& format) {
    refuseIfSet(weights, {"dynamic"});
    const std::int64_t group = weights.optional("group_size").integer(-1, maxWidth, 0);
    const std::string strategy = lowered(weights.optional("strategy")
                                             .text(group > 0   ? "group"
                                                   : group < 0 ? "channel"
                                                               : "tensor"));
    const bool isInteger = choose(weights["type"], "int", Choices<bool, 2>{{{"int", true}, {"float", false}}});
    const MatrixEncoding encoding = (isInteger ? compressedIntegers : compressedFloats)(weights, strategy);

    const std::string_view usual = isInteger                                ? "pack-quantized"
                                   : encoding.format == Quantization::Nvfp4 ? "nvfp4-pack-quantized"
                                   : encoding.format == Quantization::Mxfp4 ? "mxfp4-pack-quantized"
                                                                            : "float-quantized";
    const std::string_view name = format.text(usual);
    if (name != usual && name != "mixed-precision" && (name != "naive-quantized" || encoding.packing != Packing::Fp8))
        format.unsupported(formatted("for these weights it has {}", usual));
    return encoding;
}

void addTarget(LayerSet& layers, const JsonValue& target) {
    if (target.text().starts_with("re:")) return addPattern(layers, target.text().substr(3), target);
    layers.names.emplace(target.text());
}

/// Scales had to be repeated where a width was no multiple of the group, and Keel takes them as one again.
void readRecord(const JsonValue& record, Scheme& scheme) {
    if (record["version"].integer(1, maxCount) != Scheme::recordVersion)
        record["version"].unsupported("a newer Keel wrote this folder");
    using enum Quantization;
    const Choices<Quantization, 4> formats{
        {{"fp8", Fp8}, {"int4", Int4}, {"int4-g64", Int4Group64}, {"int4-g32", Int4Group32}}};
    const QuantizedMatrix wanted{choose(record["weights"], {}, formats)};
    const Packing packing = wanted.isInt4() ? Packing::CompressedInt4 : Packing::Fp8;
    if (!scheme.usual || scheme.usual->packing != packing || scheme.usual->isReordered ||
        scheme.usual->groupSize > (wanted.isInt4() ? wanted.groupSize() : 0)) {
        record["weights"].fail("is not what config_groups describes");
    }
    scheme.usual->format = wanted.format;
    scheme.writtenAs = wanted.format;
}

Scheme readCompressedTensors(const JsonValue& config) {
    refuseIfSet(config, {"transform_config"});
    if (const JsonValue sparse = config.optional("sparsity_config").optional("format"); sparse.text("dense") != "dense")
        sparse.unsupported();
    Scheme scheme{.rules = {{}}, .reach = {InBlock, Experts, Head, Other}};
    for (const JsonValue& name : listed(config.optional("ignore"))) addTarget(scheme.rules.front().layers, name);

    // A layer's own name comes before any pattern, and a pattern before its class.
    std::vector<Scheme::Rule> byPattern;
    for (const auto& [name, group] : config["config_groups"].members()) {
        if (std::ssize(byPattern) == maxCount) group.fail(formatted("is past the limit of {} groups", maxCount));
        if (!group.optional("weights").exists()) continue;
        const MatrixEncoding encoding =
            compressedEncoding(group["weights"], group.optional("format").orElse(config.optional("format")));
        LayerSet layers;
        for (const JsonValue& target : group["targets"].elements()) addTarget(layers, target);
        if (layers.names.erase("Linear") > 0) scheme.usual = encoding;
        scheme.rules.push_back({{.names = std::move(layers.names)}, encoding});
        byPattern.push_back({{.patterns = std::move(layers.patterns)}, encoding});
    }
    scheme.rules.insert(scheme.rules.end(), byPattern.begin(), byPattern.end());
    if (config.optional("keel").exists()) readRecord(config["keel"], scheme);
    return scheme;
}

}  // namespace

bool LayerSet::contains(std::string_view layer) const {
    if (names.contains(layer)) return true;
    for (const std::string_view part : parts) {
        for (std::size_t at = layer.find(part); at != std::string_view::npos; at = layer.find(part, at + 1)) {
            const std::size_t end = at + part.size();
            if ((at == 0 || layer[at - 1] == '.') && (end == layer.size() || layer[end] == '.')) return true;
        }
    }
    bool matches = false;
    for (const Regex& pattern : patterns)
        pattern.forEachMatch(layer, [&](std::size_t, std::size_t) { matches = true; });
    return matches;
}

QuantizationScheme QuantizationScheme::read(const JsonValue& config) {
    if (!config.isObject() || !config["quant_method"].exists()) config.unsupported("it names no quant_method");
    const Choices<Scheme (*)(const JsonValue&), 6> readers{{{"awq", readAwq},
                                                            {"compressed-tensors", readCompressedTensors},
                                                            {"fbgemm_fp8", readFp8},
                                                            {"fp8", readFp8},
                                                            {"gptq", readGptq},
                                                            {"mxfp4", readMxfp4}}};
    Scheme scheme = choose(config["quant_method"], {}, readers)(config);
    scheme.method = config["quant_method"].text();
    return scheme;
}

std::optional<MatrixEncoding> QuantizationScheme::encodingOf(std::span<const std::string> names, LayerKind kind) const {
    // No rule takes a method further: some GPTQ folders have settings for a head that they leave alone.
    if (!reach.contains(kind)) return std::nullopt;
    for (const Rule& rule : rules) {
        if (std::ranges::any_of(names, [&](const std::string& name) { return rule.layers.contains(name); }))
            return rule.encoding;
    }
    return usual;
}

std::optional<MatrixEncoding> QuantizationScheme::encodingOfQuantized(const std::string& layer) const {
    std::optional<MatrixEncoding> only = usual;
    for (const Rule& rule : rules) {
        if (!rule.encoding) continue;
        if (rule.layers.contains(layer)) return rule.encoding;
        if (!only) only = rule.encoding;
    }
    const auto agrees = [&](const Rule& rule) { return !rule.encoding || rule.encoding == only; };
    return usual || std::ranges::all_of(rules, agrees) ? only : std::nullopt;
}

}  // namespace keel::formats
