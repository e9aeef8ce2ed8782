/// The shapes of messages and tools: OpenAI's, and the looser ones that transformers takes.
#pragma once

#include <string>
#include <string_view>

#include "Chat/Jinja/Value.h"

namespace keel::chat {

/// Undefined unless this is an object that has the key.
jinja::Value memberOf(const jinja::Value& object, std::string_view key);
/// Neither absent nor null.
bool isGiven(const jinja::Value& value) noexcept;
/// As opposed to a string, or to data that a tool has returned.
bool isListOfParts(const jinja::Value& content);

// These refuse a value, saying where it is.

void requireShape(bool holds, const jinja::Value& value, const std::string& where, std::string_view expected);
void requireMessage(const jinja::Value& message, const std::string& where);
void requireTool(const jinja::Value& tool, const std::string& where);

}  // namespace keel::chat
