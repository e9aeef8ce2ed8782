// Models through keel.h, against what transformers gave.

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "CApi/Handles.h"
#include "Support/Files.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;
using nlohmann::json;

struct TinyModel {
    std::string folder = sourcePath("Models/keel-tiny");
    json expected = json::parse(readFile(sourcePath("Tests/Data/Models/Learnt/keel-tiny.json")));
    Ids prompt = expected["promptIds"];
    Ids greedy = expected["greedy"];
    Handle<KeelTokenizer, keelTokenizerDestroy> tokenizer;
    Handle<KeelModel, keelModelDestroy> model;
    KeelStopReason reason = -1;

    explicit TinyModel(DeviceId device = Cpu::id, std::int64_t context = 0) {
        contextOn(device);
        const KeelModelOptions options{.size = sizeof options, .weights = "fp32", .context = context};
        REQUIRE_OK(keelTokenizerLoad(folder.c_str(), tokenizer.reset()));
        REQUIRE_OK(keelModelLoad(folder.c_str(), toString(device).c_str(), &options, model.reset()));
    }

    Ids generate(std::size_t tokens, KeelGenerateOptions options = {}) {
        options.size = sizeof options;
        Returned<std::int32_t> ids;
        REQUIRE_OK(
            keelModelGenerate(model, prompt.data(), prompt.size(), tokens, &options, &ids.data, &ids.size, &reason));
        return ids.list();
    }

    Ids encode(const std::string& text, KeelFlags flags = 0) const {
        Returned<std::int32_t> ids;
        REQUIRE_OK(keelTokenizerEncode(tokenizer, text.data(), text.size(), flags, &ids.data, &ids.size));
        return ids.list();
    }

    std::string decode(const Ids& ids, KeelFlags flags = 0) const {
        Returned<char> text;
        REQUIRE_OK(keelTokenizerDecode(tokenizer, ids.data(), ids.size(), flags, &text.data, &text.size));
        return text.text();
    }
};

}  // namespace

TEMPLATE_TEST_CASE("keel.h generates and scores as transformers does", "[capi][models]", Cpu, Cuda) {
    TinyModel tiny{TestType::id};
    std::string streamed;
    const auto append = [](void* to, std::int32_t, const char* text, std::size_t size) {
        static_cast<std::string*>(to)->append(text, size);
        return 1;
    };
    CHECK(tiny.generate(32, {.onToken = append, .user = &streamed, .tokenizer = tiny.tokenizer}) == tiny.greedy);
    CHECK(tiny.reason == KEEL_STOP_MAX_TOKENS);
    CHECK(streamed == tiny.expected["greedyText"].get<std::string>());

    const Ids ids = tiny.expected["ids"];
    const std::vector<double> wanted = tiny.expected["logProbs"];
    Returned<float> found;
    REQUIRE_OK(keelModelScore(tiny.model, ids.data(), ids.size(), &found.data, &found.size));
    REQUIRE(found.size == wanted.size());
    for (std::size_t i = 0; i < found.size; ++i) REQUIRE(std::abs(found.data[i] - wanted[i]) < 2e-3);
}

TEST_CASE("keel.h ends a call whose callback destroys the model", "[capi][models]") {
    TinyModel tiny;
    const auto destroy = [](void* owner, std::int32_t, const char*, std::size_t) {
        static_cast<TinyModel*>(owner)->model.reset();
        return 1;
    };
    const KeelGenerateOptions options{.size = sizeof options, .onToken = destroy, .user = &tiny};
    Returned<std::int32_t> ids;
    CHECK_FAILS(keelModelGenerate(tiny.model, tiny.prompt.data(), 2, 8, &options, &ids.data, &ids.size, nullptr),
                KEEL_INVALID_STATE, "destroyed by its own callback");
}

TEST_CASE("keel.h merges an adapter, and says whether a model fits", "[capi][models]") {
    const std::string base = sourcePath("Tests/Data/Models/llama");
    const std::string adapter = sourcePath("Tests/Data/Adapters/plain");
    const json expected = json::parse(readFile(adapter + "/expected.json"));
    const KeelModelOptions options{.size = sizeof options, .adapter = adapter.c_str()};
    Handle<KeelModel, keelModelDestroy> model;
    REQUIRE_OK(keelModelLoad(base.c_str(), "cpu", &options, model.reset()));
    const Ids ids = expected["ids"];
    Returned<float> found;
    REQUIRE_OK(keelModelScore(model, ids.data(), ids.size(), &found.data, &found.size));
    CHECK(std::abs(found.list().back() - expected["values"].back().get<float>()) < 2e-4);

    KeelFootprint bytes = KEEL_INIT(KeelFootprint);
    REQUIRE_OK(keelModelFootprint(base.c_str(), "a100", &options, &bytes));
    CHECK(bytes.fits == 1);
    CHECK(bytes.capacity == std::size_t{80} << 30);
    CHECK(bytes.driver > std::size_t{512} << 20);
}

TEST_CASE("keel.h streams text that ends in byte tokens, however the sequence ends", "[capi][models]") {
    // The third token and the last are spelt as bytes, which a decoder holds back until it sees what follows.
    json description{{"model", {{"type", "BPE"}, {"merges", json::array()}}}, {"decoder", {{"type", "ByteFallback"}}}};
    constexpr int vocabulary = 2048;
    for (int id = 0; id < vocabulary; ++id) description["model"]["vocab"]["t" + std::to_string(id)] = id;
    TinyModel tiny{Cpu::id, 40};
    const Ids whole = tiny.generate(100);
    REQUIRE(tiny.reason == KEEL_STOP_CONTEXT_FULL);
    for (const auto& [id, spelling] : {std::pair{whole[2], "<0x41>"}, {whole.back(), "<0x42>"}}) {
        description["model"]["vocab"].erase("t" + std::to_string(id));
        description["model"]["vocab"][spelling] = id;
    }
    const TemporaryFolder folder;
    writeFile(folder / "tokenizer.json", description.dump());
    REQUIRE_OK(keelTokenizerLoad(folder.path().c_str(), tiny.tokenizer.reset()));

    const auto check = [&](std::size_t tokens, const std::int32_t* stopId, char last) {
        std::string streamed;
        const auto append = [](void* to, std::int32_t, const char* text, std::size_t size) {
            static_cast<std::string*>(to)->append(text, size);
            return 1;
        };
        const Ids ids = tiny.generate(tokens, {.stopIds = stopId,
                                               .stopIdCount = stopId != nullptr ? 1U : 0U,
                                               .onToken = append,
                                               .user = &streamed,
                                               .tokenizer = tiny.tokenizer});
        CHECK(streamed == tiny.decode(ids));
        CHECK(streamed.ends_with(last));
    };
    check(3, nullptr, 'A');
    check(100, &whole[2], 'A');
    check(100, nullptr, 'B');
}

TEST_CASE("keel.h tokenizes as transformers does", "[capi][models]") {
    const TinyModel tiny;
    CHECK(tiny.encode(tiny.expected["text"]) == tiny.expected["ids"].get<Ids>());
    CHECK(tiny.decode(tiny.expected["ids"]) == tiny.expected["text"].get<std::string>());
    CHECK(tiny.encode("", KEEL_NO_SPECIAL_TOKENS).empty());
    CHECK(tiny.decode({0}).empty());
    const std::string special = tiny.decode({0}, KEEL_KEEP_SPECIAL);
    CHECK(tiny.encode(special) == Ids{0});
    CHECK(tiny.encode(special, KEEL_PLAIN_TEXT).size() > 1);

    Returned<std::int32_t> ids;
    CHECK_FAILS(keelTokenizerEncode(tiny.tokenizer, "\xff", 1, 0, &ids.data, &ids.size), KEEL_INVALID_ARGUMENT,
                "UTF-8");
    CHECK_FAILS(keelTokenizerEncode(tiny.tokenizer, "a", 1, 8, &ids.data, &ids.size), KEEL_INVALID_ARGUMENT, "0x8");
}

TEST_CASE("keel.h gives the tokenizers library's offsets", "[capi][models]") {
    const std::string folder = sourcePath("Tests/Data/Tokenizers/xlmr");
    const json expected = json::parse(readFile(folder + "/expected.json")).at(10);
    const std::string text = expected["text"];
    Handle<KeelTokenizer, keelTokenizerDestroy> tokenizer;
    REQUIRE_OK(keelTokenizerLoad(folder.c_str(), tokenizer.reset()));
    Returned<KeelPlacedToken> tokens;
    REQUIRE_OK(keelTokenizerEncodeWithOffsets(tokenizer, text.data(), text.size(), 0, &tokens.data, &tokens.size));
    json ids;
    json places = json::array();
    for (const auto& [id, begin, end, word] : tokens.list()) {
        ids.push_back(id);
        places.insert(places.end(), {begin, end, word});
    }
    CHECK(ids == expected["ids"]);
    CHECK(places == expected["places"]);
}

TEST_CASE("keel.h scores a long text in windows", "[capi][models]") {
    const json expected =
        json::parse(readFile(sourcePath("Tests/Data/Models/Learnt/keel-tiny-windows.json"))).at(GENERATE(0, 2, 3));
    const std::int64_t stride = expected["stride"];
    const TinyModel tiny{Cpu::id, expected["context"]};
    const Ids ids = tiny.expected["ids"];
    const std::vector<double> wanted = expected["logProbs"];
    Returned<float> found;
    const auto scoreWith = [&](std::int64_t apart) {
        return keelModelScoreWithStride(tiny.model, ids.data(), ids.size(), apart, &found.data, &found.size);
    };
    for (const int wrong : {-1, 16}) CHECK_FAILS(scoreWith(wrong), KEEL_INVALID_ARGUMENT, "expected a stride");
    REQUIRE_OK(stride == 8 ? keelModelScore(tiny.model, ids.data(), ids.size(), &found.data, &found.size)
                           : scoreWith(stride));
    REQUIRE(found.size == wanted.size());
    for (std::size_t i = 0; i < found.size; ++i) REQUIRE(std::abs(found.data[i] - wanted[i]) < 2e-4);
}

TEST_CASE("keel.h states the footprint only of a folder that it would load", "[capi][models]") {
    const TemporaryFolder folder{sourcePath("Tests/Data/Models/gpt2")};  // It has no tokenizer, and needs none.
    KeelFootprint found{.size = sizeof found};
    REQUIRE_OK(keelModelFootprint(folder.path().c_str(), "h100", nullptr, &found));
    writeFile(folder / "model.safetensors", readFile(sourcePath("Tests/Data/Models/bert/model.safetensors")));
    CHECK_FAILS(keelModelFootprint(folder.path().c_str(), "h100", nullptr, &found), KEEL_FAILED, "wte.weight");
}

TEST_CASE("keel.h samples repeatably, and says why a sequence stopped", "[capi][models]") {
    TinyModel tiny{Cpu::id, 64};
    const Ids drawn = tiny.generate(16, {.temperature = 1, .seed = 1});
    CHECK(drawn == tiny.generate(16, {.temperature = 1, .seed = 1}));
    CHECK(drawn != tiny.generate(16, {.temperature = 1, .seed = 2}));
    CHECK(tiny.generate(32, {.temperature = 1, .topK = 1}) == tiny.greedy);
    CHECK(tiny.generate(32, {.temperature = 1, .topP = 1e-6F}) == tiny.greedy);

    CHECK(tiny.generate(32, {.stopIds = &tiny.greedy[2], .stopIdCount = 1}).size() == 3);
    CHECK(tiny.reason == KEEL_STOP_TOKEN);
    CHECK(tiny.generate(32, {.onToken = [](void*, std::int32_t, const char*, std::size_t) { return 0; }}).size() == 1);
    CHECK(tiny.reason == KEEL_STOP_CALLBACK);
    tiny.generate(SIZE_MAX);
    CHECK(tiny.reason == KEEL_STOP_CONTEXT_FULL);
}

TEST_CASE("A model's failures through keel.h leave it usable", "[capi][models]") {
    TinyModel tiny;
    Returned<std::int32_t> ids;
    const auto generate = [&](std::int32_t id, const KeelGenerateOptions* options) {
        return keelModelGenerate(tiny.model, &id, 1, 4, options, &ids.data, &ids.size, nullptr);
    };
    const KeelGenerateOptions throwing{
        .size = sizeof throwing, .onToken = [](void*, std::int32_t, const char*, std::size_t) -> int { throw 1; }};
    CHECK_FAILS(generate(2048, nullptr), KEEL_INVALID_ARGUMENT, "outside the vocabulary");
    CHECK_FAILS(generate(1, &throwing), KEEL_FAILED, "callback");
    CHECK(tiny.generate(32) == tiny.greedy);

    CHECK_FAILS(keelModelLoad("absent/model", "cpu", nullptr, tiny.model.reset()), KEEL_FAILED, "absent/model");
    CHECK_FAILS(keelModelLoad(tiny.folder.c_str(), "tpu", nullptr, tiny.model.reset()), KEEL_INVALID_ARGUMENT, "'tpu'");
}

TEST_CASE("keel.h plans an FP8 cache and a draft model", "[capi][models]") {
    const std::string folder = sourcePath("Models/keel-tiny");
    KeelModelOptions options{.size = sizeof options, .cache = "fp8", .draft = folder.c_str(), .speculativeTokens = 3};
    KeelFootprint found = KEEL_INIT(KeelFootprint);
    REQUIRE_OK(keelModelFootprint(folder.c_str(), "h100", &options, &found));
    const GeneratorOptions same{
        .cacheQuantization = Quantization::Fp8, .speculativeTokens = 3, .draft = DraftModel{folder}};
    CHECK(found.total == Generator::footprint(DeviceSpec::named("h100"), ModelConfig::read(folder), same).total());

    CHECK_FAILS(keelModelFootprint(sourcePath("Tests/Data/Models/bert").c_str(), "h100", &options, &found),
                KEEL_INVALID_ARGUMENT, "only a language model has");
    options.cache = "int4";
    CHECK_FAILS(keelModelFootprint(folder.c_str(), "h100", &options, &found), KEEL_INVALID_ARGUMENT, "expected fp8");
}

TEST_CASE("keel.h plans snapshots, and none for -1", "[capi][models]") {
    const std::string folder = sourcePath("Tests/Data/Models/qwen3.5");
    KeelModelOptions options{.size = sizeof options};
    KeelFootprint found = KEEL_INIT(KeelFootprint);
    for (const auto& [given, meant] : {std::pair{0, 9}, {-1, 0}, {3, 3}}) {
        options.snapshots = given;
        REQUIRE_OK(keelModelFootprint(folder.c_str(), "h100", &options, &found));
        CHECK(found.state ==
              Generator::footprint(DeviceSpec::named("h100"), ModelConfig::read(folder), {.snapshots = meant}).state);
    }
    options.snapshots = -2;
    CHECK_FAILS(keelModelFootprint(folder.c_str(), "h100", &options, &found), KEEL_INVALID_ARGUMENT, "-1 for none");
}

TEST_CASE("keel.h gives a footprint for a card that is not here, from the configuration alone", "[capi][models]") {
    const TemporaryFolder folder;
    writeFile(folder / "config.json", readFile(sourcePath("Models/keel-tiny/config.json")));
    const KeelModelOptions options{.size = sizeof options, .context = 128, .sequences = 3, .chunk = 32};
    KeelFootprint found = KEEL_INIT(KeelFootprint);
    REQUIRE_OK(keelModelFootprint(folder.path().c_str(), "h100", &options, &found));

    const Footprint wanted = Generator::footprint(DeviceSpec::named("h100"), ModelConfig::read(folder.path()),
                                                  {.context = 128, .sequences = 3, .chunk = 32});
    CHECK(std::vector{found.weights, found.state, found.activations, found.scratch, found.workspace} ==
          std::vector{wanted.weights, wanted.state, wanted.activations, wanted.scratch, wanted.workspace});
    CHECK(std::vector{found.total, found.peak, found.pinned} ==
          std::vector{wanted.total(), wanted.peak(), wanted.pinned});

    REQUIRE_OK(keelModelFootprint(folder.path().c_str(), "cpu", nullptr, &found));
    CHECK(found.workspace == describeDevice(Cpu::id).workspaceBytes);
    KeelModelOptions threaded{.size = sizeof threaded, .threads = 5};
    REQUIRE_OK(keelModelFootprint(folder.path().c_str(), "cpu", &threaded, &found));
    CHECK(found.workspace == 5 << 20);
    threaded.threads = -1;
    CHECK_FAILS(keelModelFootprint(folder.path().c_str(), "cpu", &threaded, &found), KEEL_INVALID_ARGUMENT, "threads");
    CHECK_FAILS(keelModelFootprint(folder.path().c_str(), "abacus", nullptr, &found), KEEL_INVALID_ARGUMENT, "h100");
}

TEST_CASE("A model is quantized through keel.h, unless its callback stops that", "[capi][models]") {
    const TemporaryFolder folder;
    const std::string original = sourcePath("Models/keel-tiny");
    const std::string output = folder / "small";
    const auto stop = [](void*, std::size_t done, std::size_t total) { return done < total / 2 ? 1 : 0; };
    CHECK_FAILS(keelModelQuantize(original.c_str(), "fp8", output.c_str(), stop, nullptr), KEEL_FAILED, "was stopped");
    CHECK_FAILS(keelModelQuantize(original.c_str(), "bf16", output.c_str(), nullptr, nullptr), KEEL_INVALID_ARGUMENT,
                "fp8, int4");
    REQUIRE_OK(keelModelQuantize(original.c_str(), "fp8", output.c_str(), nullptr, nullptr));
    CHECK(ModelConfig::read(output).storedQuantization() == "compressed-tensors");
}
