#include "Chat/Template/TemplateFiles.h"

#include <string_view>

#include "Chat/Jinja/Budget.h"
#include "Formats/JsonValue.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"
#include "Formats/Support/Text.h"
#include "Formats/TokenizerFolder/ConfiguredTokens.h"

namespace keel::chat {
namespace {

namespace fs = std::filesystem;

std::optional<TemplateFile> readIfListed(const fs::path& path) {
    if (!formats::isListed(path)) return std::nullopt;
    TemplateFile file{path, formats::readText(path, jinja::maxSourceBytes)};
    formats::requireRealFile(path, file.source);
    return file;
}

/// The key chat_template, which is one template, or several with names.
TemplateFiles readSetting(const fs::path& path) {
    const JsonValue setting = formats::readJsonIfListed(path).optional("chat_template");
    TemplateFiles found;
    const auto add = [&](std::string_view name, const JsonValue& source) {
        if (name == "default") found.usual = {path, std::string{source.text()}};
        if (name == "tool_use") found.forTools = {path, std::string{source.text()}};
    };
    if (!setting.isTruthy()) return found;
    if (setting.isArray()) {
        for (const JsonValue& entry : setting.elements()) add(entry["name"].text(), entry["template"]);
    } else if (setting.isObject()) {
        for (const auto& [name, source] : setting.members()) add(name, source);
    } else {
        add("default", setting);
    }
    if (found.empty()) setting.fail("has no template called 'default'");
    return found;
}

}  // namespace

TemplateFiles TemplateFiles::read(const fs::path& folder) {
    const fs::path others = folder / "additional_chat_templates";
    TemplateFiles found{readIfListed(others / "default.jinja"), readIfListed(others / "tool_use.jinja")};
    if (!found.usual) found.usual = readIfListed(folder / "chat_template.jinja");
    if (found.empty()) found = readSetting(folder / "tokenizer_config.json");
    if (found.empty()) found = readSetting(folder / "chat_template.json");
    return found;
}

SpecialTokens readSpecialTokens(const fs::path& folder, std::span<const std::string> names) {
    const formats::FolderFiles files{folder, "decoder"};  // The vocabulary follows it.
    const formats::TokenizerClass& kind = formats::TokenizerClass::of(files);
    std::optional<formats::SentencePieceFile> pieces;
    if (!files.hasTokenizer && kind.isGeneric() && files.has("tokenizer.model")) {
        pieces = formats::SentencePieceFile::read(folder / "tokenizer.model");
    }
    const formats::ConfiguredTokens configured{files, kind, pieces};
    SpecialTokens tokens;
    for (const std::string& name : names) {
        if (const auto token = configured.find(name)) tokens.emplace(name, *token);
    }
    return tokens;
}

}  // namespace keel::chat
