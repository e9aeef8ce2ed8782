#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "Server/Http/Call.h"

namespace keel::server {

/// To score, tokenize, embed, classify or rank in one request.
inline constexpr std::size_t mostInputs = 2048;
inline constexpr std::int64_t anyCount = std::numeric_limits<std::int32_t>::max();

/// Texts, or else lists of token ids.
struct Inputs {
    std::size_t size() const noexcept { return texts.size() + ids.size(); }

    std::vector<std::string> texts;
    std::vector<std::vector<std::int32_t>> ids;
};

/// The members of a request's JSON object. Null counts as missing, and a bad value throws std::invalid_argument, which
/// names the key. A key may be a path, as in "stream_options/include_usage".
class Fields {
public:
    explicit Fields(Body body);
    Fields(Fields&&) noexcept;
    ~Fields();

    const std::string& json() const noexcept { return body_.text(); }

    bool has(const std::string& key) const { return find(key) != nullptr; }
    bool flag(const std::string& key, bool fallback = false) const;
    std::optional<std::int64_t> integer(const std::string& key, std::int64_t lowest, std::int64_t highest) const;
    std::optional<std::string> text(const std::string& key) const;
    /// A text, a list of token ids, or a list of either.
    Inputs inputs(const std::string& key, std::size_t most) const;
    /// A list of texts, each of which may be an object with a `text`.
    std::vector<std::string> documents(const std::string& key, std::size_t most) const;

private:
    const nlohmann::json* find(const std::string& key) const;

    Body body_;
    std::unique_ptr<const nlohmann::json> root_;
};

}  // namespace keel::server
