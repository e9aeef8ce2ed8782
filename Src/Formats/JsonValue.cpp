#include "Formats/JsonValue.h"

#include <cmath>
#include <limits>
#include <sstream>

#include "Formats/Support/File.h"
#include "Formats/Support/JsonDocument.h"
#include "Formats/Support/Utf8.h"

namespace keel {
namespace {

using Value = nlohmann::json;

/// "Infinity", "-Infinity" or "NaN", if the value is transformers' wrapper for one.
std::optional<std::string> nonFiniteName(const Value& value) {
    const auto name = value.find("__float__");
    if (name == value.end() || !name->is_string()) return std::nullopt;
    return name->get<std::string>();
}

/// The way from `from` down to `target`, as ".key[3].key". Searching on failure spares every access the bookkeeping.
std::optional<std::string> findPath(const Value& from, const Value* target) {
    if (&from == target) return "";
    if (!from.is_structured()) return std::nullopt;
    for (const auto& item : from.items()) {
        if (const auto rest = findPath(item.value(), target)) {
            return (from.is_array() ? "[" + item.key() + "]" : "." + item.key()) + *rest;
        }
    }
    return std::nullopt;
}

}  // namespace

JsonValue::JsonValue(std::shared_ptr<const formats::JsonDocument> document) noexcept
    : document_(std::move(document)), node_(&document_->root) {}

JsonValue::JsonValue(std::shared_ptr<const formats::JsonDocument> document, const void* node,
                     std::optional<std::string> missingKey)
    : document_(std::move(document)), node_(node), missingKey_(std::move(missingKey)) {}

const auto& JsonValue::node() const noexcept {
    return *static_cast<const Value*>(node_);
}

JsonValue JsonValue::operator[](std::string_view key) const {
    if (exists()) {
        if (!isObject()) expected("an object");
        if (const auto member = node().find(key); member != node().end()) return {document_, &*member};
    }
    return {document_, node_, missingKey_.value_or("").append(".").append(key)};
}

JsonValue JsonValue::optional(std::string_view key) const {
    JsonValue member = (*this)[key];
    if (member.exists() && member.node().is_null()) member.missingKey_ = "";
    return member;
}

bool JsonValue::isObject() const noexcept {
    return exists() && node().is_object();
}

bool JsonValue::isArray() const noexcept {
    return exists() && node().is_array();
}

bool JsonValue::isText() const noexcept {
    return exists() && node().is_string();
}

bool JsonValue::isTruthy() const {
    if (isText()) return !text().empty();
    return exists() && !node().empty() && node() != false && node() != 0;
}

bool JsonValue::boolean(std::optional<bool> fallback) const {
    if (!exists() && fallback) return *fallback;
    if (!exists() || !node().is_boolean()) expected("true or false");
    return node().get<bool>();
}

std::int64_t JsonValue::integer(std::int64_t low, std::int64_t high, std::optional<std::int64_t> fallback) const {
    if (!exists() && fallback) return *fallback;
    if (exists() && node().is_number()) {
        const auto real = node().get<double>();
        if (real == std::trunc(real) && std::abs(real) < 0x1p63) {
            if (const auto whole = node().get<std::int64_t>(); whole >= low && whole <= high) return whole;
        }
    }
    expected("a whole number from " + std::to_string(low) + " to " + std::to_string(high));
}

std::uint64_t JsonValue::bits() const {
    if (!exists() || !node().is_number_integer()) expected("a whole number of up to 64 bits");
    return node().get<std::uint64_t>();
}

double JsonValue::number(double low, double high, std::optional<double> fallback) const {
    if (!exists() && fallback) return *fallback;
    if (exists() && node().is_number()) {
        if (const auto real = node().get<double>(); real >= low && real <= high) return real;
    }
    constexpr double infinity = std::numeric_limits<double>::infinity();
    if (exists() && high == infinity && nonFiniteName(node()) == "Infinity") return infinity;
    if (exists() && low == -infinity && nonFiniteName(node()) == "-Infinity") return -infinity;
    std::ostringstream range;
    range << "a number from " << low << " to " << high;
    expected(range.str());
}

std::string_view JsonValue::text(std::optional<std::string_view> fallback) const {
    if (!exists() && fallback) return *fallback;
    if (!isText()) expected("a string");
    return node().get_ref<const std::string&>();
}

std::vector<JsonValue> JsonValue::elements() const {
    if (!isArray()) expected("a list");
    std::vector<JsonValue> elements;
    elements.reserve(node().size());
    for (const Value& element : node()) elements.push_back({document_, &element});
    return elements;
}

std::vector<std::pair<std::string_view, JsonValue>> JsonValue::members() const {
    if (!isObject()) expected("an object");
    std::vector<std::pair<std::string_view, JsonValue>> members;
    members.reserve(node().size());
    for (const auto& [key, member] : node().get_ref<const Value::object_t&>()) {
        members.emplace_back(key, JsonValue{document_, &member});
    }
    return members;
}

void JsonValue::fail(const std::string& problem) const {
    std::string path = findPath(document_->root, &node()).value_or("") + missingKey_.value_or("");
    if (path.starts_with('.')) path.erase(0, 1);
    formats::fail(document_->origin, (path.empty() ? "the top level" : path) + " " + problem);
}

void JsonValue::expected(const std::string& what) const {
    fail("is " + describe() + "; expected " + what);
}

void JsonValue::unsupported(const std::string& advice) const {
    fail("is " + describe() + ", which Keel does not support" + (advice.empty() ? "" : "; " + advice));
}

std::string JsonValue::describe() const {
    constexpr std::size_t longest = 200;
    if (!exists()) return "missing";
    if (const auto name = nonFiniteName(node())) return *name;
    const std::string dump = node().dump();
    return dump.size() <= longest ? dump : formats::repairUtf8(dump.substr(0, longest)) + "...";
}

}  // namespace keel
