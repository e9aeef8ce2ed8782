/// Where transformers finds a folder's chat templates, and the tokens that they name.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>

namespace keel::chat {

struct TemplateFile {
    std::filesystem::path path;
    std::string source;
};

struct TemplateFiles {
    static TemplateFiles read(const std::filesystem::path& folder);

    bool empty() const noexcept { return !usual && !forTools; }

    std::optional<TemplateFile> usual;     ///< The one called "default".
    std::optional<TemplateFile> forTools;  ///< The one called "tool_use".
};

using SpecialTokens = std::map<std::string, std::string, std::less<>>;

/// Those of the names, such as "bos_token", that a folder's tokenizer has a token for.
SpecialTokens readSpecialTokens(const std::filesystem::path& folder, std::span<const std::string> names);

}  // namespace keel::chat
