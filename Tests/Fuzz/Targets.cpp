// The parsers, for libFuzzer. KEEL_FUZZ names one. It may refuse an input, but only as its contract says.

#include <simdutf.h>

#include <zlib.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "QuantizedTargets.h"
#include "Refusable.h"
#include "ReplyTargets.h"
#include "Support/Files.h"
#include "TrainingTargets.h"

import Keel;

using namespace keel;
using namespace keel::test;

namespace {

constexpr std::size_t memoryCap = std::size_t{64} << 20;

/// A folder that holds these bytes under this name.
const std::filesystem::path& folderWith(const char* name, std::string_view bytes) {
    static const TemporaryFolder folder;
    writeFile(folder / name, bytes);
    return folder.path();
}

void readWeights(std::string_view bytes) {
    const SafeTensors weights{folderWith("model.safetensors", bytes)};
    for (const std::string& name : weights.names()) {
        const StoredTensor stored = weights.describe(name);
        std::vector<std::byte> data(stored.shape.elements() * sizeOf(stored.type));
        weights.read(name, 0, data);
    }
}

void readConfig(std::string_view bytes) {
    const std::filesystem::path& folder = folderWith("config.json", bytes);
    const ModelConfig model = ModelConfig::read(folder);
    readSamplingDefaults(folder);
    if (model.layers > 3) return;  // More would only take longer to plan.
    const DeviceSpec card = DeviceSpec::named("h100");
    if (model.isDecoder()) Generator::footprint(card, model, {.chunk = 8});
    if (model.spec().textEncoder) TextEncoder::footprint(card, model, {.context = 1, .chunk = 16});
    if (model.spec().imageEncoder) ImageEncoder::footprint(card, model, {.batch = 1});
}

void useTokenizer(const std::filesystem::path& folder) {
    constexpr std::string_view text = "\x01 \uFB01½ It's 1,250 naïve\tKEELS<s>\n\n長崎 ⛵ [SEP] e\u0301 ";
    const Tokenizer tokenizer{folder};
    tokenizer.decode(tokenizer.encode(text));
    tokenizer.encodeWithOffsets(text);
    tokenizer.decode(std::vector{0, 1, 2, 3, 200, -1});
    tokenizer.encodePair(text, "a", {.truncateTo = 9});
}

void readTokenizer(std::string_view bytes) {
    useTokenizer(folderWith("tokenizer.json", bytes));
}

/// The input is the bytes of a Precompiled normalizer's table, which in a tokenizer.json would be hidden in base64.
void readCharacterMap(std::string_view bytes) {
    std::string table(simdutf::base64_length_from_binary(bytes.size()), ' ');
    simdutf::binary_to_base64(bytes.data(), bytes.size(), table.data());
    readTokenizer(R"({"model": {"type": "Unigram", "unk_id": 0, "vocab": [["?", 0], ["e", -1], ["fi", -2]]},
                      "normalizer": {"type": "Precompiled", "precompiled_charsmap": ")" +
                  table + "\"}}");
}

/// transformers converts the file in one way for a class with rules of its own, and in another for the generic class.
void readPieces(std::string_view bytes) {
    folderWith("tokenizer.model", bytes);
    for (const char* const config : {R"({"tokenizer_class": "LlamaTokenizer"})", "{}"}) {
        refusable([&] { useTokenizer(folderWith("tokenizer_config.json", config)); });
    }
}

/// The input is each of a folder's lesser files in turn, beside a sound config.json.
void readLesserFiles(std::string_view bytes) {
    static const TemporaryFolder text{sourcePath("Tests/Data/Models/bert")};
    static const TemporaryFolder images{sourcePath("Tests/Data/Models/vit")};
    static const TemporaryFolder listed;
    static const TemporaryFolder merged;
    static const TemporaryFolder pieces;
    static CpuExecutionContext context{DeviceId::cpu(), 1};
    const auto replacing = [bytes](const std::filesystem::path& file, const auto& read) {
        const std::string sound = exists(file) ? readFile(file) : "{}";
        writeFile(file, bytes);
        refusable(read);
        writeFile(file, sound);
    };

    for (const char* const name : {"modules.json", "1_Pooling/config.json", "sentence_bert_config.json",
                                   "config_sentence_transformers.json", "tokenizer_config.json"}) {
        replacing(text / name, [] { ModelConfig::read(text.path()); });
    }
    static const TemporaryFolder dense{sourcePath("Tests/Data/Models/Text/gemma3-embedder")};
    for (const char* const name : {"modules.json", "2_Dense/config.json"})
        replacing(dense / name, [] { ModelConfig::read(dense.path()); });
    static const TemporaryFolder adapter{sourcePath("Tests/Data/Adapters/new-labels")};
    for (const char* const name : {"adapter_config.json", "adapter_model.safetensors", "config.json"}) {
        replacing(adapter / name,
                  [] { ModelConfig::read({sourcePath("Tests/Data/Models/bert-classifier"), adapter.path()}); });
    }
    static const TemporaryFolder lines;
    replacing(lines / "text", [] {
        for (LineReader reader{lines / "text"}; !reader.read(64).empty();) {
        }
    });
    replacing(text / "generation_config.json", [] { readSamplingDefaults(text.path()); });
    replacing(text / "model.safetensors.index.json", [] { SafeTensors{text / "model.safetensors.index.json"}; });
    replacing(images / "preprocessor_config.json", [] {
        ImageClassifier{context, images.path(), {.model = {.batch = 1}, .threads = 1, .hostBytesCap = memoryCap}};
    });
    static const TemporaryFolder anySize{sourcePath("Tests/Data/Models/resnet")};
    replacing(anySize / "preprocessor_config.json", [] { ModelConfig::read(anySize.path()); });
    writeFile(listed / "vocab.txt", "[UNK]\n[CLS]\n[SEP]\na\n##s\n");
    writeFile(listed / "tokenizer_config.json", "{}");
    for (const char* const name :
         {"vocab.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json"}) {
        replacing(listed / name, [] { useTokenizer(listed.path()); });
    }
    writeFile(merged / "config.json", R"({"model_type": "qwen2"})");
    writeFile(merged / "vocab.json", R"({"a": 0, "s": 1, "as": 2})");
    writeFile(merged / "merges.txt", "a s\n");
    for (const char* const name : {"vocab.json", "merges.txt", "tokenizer_config.json"}) {
        replacing(merged / name, [] { useTokenizer(merged.path()); });
    }
    writeFile(pieces / "tokenizer.model", readFile(sourcePath("Tests/Data/Tokenizers/Folders/plain.model")));
    replacing(pieces / "tokenizer_config.json", [] { useTokenizer(pieces.path()); });
}

/// The input is a template for a sound conversation, and a conversation for a sound template.
void renderChat(std::string_view bytes) {
    static const std::filesystem::path folder = sourcePath("Tests/Data/Chat");
    static const Conversation conversation = Conversation::fromJson(readFile(folder / "variables.json"));
    static const ChatTemplate sound{folder, readFile(folder / "tools.jinja")};
    refusable([&] { ChatTemplate{folder, bytes}.render(conversation); });
    sound.render(Conversation::fromJson(bytes));
}

void runPipeline(std::string_view bytes) {
    auto [graph, options] = parsePipeline(bytes);
    serializePipeline(graph, options);
    if (bytes.find("File") != std::string_view::npos) return;  // A reader would go through this machine's folders.
    options.device = DeviceId::cpu();
    options.threads = 1;
    options.async = false;
    options.hostBytesCap = memoryCap;
    Pipeline pipeline{graph, options};
    std::vector<std::uint8_t> pixels(std::size_t{40} * 56 * 3, 7);
    for (const PipelineInput& input : pipeline.inputs()) {
        pipeline.feed(input.name, {pixels.data(), DType::U8, TensorListShape::uniform(1, {40, 56, 3}), "HWC"});
    }
    pipeline.run();
    pipeline.next();
}

Pipeline smallPipeline(const PipelineGraph& graph) {
    return {graph, {.threads = 1, .device = DeviceId::cpu(), .seed = 1, .async = false, .hostBytesCap = memoryCap}};
}

/// The input takes the place of a real checkpoint's body from the same offset on, and the frame is made to fit: no
/// fuzzer guesses a checksum or a fingerprint.
void restoreCheckpoint(std::string_view bytes) {
    PipelineGraph graph;
    graph.output(graph.add("random__Uniform"));
    Pipeline pipeline = smallPipeline(graph);
    constexpr std::size_t magicBytes = 8;
    constexpr std::size_t sizeOffset = 12;
    static const std::string real = pipeline.checkpoint("user data");

    std::string body = real.substr(sizeOffset + 4, real.size() - sizeOffset - 8);
    if (!bytes.empty()) body = body.substr(0, static_cast<unsigned char>(bytes.front())).append(bytes.substr(1));
    std::string framed = real.substr(0, sizeOffset);
    const auto append = [&](std::size_t word) {
        for (int shift = 0; shift < 32; shift += 8) framed += static_cast<char>(word >> shift);
    };
    append(body.size());
    framed += body;
    append(crc32_z(0, reinterpret_cast<const Bytef*>(framed.data()) + magicBytes, framed.size() - magicBytes));

    pipeline.restore(bytes.starts_with("KEEL") ? bytes : framed);
    pipeline.run();
    pipeline.next();
}

void decodeImage(std::string_view bytes) {
    static Pipeline pipeline = [] {
        PipelineGraph graph;
        const Edge file = graph.input("file");
        graph.output(graph.add("experimental__decoders__ImageCrop", {file}, {{"crop", {2, 3}}}));
        graph.output(graph.add("decoders__Image", {file}, {{"adjust_orientation", true}}));
        graph.output(graph.add("decoders__Image", {file}, {{"as_pillow", true}, {"output_type", 2}}));
        return smallPipeline(graph);
    }();
    std::string file{bytes};
    pipeline.feed("file", {file.data(), DType::U8, TensorListShape::uniform(1, {std::ssize(file)})});
    pipeline.run();
    pipeline.next();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
    static const auto target = [] {
        const std::map<std::string_view, void (*)(std::string_view)> targets{
            {"template", renderChat},    {"safetensors", readWeights},
            {"config", readConfig},      {"tokenizer", readTokenizer},
            {"pipeline", runPipeline},   {"reply", parseReply},
            {"format", compileFormat},   {"checkpoint", restoreCheckpoint},
            {"image", decodeImage},      {"folder", readLesserFiles},
            {"pieces", readPieces},      {"charsmap", readCharacterMap},
            {"examples", readExamples},  {"resume", resumeRun},
            {"quantized", readQuantized}};
        const char* const name = std::getenv("KEEL_FUZZ");
        return targets.at(name != nullptr ? name : "");
    }();
    refusable([&] { target({data, size}); });
    return 0;
}
