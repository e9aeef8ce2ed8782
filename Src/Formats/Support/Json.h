#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace keel::formats {

/// A place in a JSON file, which may hold nothing. Every failure names the file, the key and what was found there.
/// Accessors take a fallback for a missing key; without one the key is required.
class Json {
public:
    /// Reads a file as Python would: Infinity and NaN are numbers, and the last of two equal keys wins.
    /// Given `lastKey`, it parses no further than that member of the top level.
    static Json read(const std::filesystem::path& path, std::string_view lastKey = {});
    /// The same, where a file that is absent is an empty object.
    static Json readIfListed(const std::filesystem::path& path);
    /// Parses a header, found in `origin`: standard JSON, with no two equal keys and no list longer than a shape.
    static Json parseStrictly(std::string_view text, const std::filesystem::path& origin);

    /// A member of an object. Every member of a missing value is missing.
    Json operator[](std::string_view key) const;
    /// The same, where null means missing too.
    Json optional(std::string_view key) const;
    /// This value unless it is missing, else the other.
    Json orElse(const Json& other) const { return exists() ? *this : other; }

    bool exists() const noexcept { return !missingKey_; }
    bool isObject() const noexcept;
    bool isArray() const noexcept;
    /// Python's idea of truth: not missing, null, false, zero or empty.
    bool isTruthy() const;

    bool boolean(std::optional<bool> fallback = {}) const;
    /// Within [low, high]. A real number with no fraction will do.
    std::int64_t integer(std::int64_t low, std::int64_t high, std::optional<std::int64_t> fallback = {}) const;
    /// Within [low, high], so never NaN.
    double number(double low, double high, std::optional<double> fallback = {}) const;
    /// Views, here and in members(), last as long as any Json of the same file.
    std::string_view text(std::optional<std::string_view> fallback = {}) const;
    std::vector<Json> elements() const;
    std::vector<std::pair<std::string_view, Json>> members() const;

    /// Throws std::runtime_error: "FILE: KEY PROBLEM".
    [[noreturn]] void fail(const std::string& problem) const;
    /// Fails with "is VALUE; expected WHAT".
    [[noreturn]] void expected(const std::string& what) const;
    /// Fails with "is VALUE, which Keel does not support; ADVICE".
    [[noreturn]] void refuse(const std::string& advice = {}) const;

private:
    struct Document;

    Json(std::shared_ptr<const Document> document, const nlohmann::json* value,
         std::optional<std::string> missingKey = {});
    static Json parse(std::string_view text, const std::filesystem::path& origin, bool strict,
                      std::string_view lastKey = {});
    std::string describe() const;

    std::shared_ptr<const Document> document_;
    const nlohmann::json* value_;            ///< Of a missing value, its nearest ancestor.
    std::optional<std::string> missingKey_;  ///< The way down from that ancestor.
};

}  // namespace keel::formats
