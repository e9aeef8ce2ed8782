#pragma once

#include <functional>
#include <set>
#include <string>
#include <string_view>

#include "Chat/Jinja/Template.h"
#include "Chat/Jinja/Value.h"

namespace keel::chat {

/// What transformers gives every template, besides the messages and the special tokens.
jinja::Dict usualVariables(jinja::Value tools, bool addGenerationPrompt);

/// A template, and the forms of message that it understands.
///
/// OpenAI's messages can say a thing in ways that a template was not written for, and it would then drop the text or
/// print Python's repr. Templates do not declare what they take, so each is tried once on a few short conversations.
class Dialect {
public:
    /// `tokens` are the variables such as bos_token. Members throw jinja::Error.
    Dialect(std::string_view source, jinja::Template parsed, jinja::Dict tokens);

    /// Needs a Budget. `variables` has all but the messages and the tokens.
    jinja::Text render(const jinja::Values& messages, const jinja::Dict& variables) const;
    /// Whether it fails on none for its tools. Most others would take an empty list for a reason to speak of tools.
    bool needsToolList() const noexcept { return needsToolList_; }

private:
    /// With `fillsGaps`, content that is absent becomes empty, and an empty list of calls becomes absent.
    jinja::Value translated(const jinja::Value& message, bool fillsGaps) const;

    /// What it makes of messages in JSON, or nothing if it refuses them.
    std::string attempt(const std::string& messages, bool withTools) const;
    bool needsArgumentsAsText() const;
    bool takesTextBesideReasonedCall() const;
    bool readsParts(std::string_view role) const;

    jinja::Template template_;
    jinja::Dict tokens_;
    bool knowsDeveloper_;
    // These start so that the trials reach the template as they are written.
    bool needsToolList_ = false;
    bool takesArgumentsAsText_ = true;
    bool readsThinkingParts_ = true;
    bool takesTextBesideReasonedCall_ = true;
    std::set<std::string, std::less<>> rolesWithParts_{"system", "developer", "user", "assistant", "tool"};
};

}  // namespace keel::chat
