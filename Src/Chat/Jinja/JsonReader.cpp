#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Json.h"
#include "Formats/Support/Utf8.h"

namespace keel::jinja {
namespace {

/// Takes the events of nlohmann's parser, which does not recurse.
class Builder {
public:
    bool null() { return add(None{}); }
    bool boolean(bool value) { return add(value); }
    bool number_integer(std::int64_t value) { return add(value); }
    bool number_unsigned(std::uint64_t value) {
        return std::in_range<std::int64_t>(value) ? add(value) : addHuge(std::to_string(value));
    }
    bool number_float(double value, const std::string& written) {
        return written.find_first_not_of("-0123456789") == std::string::npos ? addHuge(written) : add(value);
    }
    bool string(const std::string& text) { return add(Text{text, Origin::Quoted}); }
    bool key(const std::string& text) { return string(text); }
    static bool binary(const nlohmann::json::binary_t&) { return false; }

    bool start_array(std::size_t) { return open(); }
    bool end_array() { return add(close()); }
    bool start_object(std::size_t) { return open(); }
    bool end_object() {
        Values items = close();
        Dict dict;
        for (std::size_t i = 0; i < items.size(); i += 2) dict.set(std::move(items[i]), std::move(items[i + 1]));
        return add(std::move(dict));
    }

    /// Leaves out the text that nlohmann quotes, which may be long or private.
    static bool parse_error(std::size_t position, const std::string&, const nlohmann::json::exception& error) {
        std::string_view problem = error.what();
        problem = problem.substr(0, problem.find("; last read"));
        const std::size_t dash = problem.find(" - ");
        raise("it is not valid JSON at byte {}: {}", position,
              dash != std::string_view::npos ? problem.substr(dash + 3) : "a number is too large");
    }

    Value result() const { return open_.front().front(); }

private:
    bool add(Value value) {
        open_.back().push_back(std::move(value));
        return true;
    }
    bool addHuge(const std::string& digits) { return add(HugeInteger{Text{digits, Origin::Quoted}}); }
    bool open() {
        if (std::ssize(open_) > maxJsonDepth) raise("it is nested more than {} deep", maxJsonDepth);
        open_.emplace_back();
        return true;
    }
    Values close() {
        Values items = std::move(open_.back());
        open_.pop_back();
        return items;
    }

    std::vector<Values> open_{
        1};  ///< What each unfinished container has so far. An object's keys and values alternate.
};

}  // namespace

Value parseJson(std::string_view json) {
    if (const auto offset = formats::findInvalidUtf8(json)) raise("it is not valid UTF-8 at byte {}", *offset);
    // nlohmann would take it for the end.
    if (const auto offset = json.find('\0'); offset != std::string_view::npos) raise("it has a NUL at byte {}", offset);
    Builder builder;
    nlohmann::json::sax_parse(json, &builder);
    return builder.result();
}

}  // namespace keel::jinja
