#include "Formats/Support/JsonFile.h"

#include <string>
#include <vector>

#include "Formats/Support/File.h"
#include "Formats/Support/JsonDocument.h"
#include "Formats/Support/Text.h"
#include "Formats/Support/Utf8.h"

namespace keel::formats {
namespace {

using Value = nlohmann::json;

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
        if (keys != nullptr) keys->try_emplace(name, keys->size());
        slot_ = &member->second;
        JsonDocument::clearFromLeaves(*slot_);
        return true;
    }

    bool parse_error(std::size_t offset, const std::string& /*token*/, const Value::exception& error) override {
        if (offset > bytes_) fail(origin_, "is not valid JSON: it ends early, as a download that was cut off does");
        std::string_view reason = error.what();
        reason.remove_prefix(reason.find(' ') + 1);  // The library's own error code.
        fail(origin_, "is not valid JSON: " + repairUtf8(reason.substr(0, 300)));
    }

    KeyOrder* keys = nullptr;  ///< Is filled, if given.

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

/// A quick test, which spares a large vocabulary the slow one below.
bool mayHaveBare(std::string_view text, std::string_view word) {
    for (std::size_t at = text.find(word); at != std::string_view::npos; at = text.find(word, at + 1)) {
        if (at == 0 || std::string_view{":,[- \t\r\n"}.find(text[at - 1]) != std::string_view::npos) return true;
    }
    return false;
}

/// Rewrites Python's bare Infinity and NaN in the form that transformers 5 saves them in, which is standard JSON.
std::string wrapNonFinite(std::string_view text) {
    if (!mayHaveBare(text, "Infinity") && !mayHaveBare(text, "NaN")) return std::string{text};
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

JsonValue parse(std::string_view text, const std::filesystem::path& origin, bool strict, std::string_view lastKey = {},
                KeyOrder* keys = nullptr) {
    return makeJson(origin, [&](Value& root) {
        Builder builder{root, origin, text.size(), strict, lastKey};
        builder.keys = keys;
        Value::sax_parse(text, &builder);
    });
}

}  // namespace

JsonValue parseJson(std::string_view text, const std::filesystem::path& origin) {
    if (text.size() > maxDescriptionBytes) {
        fail(origin,
             "has " + std::to_string(text.size()) + " bytes, and the limit is " + std::to_string(maxDescriptionBytes));
    }
    return parse(wrapNonFinite(text), origin, false);
}

JsonValue parseJsonStrictly(std::string_view text, const std::filesystem::path& origin) {
    return parse(text, origin, true);
}

JsonValue readJson(const std::filesystem::path& path, std::string_view lastKey) {
    const std::string text = readText(path, maxDescriptionBytes);
    requireRealFile(path, text);
    return parse(wrapNonFinite(text), path, false, lastKey);
}

JsonValue readPatchedJson(const std::filesystem::path& path, std::string_view patch) {
    const std::string text = wrapNonFinite(readText(path, maxDescriptionBytes));
    return makeJson(path, [&](Value& root) {
        Builder builder{root, path, text.size(), false, {}};
        Value::sax_parse(text, &builder);
        root.merge_patch(Value::parse(patch));
    });
}

KeyOrder readKeyOrder(const std::filesystem::path& path) {
    KeyOrder keys;
    parse(wrapNonFinite(readText(path, maxDescriptionBytes)), path, false, {}, &keys);
    return keys;
}

JsonValue readJsonIfListed(const std::filesystem::path& path, std::string_view lastKey) {
    return isListed(path) ? readJson(path, lastKey) : parseJson("{}", path);
}

}  // namespace keel::formats
