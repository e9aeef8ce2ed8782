// Model folders: where they are found, and the shapes in which people have them.

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/Editing.h"
#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test;

namespace keel::test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

/// Clears the variables that place the cache, and puts them back afterwards.
class CleanEnvironment {
public:
    CleanEnvironment() {
        for (const char* name :
             {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME", "SCRATCH"}) {
            const char* const value = std::getenv(name);
            saved_[name] = value != nullptr ? std::optional<std::string>{value} : std::nullopt;
            unsetenv(name);
        }
    }
    CleanEnvironment(const CleanEnvironment&) = delete;
    CleanEnvironment& operator=(const CleanEnvironment&) = delete;
    ~CleanEnvironment() {
        for (const auto& [name, value] : saved_)
            value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
    }

private:
    std::map<std::string, std::optional<std::string>> saved_;
};

fs::path addToCache(const fs::path& repository) {
    fs::create_directories(repository / "refs");
    fs::create_directories(repository / "snapshots/0ld");
    fs::create_directories(repository / "snapshots/abc123");
    writeFile(repository / "refs/main", "abc123\n");
    return repository / "snapshots/abc123";
}

TEST_CASE("Each variable that places the cache overrides the one before", "[formats][folder]") {
    const CleanEnvironment environment;
    const TemporaryFolder home;
    const auto check = [&](const char* variable, const std::string& value, const fs::path& cache) {
        CAPTURE(variable);
        setenv(variable, value.c_str(), 1);
        const fs::path snapshot = addToCache(home / cache / "models--owner--model-1.5b");
        CHECK(findModelFolder("owner/model-1.5b") == snapshot);
    };
    check("HOME", home.path(), ".cache/huggingface/hub");
    check("HF_HOME", "", ".cache/huggingface/hub");
    check("XDG_CACHE_HOME", home / "xdg", "xdg/huggingface/hub");
    check("HF_HOME", "~/hf", "hf/hub");
    check("HUGGINGFACE_HUB_CACHE", home / "older", "older");
    check("HF_HUB_CACHE", home / "newer", "newer");
}

TEST_CASE("The variables that place the cache may refer to others", "[formats][folder]") {
    const CleanEnvironment environment;
    const TemporaryFolder home;
    setenv("HOME", home.path().c_str(), 1);
    setenv("SCRATCH", "disk", 1);
    // As Python's os.path.expandvars gives them.
    const auto [variable, value, cache] = GENERATE(table<std::string, std::string, std::string>({
        {"HF_HOME", "$HOME/$SCRATCH/hf", "disk/hf/hub"},
        {"HF_HOME", "~/${SCRATCH}2", "disk2/hub"},
        {"HF_HUB_CACHE", "${HOME}/$SCRATCH$SCRATCH-$SCRATCH_UNSET/$/${SCRATCH", "diskdisk-$SCRATCH_UNSET/$/${SCRATCH"},
        {"HUGGINGFACE_HUB_CACHE", "~/$SCRATCH", "disk"},
        {"XDG_CACHE_HOME", "$HOME/xdg", "xdg/huggingface/hub"},
    }));
    setenv(variable.c_str(), value.c_str(), 1);
    const fs::path snapshot = addToCache(home / cache / "models--owner--model");
    CHECK(findModelFolder("owner/model") == snapshot);
}

TEST_CASE("A snapshot is found by its revision, or by being the only one", "[formats][folder]") {
    const CleanEnvironment environment;
    const TemporaryFolder cache;
    setenv("HF_HUB_CACHE", cache.path().c_str(), 1);
    const fs::path repository = cache / "models--owner--model";
    const fs::path newer = addToCache(repository);
    const fs::path older = repository / "snapshots/0ld";
    fs::create_directories(repository / "refs/refs/pr");
    writeFile(repository / "refs/refs/pr/1", "0ld");
    writeFile(repository / "refs/v1.0", "0ld");

    for (const std::string revision : {"0ld", "0l", "v1.0", "refs/pr/1"}) {
        CHECK(findModelFolder("owner/model@" + revision) == older);
        CHECK(findModelFolder(repository.string() + "@" + revision) == older);
    }
    CHECK(findModelFolder("owner/model@main") == newer);
    CHECK_THROWS_WITH(findModelFolder("owner/model@v2"), says("hf download owner/model --revision v2"));
    CHECK_THROWS_WITH(findModelFolder(repository.string() + "@v2"), says("has no revision 'v2'"));
    CHECK_THROWS_WITH(findModelFolder("owner/model@../refs/main"), says("no such folder"));

    fs::remove_all(repository / "refs");
    CHECK_THROWS_WITH(findModelFolder("owner/model"), says("name one of owner/model@0ld, owner/model@abc123"));
    fs::remove(older);
    CHECK(findModelFolder("owner/model") == newer);
    CHECK(findModelFolder(repository.string() + "/") == newer);

    const fs::path own = cache / "run@2";
    fs::create_directories(own / "snapshots/1");
    CHECK(findModelFolder(own.string()) == own);
}

TEST_CASE("A model is a folder, or a name in the cache", "[formats][folder]") {
    const CleanEnvironment environment;
    const TemporaryFolder cache;
    setenv("HF_HUB_CACHE", cache.path().c_str(), 1);
    const fs::path snapshot = addToCache(cache / "models--ownerless");
    writeFile(cache / "model.gguf", "");

    CHECK(findModelFolder("ownerless") == snapshot);
    CHECK(findModelFolder(snapshot.string()) == snapshot);
    CHECK(findModelFolder((cache / "models--ownerless").string()) == snapshot);
    CHECK_THROWS_WITH(findModelFolder("owner/absent"), says("hf download owner/absent") && says(cache.path()));
    CHECK_THROWS_WITH(findModelFolder("./absent"), says("./absent: no such folder"));
    CHECK_THROWS_WITH(findModelFolder((cache / "model.gguf").string()), says("is a GGUF file"));
    CHECK_THROWS_WITH(findModelFolder((snapshot / "../../refs/main").string()), says("is not a folder"));
    CHECK_THROWS_WITH(findModelFolder(""), says("empty"));

    fs::remove(snapshot);
    CHECK_THROWS_WITH(findModelFolder("ownerless"), says("hf download ownerless"));
}

/// What a model of any kind makes of one input, having read all its files in the order that the keel program does.
std::vector<float> resultOf(const fs::path& folder) {
    CpuExecutionContext context{Cpu::id, 1};
    const ModelConfig model = ModelConfig::read(folder);
    const std::string text = "The keel is laid first";
    if (model.spec().textEncoder) {
        return TextEncoder{context, folder, {.chunk = 16}}.embed(std::vector{text}).at(0);
    }
    if (model.spec().imageEncoder) {
        ImageClassifier classifier{context, folder, {.model = {.batch = 1}, .threads = 1}};
        return classifier.classify(std::vector{sourcePath("Tests/Data/Vision/wide.jpg")}).at(0).logits;
    }
    std::vector<std::int32_t> ids = Tokenizer{folder}.encode(text);
    for (std::int32_t& id : ids) id %= static_cast<std::int32_t>(model.vocabulary);
    readSamplingDefaults(folder);
    return Generator{context, folder, {.context = 64, .chunk = 16}}.score(ids);
}

/// A copy of a decoder, a BERT or a ViT, with every optional file that Keel reads.
struct Folder : TemporaryFolder {
    explicit Folder(const std::string& name) : TemporaryFolder(sourcePath("Tests/Data/Models/" + name)) {
        fs::remove(*this / "expected.json");
        if (name == "bert") {
            writeFile(*this / "sentence_bert_config.json", R"({"max_seq_length": 16})");
            writeFile(*this / "config_sentence_transformers.json", R"({"default_prompt_name": null})");
        } else if (name == "vit") {
            writeFile(*this / "processor_config.json", R"({"processor_class": null})");
        } else {
            writeFile(*this / "tokenizer.json", readFile(sourcePath("Tests/Data/Tokenizers/plain/tokenizer.json")));
        }
    }

    std::vector<fs::path> files() const {
        std::vector<fs::path> found;
        for (const fs::directory_entry& entry : fs::recursive_directory_iterator{path()}) {
            if (entry.is_regular_file()) found.push_back(entry.path());
        }
        return found;
    }

    void editEachJson(std::string (*edit)(std::string)) const {
        for (const fs::path& file : files()) {
            if (file.extension() == ".json") writeFile(file, edit(readFile(file)));
        }
    }

    void patch(const std::string& file, std::string_view changes) const {
        writeFile(*this / file, patchJson(readFile(*this / file), changes));
    }

    /// Deals the tensors out to two shards.
    void shard() const {
        const SafeTensors whole{weights};
        json index;
        for (const int part : {1, 2}) {
            const std::string file = "model-0000" + std::to_string(part) + "-of-00002.safetensors";
            HostWeights kept{whole};
            for (int turn = part; const std::string& name : whole.names()) {
                if (turn++ % 2 == 0) {
                    index["weight_map"][name] = file;
                } else {
                    kept.remove(name);
                }
            }
            SafeTensors::write(*this / file, kept);
        }
        writeFile(*this / "model.safetensors.index.json", index.dump(2));
        fs::remove(weights);
    }

    /// `edit` changes the header, and returns bytes to put ahead of the data.
    void editWeights(std::string (*edit)(json&), std::size_t headerRemainder = 0) const {
        const std::string file = readFile(weights);
        std::uint64_t length = 0;
        std::memcpy(&length, file.data(), sizeof length);
        json header = json::parse(file.substr(sizeof length, length));
        header.erase("__metadata__");
        const std::string data = edit(header) + file.substr(sizeof length + length);
        std::string text = header.dump();
        while (text.size() % 8 != headerRemainder) text += ' ';
        length = text.size();
        writeFile(weights, std::string{reinterpret_cast<const char*>(&length), sizeof length} + text + data);
    }

    fs::path weights = *this / "model.safetensors";
};

/// Leftovers that no model reads, of which the last leaves every other tensor unaligned.
std::string addLeftovers(json& header) {
    for (json& tensor : header) {
        for (json& offset : tensor["data_offsets"]) offset = offset.get<std::int64_t>() + 11;
    }
    header["embeddings.position_ids"] = {{"dtype", "I64"}, {"shape", {1, 1}}, {"data_offsets", {0, 8}}};
    header["step"] = {{"dtype", "U8"}, {"shape", {3}}, {"data_offsets", {8, 11}}};
    return std::string(11, '\0');
}

TEST_CASE("A folder gives the same result however it was saved", "[formats][folder]") {
    const std::string name = GENERATE("llama-wide-heads", "bert", "vit");
    CAPTURE(name);
    const Folder folder{name};
    const std::vector<float> expected = resultOf(folder.path());
    // The changes add up.
    const auto check = [&](const char* change) {
        INFO(change);
        CHECK(resultOf(folder.path()) == expected);
    };

    folder.editWeights(addLeftovers, 2);
    check("unaligned weights, with leftovers");
    folder.shard();
    check("shards");
    for (const char* const stray : {"consolidated.safetensors", "model-00003-of-00009.safetensors", "pytorch_model.bin",
                                    "model-Q4_K_M.gguf", "._model.safetensors"}) {
        writeFile(folder / stray, "never opened");
    }
    check("stray weight files");

    folder.patch("config.json", R"({"dtype": null, "torch_dtype": "bfloat16", "rope_parameters": null,
                                    "rope_theta": 500000.0})");
    check("the spelling of transformers 4");
    folder.patch("config.json", R"({"auto_map": {"AutoConfig": "a.B", "AutoModel": "modeling_llama.LlamaModel"}})");
    check("a leftover map to a class that transformers has");
    if (name == "bert") folder.patch("tokenizer_config.json", R"({"model_max_length": {"__float__": "Infinity"}})");
    folder.editEachJson([](std::string text) { return text.insert(text.find('{') + 1, "\n\"unused\": Infinity,\n"); });
    check("Infinity");
    folder.editEachJson([](std::string text) { return withWindowsLineEnds(text.insert(0, "\uFEFF")); });
    check("a byte order mark and CRLF");

    const TemporaryFolder home;
    const fs::path repository = home / "Mes modèles (é)" / "models--owner--model";
    const fs::path snapshot = addToCache(repository);
    fs::create_directory(repository / "blobs");
    for (int count = 0; const fs::path& file : folder.files()) {
        const fs::path blob = repository / "blobs" / std::to_string(++count);
        const fs::path link = snapshot / file.lexically_relative(folder.path());
        fs::copy(file, blob);
        fs::create_directories(link.parent_path());
        fs::create_symlink(blob.lexically_relative(link.parent_path()), link);
    }
    CHECK(resultOf(findModelFolder(repository.string())) == expected);
}

TEST_CASE("Any file of a folder that did not arrive whole is named", "[formats][folder]") {
    const Folder folder{GENERATE("llama-wide-heads", "bert", "vit")};
    folder.shard();
    for (const fs::path& file : folder.files()) {
        const std::string whole = readFile(file);
        const auto check = [&](std::string_view bytes, const std::string& cause) {
            writeFile(file, bytes);
            CHECK_THROWS_WITH(resultOf(folder.path()), says(file.string() + ": ") && says(cause));
        };
        check(whole.substr(0, whole.size() / 2), "cut off");
        check("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "is a Git LFS pointer");
        writeFile(file, whole);
    }
    writeFile(folder / "model-00002-of-00002.safetensors.aria2", "");
    CHECK_THROWS_WITH(resultOf(folder.path()), says("00002.safetensors: is an unfinished download"));
    fs::remove(folder / "model-00002-of-00002.safetensors");
    CHECK_THROWS_WITH(resultOf(folder.path()), says("the shard 'model-00002-of-00002.safetensors', which is missing"));
}

TEST_CASE("A model in a form that Keel does not read is named", "[formats][folder]") {
    const std::string name = GENERATE("llama-wide-heads", "bert", "vit");
    for (const std::string other : {"pytorch_model.bin", "model-Q4_K_M.gguf"}) {
        const Folder folder{name};
        fs::rename(folder.weights, folder / other);
        for (const char* const absent : {"model.safetensors", "tokenizer.json", "config.json"}) {
            fs::remove(folder / absent);
            CHECK_THROWS_WITH(resultOf(folder.path()), says("it has " + other));
        }
    }
    const auto check = [&](std::string_view changes, const std::string& words) {
        const Folder folder{name};
        folder.patch("config.json", changes);
        CHECK_THROWS_WITH(resultOf(folder.path()), says("config.json: " + words));
    };
    check(R"({"model_type": "mamba"})", R"(model_type is "mamba")");
    check(R"({"architectures": ["LlamaBidirectionalModel"]})", R"(architectures[0] is "LlamaBidirectionalModel")");
    check(R"({"auto_map": {"AutoModel": "mine.LlamaBidirectionalModel"}})", R"(auto_map.AutoModel is "mine.LlamaB)");
    check(R"({"quantization_config": {"bits": 4, "quant_method": "hqq"}})",
          R"(quantization_config.quant_method is "hqq")");

    // Older tools leave config.json as it was.
    const Folder packed{name};
    packed.editWeights([](json& header) {
        for (json& tensor : header) {
            if (tensor["shape"].size() == 2)
                tensor.update({{"dtype", "I8"}, {"shape", {2, tensor["shape"][0], tensor["shape"][1]}}});
        }
        return std::string{};
    });
    CHECK_THROWS_WITH(resultOf(packed.path()), says(".weight' is int8, so the weights are already quantized"));
}

}  // namespace
}  // namespace keel::test
