module;

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Json.h"
#include "Chat/Jinja/Library.h"
#include "Chat/Jinja/Template.h"
#include "Chat/Template/Dialect.h"
#include "Chat/Template/TemplateFiles.h"
#include "Common/Require.h"
#include "Formats/Support/File.h"

module Keel.Chat;

import Keel.Formats;

namespace keel {
namespace {

std::string placeOf(const jinja::Error& error) {
    return error.line > 0 ? formatted(" at line {}", error.line) : "";
}

/// A template that has no path is the caller's own.
jinja::Template parse(const chat::TemplateFile& file) {
    try {
        return jinja::Template{file.source};
    } catch (const jinja::Error& error) {
        const std::string problem = formatted("cannot read the chat template{}: {}", placeOf(error), error.what());
        if (file.path.empty()) refuse("{}", problem);
        formats::fail(file.path, problem);
    }
}

struct LoadedTemplate {
    static LoadedTemplate load(const chat::TemplateFile& file, const std::filesystem::path& tokenizer) {
        jinja::Template parsed = parse(file);
        std::vector<std::string> names = parsed.names();
        names.emplace_back("eos_token");
        chat::SpecialTokens tokens = chat::readSpecialTokens(tokenizer, names);
        jinja::Dict variables;
        for (const auto& [name, token] : tokens) variables.set(name, jinja::Text{token});
        return {file, std::move(tokens), {file.source, std::move(parsed), std::move(variables)}};
    }

    chat::TemplateFile file;
    chat::SpecialTokens tokens;
    chat::Dialect dialect;
};

/// Some templates look back over all the earlier messages for each one, so a message is allowed many steps.
std::int64_t stepsFor(const Conversation& conversation) {
    constexpr std::size_t always = 10'000'000;
    constexpr std::size_t forEachItem = 50'000;
    constexpr std::size_t forEachByte = 20;
    constexpr std::size_t most = 300'000'000;
    std::size_t steps = always + forEachByte * conversation.variables().size();
    for (const auto* const list : {&conversation.messages(), &conversation.tools()}) {
        for (const std::string& json : *list) steps += forEachItem + forEachByte * json.size();
    }
    return static_cast<std::int64_t>(std::min(steps, most));
}

jinja::Values parseEach(const std::vector<std::string>& list) {
    jinja::Values values;
    for (const std::string& json : list) values.push_back(jinja::parseJson(json));
    return values;
}

ChatPrompt promptOf(const jinja::Text& text) {
    ChatPrompt prompt{std::string{text.view()}};
    const auto origins = text.origins();
    for (auto end = origins.begin(); end != origins.end();) {
        const auto begin = std::find(end, origins.end(), jinja::Origin::Quoted);
        end = std::find(begin, origins.end(), jinja::Origin::Own);
        if (begin == end) break;
        prompt.quoted.push_back(
            {static_cast<std::size_t>(begin - origins.begin()), static_cast<std::size_t>(end - origins.begin())});
    }
    return prompt;
}

}  // namespace

struct ChatTemplate::State {
    State(const chat::TemplateFiles& found, const ModelFiles& files) {
        if (found.usual) usual = LoadedTemplate::load(*found.usual, files.tokenizer());
        if (found.forTools) forTools = LoadedTemplate::load(*found.forTools, files.tokenizer());
    }

    const LoadedTemplate& pick(bool hasTools) const noexcept {
        return forTools && (hasTools || !usual) ? *forTools : *usual;
    }

    std::optional<LoadedTemplate> usual;
    std::optional<LoadedTemplate> forTools;
};

ChatTemplate::ChatTemplate(std::shared_ptr<const State> state) noexcept : state_(std::move(state)) {}

ChatTemplate::ChatTemplate(const ModelFiles& files, std::string_view source)
    : state_(std::make_shared<State>(chat::TemplateFiles{chat::TemplateFile{{}, std::string{source}}}, files)) {}

std::optional<ChatTemplate> ChatTemplate::find(const ModelFiles& files) {
    chat::TemplateFiles found;
    if (files.adapter()) found = chat::TemplateFiles::read(*files.adapter());
    if (found.empty()) found = chat::TemplateFiles::read(files.base());
    if (found.empty()) return std::nullopt;
    return ChatTemplate{std::make_shared<State>(found, files)};
}

ChatPrompt ChatTemplate::render(const Conversation& conversation, bool addGenerationPrompt,
                                std::optional<std::chrono::local_seconds> now) const {
    const bool hasTools = !conversation.tools().empty();
    require(!conversation.messages().empty(), "the conversation has no messages");
    require(hasTools || state_->usual, "the model's only chat template is for conversations that have tools");
    const LoadedTemplate& chosen = state_->pick(hasTools);

    const jinja::Budget budget{stepsFor(conversation)};
    try {
        const jinja::Value tools = hasTools ? jinja::Value{parseEach(conversation.tools())} : jinja::None{};
        const jinja::Value given = jinja::parseJson(conversation.variables());
        jinja::Dict variables = chat::usualVariables(tools, addGenerationPrompt);
        if (now) variables.set("strftime_now", jinja::stoppedClock(now->time_since_epoch().count()));
        for (const auto& [name, value] : given.dict()) {
            require(!chosen.tokens.contains(name.text().view()), "{} is the model's own, and cannot be set",
                    formats::quote(name.text().view()));
            variables.set(name, value);
        }
        if (hasTools || !chosen.dialect.needsToolList()) variables.set("tools", tools);
        return promptOf(chosen.dialect.render(parseEach(conversation.messages()), variables));
    } catch (const jinja::Error& error) {
        // Not the whole path, since a server's clients read this.
        const std::string name = chosen.file.path.filename().string();
        refuse("the chat template{} stopped{}: {}", name.empty() ? "" : " in " + name, placeOf(error), error.what());
    }
}

std::string_view ChatTemplate::source(const Conversation& conversation) const noexcept {
    return state_->pick(!conversation.tools().empty()).file.source;
}

std::string_view ChatTemplate::endToken() const noexcept {
    const chat::SpecialTokens& tokens = state_->pick(false).tokens;
    const auto found = tokens.find(std::string_view{"eos_token"});
    return found != tokens.end() ? found->second : std::string_view{};
}

}  // namespace keel
