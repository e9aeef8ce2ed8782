#include "Formats/Support/Json.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <sstream>

#include "Formats/Support/File.h"
#include "Formats/Support/JsonText.h"
#include "Formats/Support/Text.h"
#include "Formats/Support/Utf8.h"

namespace keel::formats {
namespace {

using Value = nlohmann::json;

/// Empties a value from its leaves up. The library's own destructor allocates for any container that has members, so it
/// would end a process whose heap is full.
void dismantle(Value& value) noexcept {
    if (auto* const elements = value.get_ptr<Value::array_t*>()) {
        for (Value& element : *elements) dismantle(element);
        elements->clear();
    } else if (auto* const members = value.get_ptr<Value::object_t*>()) {
        for (auto& [key, member] : *members) dismantle(member);
        members->clear();
    }
}

/// Builds a document from the parser's events. The library's own builder can neither see equal keys nor bound the
/// nesting, except through a callback that takes quadratic time.
class Builder final : public Value::json_sax_t {
public:
    Builder(Value& root, const std::filesystem::path& origin, std::size_t bytes, bool strict, std::string_view lastKey)
        : slot_(&root), origin_(origin), bytes_(bytes), strict_(strict), lastKey_(lastKey) {}

    bool null() override { return put(nullptr); }
    bool boolean(bool value) override { return put(value); }
    bool number_integer(std::int64_t value) override { return put(value); }
    bool number_unsigned(std::uint64_t value) override { return put(value); }
    bool number_float(double value, const std::string& /*text*/) override { return put(value); }
    bool string(std::string& value) override { return put(value); }
    bool binary(binary_t& /*value*/) override { return false; }
    bool start_object(std::size_t /*size*/) override { return open(Value::object()); }
    bool start_array(std::size_t /*size*/) override { return open(Value::array()); }
    bool end_object() override { return close(); }
    bool end_array() override { return close(); }

    bool key(std::string& name) override {
        if (open_.size() == 1 && !lastKey_.empty() && open_.back()->contains(lastKey_)) return false;
        const auto [member, isNew] = open_.back()->get_ref<Value::object_t&>().try_emplace(name);
        if (strict_ && !isNew) fail(origin_, "has the key " + quote(name) + " twice");
        slot_ = &member->second;
        dismantle(*slot_);
        return true;
    }

    bool parse_error(std::size_t offset, const std::string& /*token*/, const Value::exception& error) override {
        if (offset > bytes_) fail(origin_, "is not valid JSON: it ends early, as a download that was cut off does");
        std::string_view reason = error.what();
        reason.remove_prefix(reason.find(' ') + 1);  // The library's own error code.
        fail(origin_, "is not valid JSON: " + repairUtf8(reason.substr(0, 300)));
    }

private:
    static constexpr std::size_t maxDepth = 100;
    static constexpr std::size_t longestStrictList = 64;  // The most axes that NumPy and PyTorch allow.

    bool put(Value value) {
        if (!open_.empty() && open_.back()->is_array()) {
            if (strict_ && open_.back()->size() == longestStrictList) {
                fail(origin_, "has a list longer than the limit of " + std::to_string(longestStrictList) + " values");
            }
            slot_ = &open_.back()->emplace_back();
        }
        *slot_ = std::move(value);
        return true;
    }

    bool open(Value container) {
        if (open_.size() == maxDepth)
            fail(origin_, "nests deeper than the limit of " + std::to_string(maxDepth) + " levels");
        put(std::move(container));
        open_.push_back(slot_);
        return true;
    }

    bool close() {
        open_.pop_back();
        return true;
    }

    std::vector<Value*> open_;
    Value* slot_;
    const std::filesystem::path& origin_;
    std::size_t bytes_;
    bool strict_;
    std::string_view lastKey_;
};

/// Rewrites Python's bare Infinity and NaN in the form that transformers 5 saves them in, which is standard JSON.
std::string wrapNonFinite(std::string_view text) {
    std::string wrapped;
    std::size_t copied = 0;
    bool inString = false;
    for (std::size_t i = 0; i < text.size(); ++i) {
        if (text[i] == '"') {
            inString = !inString;
        } else if (inString) {
            if (text[i] == '\\') ++i;
        } else if (text[i] == '-' || text[i] == 'I' || text[i] == 'N') {
            for (const std::string_view word : {"-Infinity", "Infinity", "NaN"}) {
                if (!text.substr(i).starts_with(word)) continue;
                wrapped.append(text.substr(copied, i - copied)).append(R"({"__float__":")").append(word).append("\"}");
                copied = i + word.size();
                i = copied - 1;
                break;
            }
        }
    }
    return wrapped.append(text.substr(copied));
}

/// "Infinity", "-Infinity" or "NaN", if the value is such a wrapper.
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

std::string jsonString(std::string_view text) {
    return Value(text).dump();
}

struct Json::Document {
    ~Document() { dismantle(root); }

    std::filesystem::path origin;
    Value root;
};

Json::Json(std::shared_ptr<const Document> document, const Value* value, std::optional<std::string> missingKey)
    : document_(std::move(document)), value_(value), missingKey_(std::move(missingKey)) {}

Json Json::read(const std::filesystem::path& path, std::string_view lastKey) {
    const std::string text = readText(path, maxDescriptionBytes);
    refusePlaceholder(path, text);
    return parse(wrapNonFinite(text), path, false, lastKey);
}

Json Json::readIfListed(const std::filesystem::path& path) {
    return isListed(path) ? read(path) : parseStrictly("{}", path);
}

Json Json::parseStrictly(std::string_view text, const std::filesystem::path& origin) {
    return parse(text, origin, true);
}

Json Json::parse(std::string_view text, const std::filesystem::path& origin, bool strict, std::string_view lastKey) {
    const auto document = std::make_shared<Document>();
    document->origin = origin;
    Builder builder{document->root, origin, text.size(), strict, lastKey};
    Value::sax_parse(text, &builder);
    return {document, &document->root};
}

Json Json::operator[](std::string_view key) const {
    if (exists()) {
        if (!isObject()) expected("an object");
        if (const auto member = value_->find(key); member != value_->end()) return {document_, &*member};
    }
    return {document_, value_, missingKey_.value_or("").append(".").append(key)};
}

Json Json::optional(std::string_view key) const {
    Json member = (*this)[key];
    if (member.exists() && member.value_->is_null()) member.missingKey_ = "";
    return member;
}

bool Json::isObject() const noexcept {
    return exists() && value_->is_object();
}

bool Json::isArray() const noexcept {
    return exists() && value_->is_array();
}

bool Json::isTruthy() const {
    if (exists() && value_->is_string()) return !text().empty();
    return exists() && !value_->empty() && *value_ != false && *value_ != 0;
}

bool Json::boolean(std::optional<bool> fallback) const {
    if (!exists() && fallback) return *fallback;
    if (!exists() || !value_->is_boolean()) expected("true or false");
    return value_->get<bool>();
}

std::int64_t Json::integer(std::int64_t low, std::int64_t high, std::optional<std::int64_t> fallback) const {
    if (!exists() && fallback) return *fallback;
    if (exists() && value_->is_number()) {
        const auto real = value_->get<double>();
        if (real == std::trunc(real) && std::abs(real) < 0x1p63) {
            if (const auto whole = value_->get<std::int64_t>(); whole >= low && whole <= high) return whole;
        }
    }
    expected("a whole number from " + std::to_string(low) + " to " + std::to_string(high));
}

double Json::number(double low, double high, std::optional<double> fallback) const {
    if (!exists() && fallback) return *fallback;
    if (exists() && value_->is_number()) {
        if (const auto real = value_->get<double>(); real >= low && real <= high) return real;
    }
    if (constexpr double infinity = std::numeric_limits<double>::infinity();
        exists() && high == infinity && nonFiniteName(*value_) == "Infinity") {
        return infinity;
    }
    std::ostringstream range;
    range << "a number from " << low << " to " << high;
    expected(range.str());
}

std::string_view Json::text(std::optional<std::string_view> fallback) const {
    if (!exists() && fallback) return *fallback;
    if (!exists() || !value_->is_string()) expected("a string");
    return value_->get_ref<const std::string&>();
}

std::vector<Json> Json::elements() const {
    if (!isArray()) expected("a list");
    std::vector<Json> elements;
    elements.reserve(value_->size());
    for (const Value& element : *value_) elements.push_back({document_, &element});
    return elements;
}

std::vector<std::pair<std::string_view, Json>> Json::members() const {
    if (!isObject()) expected("an object");
    std::vector<std::pair<std::string_view, Json>> members;
    members.reserve(value_->size());
    for (const auto& [key, member] : value_->get_ref<const Value::object_t&>()) {
        members.emplace_back(key, Json{document_, &member});
    }
    return members;
}

void Json::fail(const std::string& problem) const {
    std::string path = findPath(document_->root, value_).value_or("") + missingKey_.value_or("");
    if (path.starts_with('.')) path.erase(0, 1);
    formats::fail(document_->origin, (path.empty() ? "the top level" : path) + " " + problem);
}

void Json::expected(const std::string& what) const {
    fail("is " + describe() + "; expected " + what);
}

void Json::refuse(const std::string& advice) const {
    fail("is " + describe() + ", which Keel does not support" + (advice.empty() ? "" : "; " + advice));
}

std::string Json::describe() const {
    constexpr std::size_t longest = 200;
    if (!exists()) return "missing";
    if (const auto name = nonFiniteName(*value_)) return *name;
    const std::string dump = value_->dump();
    return dump.size() <= longest ? dump : repairUtf8(dump.substr(0, longest)) + "...";
}

}  // namespace keel::formats
