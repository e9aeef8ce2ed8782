#include <catch2/catch_test_macros.hpp>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "Formats/Editing.h"
#include "Support/Files.h"

import Keel.Formats;

namespace keel::test {
namespace {

namespace fs = std::filesystem;

/// Clears the variables that place the cache, and puts them back afterwards.
class CleanEnvironment {
public:
    CleanEnvironment() {
        for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME"}) {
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
    CHECK_THROWS_WITH(findModelFolder((cache / "model.gguf").string()), says("is not a folder"));
    CHECK_THROWS_WITH(findModelFolder(""), says("empty"));

    fs::remove(snapshot);
    CHECK_THROWS_WITH(findModelFolder("ownerless"), says("hf download ownerless"));
}

}  // namespace
}  // namespace keel::test
