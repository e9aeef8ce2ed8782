// Each scenario runs with its first request to the system failing, then its second, and so on until none fails.

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/Tokenizer/Regex.h"
#include "Pipeline/Codecs/Image.h"
#include "Support/Checks.h"
#include "Support/Faults.h"
#include "Support/Files.h"

import Keel.Test.Batches;
import Keel.Test.Sweep;

using namespace keel;
using namespace keel::test;

namespace {

using Numbers = std::vector<double>;

std::filesystem::path folderOf(const std::string& name) {
    return sourcePath("Tests/Data/Models/" + name);
}

template <class List>
Numbers numbersOf(const List& list) {
    return {list.begin(), list.end()};
}

/// Fails each `new` of one call in turn. The same model must then give another call's right answer, or refuse.
template <class Model, class Options, class Call>
void sweepRetries(const std::string& name, const Options& options, const Call& call) {
    CpuExecutionContext context{Cpu::id, 1};
    std::optional<Model> model{std::in_place, context, folderOf(name), options};
    const Numbers expected = call(*model, false);
    std::int64_t failing = 0;
    for (bool struck = true; struck; ++failing) {
        CAPTURE(failing);
        try {
            const FaultAt fault{failing, false, Fault::New};
            call(*model, true);
            struck = fault.hasStruck();
        } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next call is the test.
        }
        try {
            const Numbers found = call(*model, false);
            CHECK(found == expected);
        } catch (const std::logic_error& error) {
            CHECK_THAT(error.what(), Catch::Matchers::ContainsSubstring("after the host ran out of memory"));
            model.emplace(context, folderOf(name), options);
        }
    }
    CHECK(failing > 10);
}

}  // namespace

TEMPLATE_TEST_CASE("The sweeps see what Keel holds, and can refuse it", "[sweep]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::int64_t before = liveResources();
    const Buffer onDevice = context->allocate(1);
    const Buffer onHost = context->allocate(1, MemoryKind::Host);
    const SafeTensors weights{folderOf("mistral")};
    const auto fence = context->makeFence();
    CHECK(liveResources() - before == (TestType::id.type == DeviceType::Cuda ? 4 : 3));

    const FaultAt fault{0, true};
    std::array<std::byte, 2> bytes{};
    CHECK_THROWS_AS(context->allocate(1, MemoryKind::Pinned), OutOfMemory);
    CHECK_REFUSED(weights.read("lm_head.weight", 0, bytes), std::runtime_error, "Input/output error");
    CHECK_REFUSED(SafeTensors{folderOf("mistral")}, std::runtime_error, "Too many open files");
}

TEMPLATE_TEST_CASE("Any failure in loading and generating is survived", "[sweep]", Cpu, Cuda) {
    sweep(TestType::id, [](IExecutionContext& context) {
        Generator generator{
            context, folderOf("mistral"), {.context = 32, .chunk = 8, .quantization = Quantization::Int4}};
        return numbersOf(generator.generate({.prompt = std::vector(11, 5), .maxTokens = 4}).ids);
    });
}

TEMPLATE_TEST_CASE("Any failure in loading and running an encoder is survived", "[sweep]", Cpu, Cuda) {
    sweep(TestType::id, [](IExecutionContext& context) {
        TextEncoder encoder{context, folderOf("bert-classifier"), {.context = 16, .chunk = 16}};
        return numbersOf(encoder.classify(std::vector<std::string>{"a boat"}).at(0).logits);
    });
}

TEMPLATE_TEST_CASE("Any failure in binding, recording and profiling a network is survived", "[sweep]", Cpu, Cuda) {
    sweep(TestType::id, [](IExecutionContext& context) {
        Graph graph{context.getSpec()};
        graph.output("y", linear(graph.input("x", DType::F32, {16, 8}), "fc", {.features = 32}));
        context.seed(1);
        Network network{context, Plan{graph}, RandomWeights{}};
        const Buffer mine = context.allocate(network.view("x").bytes());
        network.bind("x", mine.data());
        network.write("x", std::vector(std::size_t{16} * 8, 1.0F));
        network.run();
        network.profile();
        return numbersOf(network.read<float>("y"));
    });
}

TEMPLATE_TEST_CASE("Any failure in a pipeline is survived", "[sweep]", Cpu, Cuda) {
    sweep(TestType::id, [](IExecutionContext& context) {
        const bool onGpu = context.getDeviceId().type == DeviceType::Cuda;
        PipelineGraph graph;
        const auto [files, labels] =
            graph.add<2>("readers__File", {}, {{"file_root", sourcePath("Tests/Data/Dali/file_reader/data").string()}});
        const Edge images = graph.add("decoders__Image", {files});
        graph.output(graph.add("Resize", {images}, {{"size", {5, 6}}, {"device", onGpu ? "gpu" : "cpu"}}));
        Pipeline pipeline{graph, {.batchSize = 2, .threads = 2, .device = context.getDeviceId()}};
        pipeline.prefetch();
        fetch(pipeline);
        return fetch(pipeline).at(0).values();
    });
}

TEST_CASE("Any failure in classifying an image is survived", "[sweep]") {
    sweep(Cpu::id, [](IExecutionContext& context) {
        ImageClassifier classifier{context, folderOf("vit"), {.model = {.batch = 1}, .threads = 2}};
        return numbersOf(classifier.classify(std::vector(3, sourcePath("Tests/Data/Vision/wide.jpg"))).at(2).logits);
    });
}

TEST_CASE("A model that met a full heap gives no wrong answer afterwards", "[sweep]") {
    sweepRetries<Generator>("llama", GeneratorOptions{.context = 16, .chunk = 4}, [](Generator& model, bool isFirst) {
        return numbersOf(model.generate({.prompt = {isFirst ? 3 : 5, 7}, .maxTokens = 3}).ids);
    });
    sweepRetries<TextEncoder>(
        "bert", TextEncoderOptions{.context = 16, .chunk = 16}, [](TextEncoder& model, bool isFirst) {
            return numbersOf(
                model.embed(std::vector<std::string>(isFirst ? 2 : 1, isFirst ? "a boat" : "the keel")).at(0));
        });
    const std::vector first(2, sourcePath("Tests/Data/Vision/wide.jpg"));
    const std::vector second(1, sourcePath("Tests/Data/Vision/tall.png"));
    sweepRetries<ImageClassifier>("vit", ImageClassifierOptions{.model = {.batch = 2}, .threads = 1},
                                  [&](ImageClassifier& model, bool isFirst) {
                                      return numbersOf(model.classify(isFirst ? first : second).at(0).logits);
                                  });
}

TEST_CASE("A full heap is survived in loading and using a tokenizer", "[sweep]") {
    const TemporaryFolder listed;
    writeFile(listed / "vocab.txt", "[UNK]\n[CLS]\n[SEP]\na\nboat\n##s\n");
    writeFile(listed / "tokenizer_config.json",
              R"({"mask_token": {"content": "replaced"}, "mask_token": {"content": "<m>", "lstrip": true}})");
    const std::string name = GENERATE("", "bert", "llama2", "qwen2");
    const std::filesystem::path folder = name.empty() ? listed.path() : sourcePath("Tests/Data/Tokenizers/" + name);
    const auto roundTrip = [&](IExecutionContext&) {
        const Tokenizer tokenizer{folder};
        return numbersOf(tokenizer.decode(tokenizer.encode("A café's boats <m>")));
    };
    sweepHeap(roundTrip, GENERATE(false, true));
}

TEST_CASE("A full heap is survived in converting a tokenizer's older files", "[sweep]") {
    const TemporaryFolder folder{sourcePath("Tests/Data/Tokenizers/Folders")};
    std::filesystem::rename(folder / "llama.model", folder / "tokenizer.model");
    const std::string name = GENERATE("GPT2Tokenizer", "LlamaTokenizer", "TokenizersBackend");
    writeFile(folder / "tokenizer_config.json", R"({"tokenizer_class": ")" + name + R"("})");
    const auto roundTrip = [&](IExecutionContext&) {
        const Tokenizer tokenizer{folder.path()};
        return numbersOf(tokenizer.decode(tokenizer.encode("A café's boats")));
    };
    sweepHeap(roundTrip, GENERATE(false, true));
}

TEST_CASE("A full heap is survived in saving weights, and leaves no stray file", "[sweep]") {
    const TemporaryFolder folder;
    const SafeTensors weights{folderOf("mistral")};
    const std::filesystem::path path = folder / "model.safetensors";
    const auto save = [&](IExecutionContext&) {
        SafeTensors::write(path, weights);
        return Numbers{static_cast<double>(file_size(path))};
    };
    sweepHeap(save, GENERATE(false, true));
    CHECK(std::distance(std::filesystem::directory_iterator{folder.path()}, {}) == 1);
}

TEST_CASE("A full heap is survived in storing a pipeline and its checkpoint", "[sweep]") {
    const auto resume = [](IExecutionContext&) {
        PipelineGraph graph;
        graph.output(graph.add("random__Uniform", {}, {{"shape", {2, 3}}, {"values", std::vector(2000, 0.5F)}}));
        const auto stored = parsePipeline(serializePipeline(graph, {.batchSize = 2, .threads = 1, .seed = 7}));
        Pipeline first{stored.graph, stored.options};
        first.prefetch();
        fetch(first);
        Pipeline second{stored.graph, stored.options};
        second.restore(first.checkpoint(std::string(2000, 'u')));
        second.prefetch();
        return fetch(second).at(0).values();
    };
    sweepHeap(resume, GENERATE(false, true));
}

TEST_CASE("A C library that lacks memory does not blame the image or the pattern", "[sweep]") {
    if (KEEL_IS_SANITIZED) SKIP("a sanitizer has taken over malloc");
    const std::string name = GENERATE("", "wide.jpg", "tall.png");
    const std::string file = name.empty() ? "" : readFile(sourcePath("Tests/Data/Vision/" + name));
    const auto work = [&] {
        if (name.empty()) return numbersOf(formats::Regex{R"((?:\p{L}|')+|\s+)"}.replaceAll({"café's 1"}, "_").text);
        const image::Bytes bytes{reinterpret_cast<const std::uint8_t*>(file.data()), file.size()};
        const image::Header header = image::readHeader(bytes);
        std::vector<std::uint8_t> pixels(header.height * header.width * 3);
        image::decode(bytes, {}, pixels.data());
        return numbersOf(pixels);
    };
    const Numbers expected = work();
    const bool lasts = GENERATE(false, true);
    std::int64_t call = 0;
    for (bool struck = true; struck; ++call) {
        CAPTURE(name, call, lasts);
        Numbers found;
        try {
            const FaultAt fault{call, lasts, Fault::Malloc};
            found = work();
            struck = fault.hasStruck();
        } catch (const std::bad_alloc&) {
            found = work();
        }
        CHECK(found == expected);
    }
    CHECK(call > 10);
}
