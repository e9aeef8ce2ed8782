module;

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "Formats/Support/File.h"

module Keel.Formats;

namespace keel {
namespace {

namespace fs = std::filesystem;
using formats::fail;
using formats::isFolder;
using formats::isListed;

std::optional<std::string> variable(const char* name) {
    const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): Keel never sets one.
    if (value == nullptr || *value == '\0') return std::nullopt;
    return value;
}

/// Variables set outside a shell often keep their tilde, and Hugging Face's client expands it.
fs::path expandHome(const std::string& path) {
    const auto home = variable("HOME");
    return home && (path == "~" || path.starts_with("~/")) ? *home + path.substr(1) : path;
}

fs::path cacheFolder() {
    if (const auto cache = variable("HF_HUB_CACHE")) return expandHome(*cache);
    if (const auto cache = variable("HUGGINGFACE_HUB_CACHE")) return expandHome(*cache);
    if (const auto home = variable("HF_HOME")) return expandHome(*home) / "hub";
    return expandHome(variable("XDG_CACHE_HOME").value_or("~/.cache")) / "huggingface" / "hub";
}

/// "model" or "owner/model".
bool isModelName(std::string_view text) {
    const auto isWord = [](std::string_view word) {
        const auto isAllowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
        return !word.empty() && !word.starts_with('.') && std::ranges::all_of(word, isAllowed);
    };
    const std::size_t slash = text.find('/');
    return isWord(text.substr(0, slash)) && (slash == std::string_view::npos || isWord(text.substr(slash + 1)));
}

/// The files of the main branch, within a model's folder in the cache.
std::optional<fs::path> mainSnapshot(const fs::path& repository) {
    const fs::path reference = repository / "refs" / "main";
    if (!isListed(reference)) return std::nullopt;
    const std::string line = readTextFile(reference);
    const std::string commit = line.substr(0, line.find_first_of(" \r\n"));
    fs::path snapshot = repository / "snapshots" / commit;
    if (commit.empty() || !isFolder(snapshot)) return std::nullopt;
    return snapshot;
}

}  // namespace

fs::path findModelFolder(std::string_view nameOrPath) {
    if (nameOrPath.empty()) throw std::runtime_error("the model's name or path is empty");
    const std::string name{nameOrPath};
    const fs::path path = expandHome(name);
    if (isFolder(path)) return mainSnapshot(path).value_or(path);

    if (isModelName(name)) {
        std::string entry = "models--" + name;
        if (const std::size_t slash = entry.find('/'); slash != std::string::npos) entry.replace(slash, 1, "--");
        const fs::path cache = cacheFolder();
        if (const auto snapshot = mainSnapshot(cache / entry)) return *snapshot;
        if (!isListed(path)) {
            fail(path, "is neither a folder nor a model in the Hugging Face cache at " + cache.string() +
                           "; to fetch it, run: hf download " + name);
        }
    }
    if (!isListed(path)) fail(path, "no such folder");
    if (path.extension() == ".gguf") fail(path, "is a GGUF file; Keel reads a folder with safetensors weights");
    fail(path, "is not a folder; give the folder that holds config.json");
}

}  // namespace keel
