#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace keel {

namespace formats {
struct JsonDocument;
}

/// A place in a JSON file, which may hold nothing. Accessors take a fallback for a missing key, and without one the key
/// is required. Every failure is a std::runtime_error that names the file, the key and what was found there.
class JsonValue {
public:
    /// The top level.
    explicit JsonValue(std::shared_ptr<const formats::JsonDocument> document) noexcept;

    /// A member of an object. Every member of a missing value is missing.
    JsonValue operator[](std::string_view key) const;
    /// The same, where null means missing too.
    JsonValue optional(std::string_view key) const;
    /// This value unless it is missing, else the other.
    JsonValue orElse(const JsonValue& other) const { return exists() ? *this : other; }

    bool exists() const noexcept { return !missingKey_; }
    bool isObject() const noexcept;
    bool isArray() const noexcept;
    bool isText() const noexcept;
    /// Python's idea of truth: not missing, null, false, zero or empty.
    bool isTruthy() const;

    bool boolean(std::optional<bool> fallback = {}) const;
    /// Within [low, high]. A real number with no fraction will do.
    std::int64_t integer(std::int64_t low, std::int64_t high, std::optional<std::int64_t> fallback = {}) const;
    /// Any whole number of 64 bits, signed or not, as those bits.
    std::uint64_t bits() const;
    /// Within [low, high], so never NaN.
    double number(double low, double high, std::optional<double> fallback = {}) const;
    /// Views, here and in members(), last as long as any JsonValue of the same file.
    std::string_view text(std::optional<std::string_view> fallback = {}) const;
    std::vector<JsonValue> elements() const;
    std::vector<std::pair<std::string_view, JsonValue>> members() const;

    /// Throws "FILE: KEY PROBLEM".
    [[noreturn]] void fail(const std::string& problem) const;
    /// Fails with "is VALUE; expected WHAT".
    [[noreturn]] void expected(const std::string& what) const;
    /// Fails with "is VALUE, which Keel does not support; ADVICE".
    [[noreturn]] void unsupported(const std::string& advice = {}) const;

private:
    JsonValue(std::shared_ptr<const formats::JsonDocument> document, const void* node,
              std::optional<std::string> missingKey = {});
    const auto& node() const noexcept;
    std::string describe() const;

    std::shared_ptr<const formats::JsonDocument> document_;
    /// Untyped, so that applications need no JSON library. Of a missing value, it is the nearest ancestor.
    const void* node_;
    std::optional<std::string> missingKey_;  ///< The way down from that ancestor.
};

}  // namespace keel
